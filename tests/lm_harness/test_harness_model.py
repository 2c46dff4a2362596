"""`HarnessModel` against the harness's own `hf` backend. Only .ci/run installs the harness."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tokenizers.processors import TemplateProcessing

from tutorial_code import lm_harness
from tutorial_code.lm_harness import HarnessModel

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"Norway": "Oslo", "Peru": "Lima", "Iceland": "Reykjavik", "Malaysia": "Kuala Lumpur"}
ASKS = {"doc_to_text": "Q: What is the capital of {{country}}?\nA:", "num_fewshot": 2}
TASKS = {
    "choice": ASKS
    | {"output_type": "multiple_choice", "doc_to_target": "answer"}
    | {"doc_to_choice": list(CAPITALS.values()), "metric_list": [{"metric": "acc"}]},
    "written": ASKS
    | {"output_type": "generate_until", "doc_to_target": "capital"}
    | {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 6}}
    | {"metric_list": [{"metric": "exact_match"}]},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": ""}
    | {
        "doc_to_target": "{{capital}} is in {{country}}.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [
        {"country": country, "capital": capital, "answer": answer}
        for answer, (country, capital) in enumerate(CAPITALS.items())
    ]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        task = task | {"task": name, "dataset_path": "json", "dataset_kwargs": data}
        (folder / f"{name}.yaml").write_text(json.dumps(task | {"test_split": "test"}))
    return folder


def assert_agree(got, expected):
    if isinstance(expected, list | tuple):
        for one, other in zip(got, expected, strict=True):
            assert_agree(one, other)
    elif isinstance(expected, float):
        assert got == pytest.approx(expected, abs=1e-3)
    else:
        assert got == expected


@pytest.fixture(scope="module")
def real():
    theirs = HFLM(SMOL, device="cpu", dtype="float32", batch_size=4)
    return HarnessModel(SMOL, device="cpu"), theirs


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_task_of_each_kind_gives_the_hf_backends_answers(real, tasks, as_chat):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    options = {"task_manager": manager, "apply_chat_template": as_chat, "bootstrap_iters": 0}
    ours, theirs = (simple_evaluate(model, tasks=list(TASKS), **options) for model in real)
    for name in TASKS:
        got, expected = ([row["resps"] for row in run["samples"][name]] for run in (ours, theirs))
        assert len(got) == len(CAPITALS)
        assert_agree(got, expected)
    assert ours["results"]["choice"]["acc,none"] == 1


def test_the_harnesss_command_line_finds_the_model(tasks, tmp_path):
    command = [sys.executable, "-m", "tutorial_code.lm_harness", "--model", "tutorial-code"]
    command += ["--model_args", f"pretrained={SMOL},max_length=64", "--include_path", tasks]
    command += ["--tasks", "choice", "--output_path", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [path] = tmp_path.rglob("results*.json")
    assert json.loads(path.read_text())["results"]["choice"]["acc,none"] == 1


def both(family="gpt2", **options):
    """Tiny models, with a tokenizer that adds a BOS, and drops a text's first space in decoding."""
    model, tokenizer = tiny.hf_model(family).cpu(), tiny.letter_tokenizer()
    adds_bos = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tiny.BOS)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    return HarnessModel(model, tokenizer, **options), HFLM(model, tokenizer=tokenizer, **options)


def ask(model, kind, arguments):
    return getattr(model, kind)([Instance(kind, {}, each, 0) for each in arguments])


LONG = "the quick brown fox jumps over a lazy dog. " * 6  # over twice the tiny models' context
CONTEXTS = ["", "a b", "a b ", "<s>a b", LONG, LONG[:100], LONG[:19]]
REQUESTS = {
    "loglikelihood": [(a, b) for a in CONTEXTS for b in (" c", "de f", "abcdefghijklmnop")],
    "loglikelihood_rolling": [(text,) for text in CONTEXTS],
    "generate_until": [
        (text, settings)
        for text in CONTEXTS[1:]
        for settings in (
            {"until": ["e", "</s>", "k"], "max_gen_toks": 12},
            {"until": "q", "max_new_tokens": 5, "do_sample": False, "num_beams": 1},
            {"max_gen_toks": 7, "repetition_penalty": 2.0},
        )
    ],
}


