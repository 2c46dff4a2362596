"""The flags for several rows a prompt, log-probabilities, biases, length and adapters."""

import json
from pathlib import Path

import peft
import pytest
import test_cli_long_jobs
import tiny
import torch
from test_cli import assert_refused, lines, records
from test_cli_long_jobs import OUT, PROMPTS
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tutorial_code import Sampling, generate, load
from tutorial_code.cli.arguments import build_parser
from tutorial_code.cli.token_text import describe_token

babbler, cli, counter, job = (
    getattr(test_cli_long_jobs, name) for name in ("babbler", "cli", "counter", "job")
)


@pytest.mark.parametrize("batch_size", [2, 16])
@pytest.mark.parametrize("source", [["--prompt", "a", "--prompt", "a"], ["--prompts-file", "-"]])
def test_n_rows_come_together_and_the_first_is_what_one_gives(cli, babbler, source, batch_size):
    flags = [*source, "--temperature", 2, "--seed", 5, "--max-new-tokens", 6, "--output", "-"]
    flags += ["--batch-size", batch_size]
    one, three = (records(cli(*flags, "--n", n, stdin=b"a\na", model=babbler).out) for n in (1, 3))
    assert [row.pop("sample") for row in three] == [0, 1, 2] * 2
    assert three[::3] == one and len({row["text"] for row in three}) == 6
    sampling = [Sampling(temperature=2, seed=5)]
    expected = generate(load(babbler)[0], [ord("a")], n=3, max_new_tokens=6, sampling=sampling)
    assert [row["token_ids"] for row in three[:3]] == [row.token_ids for row in expected]


def test_n_greedy_rows_get_a_line_each_and_a_note(cli):
    result = cli("--prompt", "v", "--prompt", "x", "--n", 2)
    assert result.out == "wxy\nwxy\ny\ny\n" and "alike" in result.err


@pytest.mark.parametrize("after", [1, 4, 17])
def test_a_job_with_n_resumes_in_the_middle_of_a_prompt(job, after):
    job("--n", 3)
    unbroken = OUT.read_bytes()
    OUT.unlink()
    assert len(unbroken.splitlines()) == 3 * len(PROMPTS)
    stopped = job("--n", 3, after=after)
    assert stopped.code == 143 and " rows" in stopped.err and "prompts" not in stopped.err
    assert job("--n", 3, "--resume").code == 0
    assert OUT.read_bytes() == unbroken


def test_a_job_with_logprobs_resumes_after_a_torn_line(job):
    Path("in").write_bytes(lines(*({"logprobs": 1, "prompt": text} for text in PROMPTS)))
    job("--top-logprobs", 2)
    whole = OUT.read_bytes().splitlines(keepends=True)
    OUT.write_bytes(b"".join(whole[:7]) + whole[7][:-30])
    assert job("--top-logprobs", 2, "--resume").code == 0
    for got, line in zip(records(OUT.read_text(encoding="utf-8")), whole, strict=True):
        assert got["logprobs"] == pytest.approx(json.loads(line)["logprobs"], abs=1e-4)


@pytest.mark.parametrize(
    "flag",
    [
        "--n=2",
        "--top-logprobs=1",
        "--logit-bias=5=-inf",
        "--max-new-tokens=unlimited",
        "--system=S",
        "--allow-control-tokens",
        "--trust-remote-code",
    ],
)
def test_resume_names_a_flag_that_changed(job, flag):
    job(after=4)
    assert_refused(job("--resume", flag), flag.partition("=")[0] + " was")


def test_resume_names_a_flag_that_is_left_out(job):
    job("--logit-bias=5=-1", after=4)
    assert_refused(job("--resume"), "and now it is not given")


def test_a_bias_changes_the_choice_and_not_the_logprobs(cli, counter):
    flags = ["--logit-bias", f"{ord('w')}=-inf", "--top-logprobs", 2, "--output", "-"]
    [row] = records(cli("--prompt", "v", *flags).out)
    assert row["text"] == "xy" and len(row["top_logprobs"]) == len(row["logprobs"]) == 3
    best, second = row["top_logprobs"][0]
    assert (best["id"], best["token"], second["token"]) == (ord("w"), "w", "x")
    logits = AutoModelForCausalLM.from_pretrained(counter)(torch.tensor([[ord("v")]])).logits
    expected = logits[0, 0].log_softmax(-1)[ord("x")].item()
    assert row["logprobs"][0] == second["logprob"] == pytest.approx(expected, abs=1e-4)
    assert cli("--prompt", "v", "--logit-bias", "65=99", "--max-new-tokens", 2).out == "AA\n"


