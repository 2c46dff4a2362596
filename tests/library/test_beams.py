"""Beam search gives transformers' results, and moves no more keys than it must."""

import itertools
import math

import pytest
import tiny
import torch
from torch import nn

from tutorial_code import Constraint, Sampling, Trace, generate, generate_beams, score
from tutorial_code.engine.kv_cache import KVPool


def theirs(hf_model, prompt, stop_ids, **settings):
    ids, n = tiny.tensor([prompt]), settings["num_beams"]
    output = hf_model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        early_stopping=False,
        num_return_sequences=n,
        eos_token_id=stop_ids,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    rows = output.sequences[:, len(prompt) :].tolist()
    ends = [next((i + 1 for i, t in enumerate(row) if t in stop_ids), len(row)) for row in rows]
    return [row[:end] for row, end in zip(rows, ends, strict=True)], output.sequences_scores


@pytest.mark.parametrize("length_penalty", [1.0, 0.0, -1.0, 0.6, 3.0])
@pytest.mark.parametrize("stop_ids", [[], [5, 9, 30], list(range(3, tiny.VOCAB, 2))], ids=len)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_sequences_and_scores_of_transformers(tiny_model, family, stop_ids, length_penalty):
    hf_model, lengths = tiny.hf_model(family), set()
    for seed, (num_beams, least) in enumerate([(2, 0), (4, 0), (3, 4), (6, 0)]):
        prompt = tiny.random_ids(3 + seed, seed)
        settings = {"num_beams": num_beams, "length_penalty": length_penalty}
        settings |= {"max_new_tokens": 12, "min_new_tokens": least}
        rows, scores = theirs(hf_model, prompt, [tiny.EOS, *stop_ids], **settings)
        ours = generate_beams(
            tiny_model(family), prompt, n=num_beams, stop_ids=stop_ids, **settings
        )
        assert [beam.token_ids for beam in ours] == rows
        assert [beam.score for beam in ours] == pytest.approx(scores.tolist(), rel=1e-3)
        lengths |= {len(row) for row in rows}
    assert len(lengths) > 1 or len(stop_ids) < 10, "no beam stopped early, so that is not tested"


@pytest.mark.parametrize("family", ["gemma2", "bloom", "gpt_neo", "openai-gpt", *tiny.HYBRIDS])
def test_a_model_of_transformers_cached_or_not(family, recwarn):
    hf_model, prompt = tiny.hf_model(family), tiny.random_ids(5)
    rows, _ = theirs(hf_model, prompt, [tiny.EOS], num_beams=3, max_new_tokens=8)
    ours = generate_beams(hf_model, prompt, num_beams=3, n=3, max_new_tokens=8)
    assert [beam.token_ids for beam in ours] == rows
    assert any("uncached" in str(each.message) for each in recwarn) == (family == "openai-gpt")


def test_a_real_model(gpt2):
    from transformers import AutoModelForCausalLM

    model, tokenizer = gpt2
    prompt, stop_ids = tokenizer.encode("The ferry to the island"), [50256, 13]
    hf_model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    rows, scores = theirs(hf_model, prompt, stop_ids, num_beams=4, max_new_tokens=12)
    ours = generate_beams(model, prompt, n=4, max_new_tokens=12, stop_ids=stop_ids)
    assert [beam.token_ids for beam in ours] == rows
    assert [beam.score for beam in ours] == pytest.approx(scores.tolist(), abs=1e-3)


def test_enough_beams_find_the_best_of_all_texts(tiny_model):
    model, prompt, few = tiny_model(), tiny.random_ids(4), [7, 8, 9]

    def only_a_few(ids, logits):
        return logits.where(torch.isin(tiny.tensor(range(tiny.VOCAB)), tiny.tensor(few)), -math.inf)

    texts = [list(text) for text in itertools.product(few, repeat=3)]
    totals = [sum(each.logprobs) for each in score(model, [prompt] * 27, texts)]
    beams = generate_beams(
        model, prompt, num_beams=40, n=40, max_new_tokens=3, logits_processors=[only_a_few]
    )
    best_first = sorted(zip(totals, texts, strict=True), reverse=True)
    assert [beam.token_ids for beam in beams] == [text for _, text in best_first]
    assert [sum(b.logprobs) for b in beams] == pytest.approx([t for t, _ in best_first], abs=1e-3)


class Fixed(nn.Module):
    """The same logits at every step: the lower an id, the likelier."""

    vocab_size, context_length, bos_id, eos_ids = 8, 100, 7, (0, 1, 2, 3)

    def forward(self, ids, positions, cache=None, keep=1):
        cache.update(0, ids[:, None, :, None].float(), ids[:, None, :, None].float(), positions)
        return -0.1 * torch.arange(8.0).expand(len(ids), keep, 8)