@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"max_length": 17}, {"family": "gpt_neo"}, {"family": "llama", "add_bos_token": False}],
)
def test_long_texts_are_cut_as_the_hf_backend_cuts_them(kind, options, monkeypatch):
    monkeypatch.setattr(lm_harness, "SCORED_AT_A_TIME", 5)
    monkeypatch.setattr(lm_harness, "GENERATED_AT_A_TIME", 4)
    assert_agree(*(ask(model, kind, REQUESTS[kind]) for model in both(**options)))


def test_sampling_follows_the_seed_that_the_harness_sets():
    requests, runs = [("a", {"temperature": 2.0, "top_k": 9, "max_gen_toks": 8})] * 3, []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(ask(both()[0], "generate_until", requests))
    assert runs[0] == runs[1] and len(set(runs[0])) == 3


@pytest.mark.parametrize("kind", ["loglikelihood", "generate_until"])
def test_answers_are_saved_as_they_come(kind, tmp_path):
    model, requests = both()[0], REQUESTS[kind]
    saving = CachingLM(model, str(tmp_path / "answers.db"))
    expected = ask(model, kind, requests)
    model.model = None
    assert ask(saving, kind, requests) == expected


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("generate_until", ("a", {"num_beams": 4, "max_gen_toks": 2}), "'num_beams' is not"),
        ("generate_until", ("a", {"do_sample": True, "max_gen_toks": 2}), "needs a temperature"),
        ("generate_until", ("a", {}), "max_gen_toks=256 leaves a prompt no room"),
        ("loglikelihood", ("a", LONG), "a continuation has"),
    ],
)
def test_a_request_that_cannot_be_served_is_named(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        ask(both()[0], kind, [arguments])


def test_arguments_that_cannot_be_honoured_are_named():
    for options in ({"max_length": 97}, {"dtype": "bfloat16"}, {"batch_size": 0}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            both(**options)


def test_a_stop_may_hold_a_special_token():
    ours, theirs = both()
    ours.tokenizer.add_special_tokens({"additional_special_tokens": ["?"]})  # the model writes it
    stops = [["<s>user</s>"], ["k? u"]]
    requests = [("a b", {"until": until, "max_gen_toks": 12}) for until in stops]
    texts = ask(ours, "generate_until", requests)
    assert texts == ask(theirs, "generate_until", requests) and len(texts[1]) < len(texts[0])


@pytest.mark.parametrize(
    "options",
    [
        {"enable_thinking": False},
        {"chat_template_args": {"enable_thinking": False, "day": "monday"}},
        {"enable_thinking": True, "think_end_token": "?"},
        {"enable_thinking": True, "think_end_token": "59"},
    ],
    ids=str,
)
def test_thinking_is_asked_for_and_cut_as_in_the_hf_backend(options):
    ours, theirs = both(**options)
    ours.tokenizer.chat_template = "{{ messages[0].content }} {{ enable_thinking }} {{ day }}"
    chat = [{"role": "user", "content": "a"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat) != "a  "
    requests = [(text, {"max_gen_toks": 40}) for text in CONTEXTS[1:]]
    texts = ask(ours, "generate_until", requests)
    assert texts == ask(theirs, "generate_until", requests)
    is_whole = texts == ask(both()[0], "generate_until", requests)
    assert is_whole == ("think_end_token" not in options)


def test_thinking_is_refused_where_it_would_be_taken_for_the_answer():
    with pytest.raises(ValueError, match="needs think_end_token"):
        both(enable_thinking=True)
    with pytest.raises(ValueError, match="tasks that generate"):
        ask(both(enable_thinking=True, think_end_token="e")[0], "loglikelihood", [("a", "b")])
