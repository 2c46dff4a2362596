"""`score` reads what texts share once, and that changes no result."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import Scripted, random_ids

from tutorial_code import PromptCache, Trace, prefill, score
from tutorial_code.engine.runner import ModelRunner
from tutorial_code.reuse.connector import KVConnector
from tutorial_code.tools.scoring import score_ids

START = random_ids(150)
QUESTIONS = [[3 + n, *random_ids(11, n)] for n in range(5)]
CHOICES = [[3 + n, 9, 9][: n + 1] for n in range(4)]  # of 1, 2, 3 and 3 tokens


def assert_as_in_a_plain_pass(scores, pairs, hf_model):
    for got, (context, target) in zip(scores, pairs, strict=True):
        with torch.no_grad():
            logits = hf_model(tiny.tensor([context + target])).logits[0, len(context) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(target)), target].tolist()
        assert got.token_ids == target
        assert got.logprobs == pytest.approx(expected, abs=1e-4)
        assert got.is_greedy == (logits.argmax(-1).tolist() == target)


def test_the_start_and_each_question_are_read_once():
    model, trace = Scripted([5]), Trace()
    prompts = [START + question for _ in CHOICES for question in QUESTIONS]  # not side by side
    score(model, prompts, [choice for choice in CHOICES for _ in QUESTIONS], trace=trace)
    assert trace.prefill_tokens == 150 + 5 * (12 + 0 + 1 + 2 + 2)
    assert trace.prefill_tokens + trace.tokens_shared == 20 * 162 + 5 * 5
    assert model.calls == [(1, 150), (5, 12), (15, 2)]
    assert trace.total_seconds > trace.prefill_seconds > 0 < trace.cache_seconds


def test_several_starts_are_each_read_once():
    trace, starts = Trace(), [[7, 7, 3 + n, *START] for n in range(3)]
    prompts = [start + question for start in starts for question in QUESTIONS]
    score(Scripted([5]), prompts, [[5]] * 15, trace=trace)
    assert trace.prefill_tokens == 3 * 153 + 15 * 12


def test_what_a_prefix_holds_is_not_read_again():
    model, trace = Scripted([5]), Trace()
    prefix = prefill(model, [START + question for question in QUESTIONS])
    score(model, [[8]] * 5, [[5, 6]] * 5, prefix=prefix, trace=trace)
    assert trace.prefill_tokens == 5 * 2


PIECES = st.lists(
    st.sampled_from([[3], [4], [3, 5], random_ids(9, 1), random_ids(9, 2)]), max_size=4
)
IDS = PIECES.map(lambda pieces: [token for piece in pieces for token in piece])
PAIRS = st.lists(st.tuples(IDS.map(lambda ids: [6, *ids]), IDS), min_size=1, max_size=14)


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    pairs=PAIRS,
    max_tokens=st.sampled_from([30, 8192]),
    chunk=st.sampled_from([3, 512]),
    with_prefix=st.booleans(),
)
def test_any_tree_scores_as_plain_passes(tiny_model, family, pairs, max_tokens, chunk, with_prefix):
    runner = ModelRunner(tiny_model(family), prefill_chunk=chunk)
    runner.max_batched_tokens = max_tokens
    prefix = prefill(tiny_model(family), [c[:5] for c, _ in pairs]) if with_prefix else None
    assert_as_in_a_plain_pass(
        score_ids(KVConnector(runner, None), pairs, prefix), pairs, tiny.hf_model(family)
    )


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(calls=st.lists(PAIRS, min_size=2, max_size=3), size=st.sampled_from([20, 70, 1000]))
def test_a_prompt_cache_changes_no_score(tiny_model, calls, size):
    cache, reference = PromptCache(size), tiny.hf_model()
    for pairs in calls:
        scores = score(tiny_model(), *zip(*pairs, strict=True), prompt_cache=cache)
        assert_as_in_a_plain_pass(scores, pairs, reference)
        cache.check_integrity()


def test_a_prompt_cache_carries_the_start_to_the_next_call():
    model, cache, trace = Scripted([5]), PromptCache(), Trace()
    for question, expected in ((0, 150 + 12 + 5), (1, 12 + 5), (0, 1 + 5)):
        score(model, START + QUESTIONS[question], CHOICES, prompt_cache=cache, trace=trace)
        assert trace.prefill_tokens == expected


def test_a_greedy_choice_is_told_from_one_that_leaves_it_on_a_shared_branch():
    scores = score(Scripted([5]), START, [[5] * 20, [5] * 19 + [6], [6] + [5] * 19, [5] * 9])
    assert [each.is_greedy for each in scores] == [True, False, False, True]


def test_a_model_without_our_cache_gets_the_same_scores():
    model = tiny.hf_model("gpt_neo")
    pairs = [(START[:20] + question, choice) for question in QUESTIONS[:2] for choice in CHOICES]
    assert_as_in_a_plain_pass(score(model, *zip(*pairs, strict=True)), pairs, model)


def test_a_deep_tree_holds_each_token_once():
    text, runner = random_ids(9000), ModelRunner(Scripted([5]), trace=(trace := Trace()))
    score_ids(KVConnector(runner, None), [(text[:end], [0, 5]) for end in range(5000, 9000, 100)])
    assert trace.prefill_tokens == 8900 + 40
    assert len(runner.pages.ref_counts) * 16 < 9000
    runner.pages.check_integrity([])