def test_stop_ids_that_fill_the_top_leave_the_beams_alive():
    trace = Trace()
    options = {"num_beams": 2, "n": 2, "max_new_tokens": 3, "length_penalty": 3}
    beams = generate_beams(Fixed(), [7], trace=trace, **options)
    assert [beam.token_ids for beam in beams] == [[0], [1]]
    assert trace.step_rows == [[0]]  # by transformers' rule, neither live beam is worth a step
    beams = generate_beams(Fixed(), [7], trace=trace, min_new_tokens=1, **options)
    assert trace.step_rows[:2] == [[0], [0, 0]] and beams[0].token_ids == [4, 0]


def test_stop_strings_that_fill_the_top_leave_the_beams_alive(letters):
    wanted = letters.convert_tokens_to_ids([*"abcdefg", "x", "y"])

    def ranked(ids, logits):
        scores = torch.full_like(logits, -9.0)
        scores[0, wanted] = -0.1 * tiny.tensor(range(1, 10))
        scores[0, wanted[1:7]] -= 0.5 * (ids.shape[1] == 1)  # so that the search goes on
        scores[0, wanted[7:]] -= 0.5 * (ids.shape[1] == 1)
        return scores

    trace = Trace()
    options = {"tokenizer": letters, "logits_processors": [ranked], "stop": [*"bcdefg"]}
    beams = generate_beams(tiny.Scripted([3]), [1], num_beams=2, n=2, trace=trace, **options)
    assert trace.step_rows[1] == [0, 0]  # "a", and "x" from beyond the first four
    assert not any(set(beam.text) & set("bcdefg") for beam in beams)


def test_a_prompt_does_not_wait_for_or_follow_its_batch(tiny_model):
    short, long = tiny.random_ids(2), tiny.random_ids(40, seed=1)
    options = {"length_penalty": 3, "n": 2, "stop_ids": range(3, 12)}
    trace = Trace()
    both = generate_beams(
        tiny_model(), [short, long], max_new_tokens=[3, 20], trace=trace, **options
    )
    alone = generate_beams(tiny_model(), short, max_new_tokens=3, **options)
    alone += generate_beams(tiny_model(), long, max_new_tokens=20, **options)
    tiny.assert_same(both, alone)
    assert trace.steps > 3 and all(rows == [1] * 4 for rows in trace.step_rows[3:])


@pytest.mark.parametrize("make", [Constraint.choice, lambda both: Constraint.regex("|".join(both))])
def test_fewer_ways_than_beams(gpt2, make):
    model, tokenizer = gpt2
    constraint = make([" yes", " not at all"])
    beams = generate_beams(model, "Is it?", tokenizer=tokenizer, n=4, constraint=constraint)
    assert sorted(beam.text for beam in beams) == [" not at all", " yes"]
    assert all(math.isfinite(beam.score) and beam.finish_reason == "stop" for beam in beams)


def test_the_prompt_is_computed_once_and_a_fork_copies_at_most_a_page(tiny_model, monkeypatch):
    copied, copy, trace = [], KVPool.copy, Trace()
    monkeypatch.setattr(KVPool, "copy", lambda *a: copied.append(len(a[1])) or copy(*a))
    generate_beams(
        tiny_model(), tiny.random_ids(60), max_new_tokens=20, ignore_eos=True, trace=trace
    )
    assert trace.prefill_tokens == 60 and trace.tokens_computed == 1 + 19 * 4
    assert 0 < len(copied) <= 19 and max(copied) <= 3 * 16
    assert trace.total_seconds >= trace.loop_seconds > trace.prefill_seconds > 0


def test_one_beam_with_no_penalty_is_greedy(tiny_model, letters):
    options = {"tokenizer": letters, "max_new_tokens": [9, 0], "top_logprobs": 2}
    prompts = [tiny.random_ids(4), tiny.random_ids(7)]
    beams = generate_beams(tiny_model(), prompts, num_beams=1, length_penalty=0, **options)
    tiny.assert_same(beams, generate(tiny_model(), prompts, **options))
    assert generate_beams(tiny_model(), []) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 0}, "num_beams must be at least 1"),
        ({"n": 5}, "n=5 is more than num_beams=4"),
        ({"length_penalty": math.nan}, "length_penalty"),
        ({"length_penalty": "1"}, "length_penalty must be a number"),
        ({"sampling": Sampling()}, "takes no sampling"),
        ({"shrink": False}, "no argument 'shrink'"),
        ({"lookahead": 2}, "no argument 'lookahead'"),
        ({"num_beams": 10**13}, "num_beams="),
    ],
)
def test_refusals_come_before_any_model_call(options, message):
    model = tiny.Scripted([5])
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        generate_beams(model, [3], **options)
    assert not model.calls


@pytest.mark.parametrize(("value", "message"), [(math.nan, "NaN"), (-math.inf, "no token is left")])
def test_logits_that_leave_no_beam(value, message):
    with pytest.raises(ValueError, match=message):
        generate_beams(tiny.Scripted([5]), [3], logits_processors=[lambda _, x: x * 0 + value])


def test_a_fork_copies_its_keys_and_computes_none_again(tiny_model):
    model, widths = tiny_model(), []
    hook = model.register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    try:
        generate_beams(model, tiny.random_ids(5), num_beams=6, max_new_tokens=20, ignore_eos=True)
    finally:
        hook.remove()
    assert widths == [5] + [1] * 19