def test_a_sentencepiece_token_is_shown_with_its_space(cli):
    tokenizer = tiny.letter_tokenizer()
    tokenizer.save_pretrained("model")
    tiny.hf_model().save_pretrained("model")
    flags = ["--prompt", "a", "--max-new-tokens", 1, "--top-logprobs", len(tokenizer)]
    [row] = records(cli(*flags, "--output", "-", model="model").out)
    expected = {i: name.replace("▁", " ") for name, i in tokenizer.get_vocab().items()}
    assert " s" in expected.values()
    assert {token["id"]: token["token"] for token in row["top_logprobs"][0]} == expected


def test_a_part_of_a_character_is_shown_with_its_bytes(cli):
    flags = ["--prompt", "é", "--max-new-tokens", 1, "--top-logprobs", 2, "--output", "-"]
    [best] = records(cli(*flags).out)[0]["top_logprobs"]
    assert [(t["token"], t["bytes"]) for t in best] == [("\ufffd", [0xAA]), ("\ufffd", [0xAB])]


def test_sentencepieces_bytes_are_shown_too():
    names = ["a", "<0x61>", "<0x20>", "<0xE2>", "▁\ufffd"]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert [describe_token(tokenizer, i) for i in range(5)] == [
        {"id": 0, "token": "a"},
        {"id": 1, "token": "a"},
        {"id": 2, "token": " "},
        {"id": 3, "token": "\ufffd", "bytes": [0xE2]},
        {"id": 4, "token": " \ufffd", "bytes": [0x20, 0xEF, 0xBF, 0xBD]},
    ]


@pytest.mark.parametrize("source", [["--prompt", "!", "--prompt", "{"], ["--prompts-file", "in"]])
def test_unlimited_runs_to_a_stop_or_to_the_end_of_the_context(cli, source):
    Path("in").write_bytes(lines({"prompt": "!"}, {"prompt": "{"}))
    rows = records(cli(*source, "--max-new-tokens", "unlimited", "--output", "-").out)
    found = [(len(row["token_ids"]), row["finish_reason"]) for row in rows]
    assert found == [(ord("z") - ord("!"), "stop"), (127, "length")]


def test_an_adapter_is_used(cli, babbler):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(babbler), config)
    tuned.save_pretrained("lora")
    flags = ["--prompt", "a", "--max-new-tokens", 6, "--output", "-"]
    plain, got = (
        records(cli(*flags, *more, model=babbler).out)[0] for more in ([], ["--adapter", "lora"])
    )
    expected = generate(tuned, [ord("a")], max_new_tokens=6)[0].token_ids
    assert plain["token_ids"] != got["token_ids"] == expected


@pytest.mark.parametrize(
    ("flags", "cause", "code"),
    [
        (["--n", 0], "1 or more", 2),
        (["--top-logprobs", 2], "needs --output", 2),
        (["--logit-bias", "a=1"], "like 13=2.5", 2),
        (["--logit-bias", "1=nan"], "like 13=2.5", 2),
        (["--logit-bias", "1=1", "--logit-bias", "1=2"], "twice", 2),
        (["--max-new-tokens", "lots"], "a number or unlimited", 2),
        (["--max-new-tokens", "unlimited", "--exact-length"], "positive", 2),
        (["--adapter", ""], "--adapter is empty", 2),
        (["--assume-same-job"], "needs --resume", 2),
        (["--interactive"], "cannot take --prompt", 2),
        (["--logit-bias", "256=1"], "id 256", 1),
        (["--revision", "v1"], "is a folder", 1),
    ],
)
def test_a_wrong_flag_is_named(cli, flags, cause, code):
    assert_refused(cli("--prompt", "a", *flags), cause, code=code)


def test_the_help_of_each_flag_says_more_than_its_default():
    for action in build_parser()._actions:
        assert len(action.help.partition("default")[0].split()) >= 3, action.option_strings
