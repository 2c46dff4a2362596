"""The best alternatives, a bias, no limit on length, and options that each prompt has to itself."""

import copy
import math
import pickle
import sys

import pytest
import tiny
import torch
import transformers
from tiny import Scripted, assert_same

from tutorial_code import (
    Sampling,
    Trace,
    generate,
    generate_continuous,
    generate_speculative,
    prefill,
    stream,
    stream_continuous,
)

P = [5, 6, 7, 8, 9]
every_loop = pytest.mark.parametrize("loop", [generate, generate_continuous, generate_speculative])


@every_loop
@pytest.mark.parametrize("sampling", [None, Sampling(temperature=3, logit_bias={4: 9.0}, seed=0)])
def test_top_logprobs_are_the_models_own(loop, sampling):
    model = tiny.hf_model()
    options = {"draft": tiny.hf_model(seed=1)} if loop is generate_speculative else {}
    [row] = loop(model, P, sampling=sampling, top_logprobs=3, max_new_tokens=6, **options)
    logits = model(tiny.tensor([P + row.token_ids[:-1]])).logits[0, len(P) - 1 :]
    values, ids = logits.log_softmax(-1).topk(3)
    assert [list(best) for best in row.top_logprobs] == ids.tolist()
    got = tiny.tensor([list(best.values()) for best in row.top_logprobs])
    torch.testing.assert_close(got, values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("loop", [stream, stream_continuous])
def test_an_event_has_its_tokens_logprobs(tiny_model, loop):
    options = {"max_new_tokens": 4, "sampling": Sampling(temperature=2, seed=0)}
    events = list(loop(tiny_model(), P, top_logprobs=2, **options))
    assert [event.logprob for event in events] == events[-1].completion.logprobs
    assert [event.top_logprobs for event in events] == events[-1].completion.top_logprobs
    last = list(loop(tiny_model(), P, **options))[-1]
    assert last.top_logprobs is last.completion.top_logprobs is None
    [empty] = loop(tiny_model(), P, max_new_tokens=0, top_logprobs=2)
    assert (empty.logprob, empty.top_logprobs, empty.completion.top_logprobs) == (None, None, [])


@every_loop
def test_a_bias_is_transformers_sequence_bias(loop):
    model = tiny.hf_model()
    [plain] = generate(model, P, max_new_tokens=12)
    bias = {plain.token_ids[0]: -math.inf, 11: 4.0, 12: 3.5}
    sampling = Sampling(temperature=0, repetition_penalty=1.5, logit_bias=bias)
    expected = model.generate(
        tiny.tensor([P]),
        max_new_tokens=12,
        repetition_penalty=1.5,
        sequence_bias=[[[token_id], amount] for token_id, amount in bias.items()],
    )
    [row] = loop(model, P, sampling=sampling, max_new_tokens=12)
    assert P + row.token_ids == expected[0].tolist()
    assert plain.token_ids[0] not in row.token_ids


def test_a_bias_comes_before_the_temperature():
    sampling = Sampling(temperature=0.5, logit_bias={0: math.log(3), 2: -math.inf})
    expected = torch.tensor([[0.9, 0.1, 0.0]] * 2)
    torch.testing.assert_close(sampling.probabilities(torch.zeros(2, 3)), expected)
    only_bias = Sampling(temperature=0, logit_bias={9: 11})
    assert generate(Scripted([5]), P, sampling=only_bias, max_new_tokens=2)[0].token_ids == [9, 9]


def test_a_sampling_with_a_bias_is_still_a_value():
    sampling = Sampling(logit_bias=(bias := {3: 1.0}))
    bias[4] = 2.0
    assert sampling.logit_bias == {3: 1.0}
    copies = {sampling, copy.deepcopy(sampling), pickle.loads(pickle.dumps(sampling))}
    assert copies == {Sampling(logit_bias={3: 1})} != {Sampling(logit_bias={3: 2})}


@pytest.mark.parametrize(
    ("bias", "error"),
    [
        *(([3], TypeError), ({"3": 1.0}, TypeError), ({3: "1"}, TypeError), ({3: True}, TypeError)),
        *(({-1: 1.0}, ValueError), ({3: math.inf}, ValueError), ({3: math.nan}, ValueError)),
        ({tiny.VOCAB: 1.0}, ValueError),
    ],
)
def test_a_bad_bias_is_refused_at_once(bias, error):
    with pytest.raises(error, match="logit_bias"):
        stream(Scripted([5]), P, sampling=Sampling(logit_bias=bias))


@every_loop
def test_with_no_limit_a_row_runs_to_a_stop_or_fills_the_context(tiny_model, loop):
    prompts = [P, tiny.random_ids(90), tiny.random_ids(tiny.CONTEXT)]
    rows = loop(tiny_model(), prompts, max_new_tokens=None, ignore_eos=True)
    assert_same(rows, generate(tiny_model(), prompts, max_new_tokens=[91, 6, 0], ignore_eos=True))
    rows = loop(Scripted([5] * 200 + [tiny.EOS]), [[3], [3]], max_new_tokens=[None, 2])
    assert [(len(r.token_ids), r.finish_reason) for r in rows] == [(201, "stop"), (2, "length")]


@every_loop
@pytest.mark.parametrize("context", [10**9, sys.maxsize])
def test_with_no_limit_a_vast_context_needs_no_memory(loop, context):
    model = Scripted([5, 6, tiny.EOS])
    model.context_length, model.cache_bytes_per_token = context, 2**16
    assert loop(model, [3], max_new_tokens=None)[0].token_ids == [5, 6, tiny.EOS]


@every_loop
def test_no_limit_is_refused_where_it_cannot_work(tiny_model, letters, loop):
    model = Scripted([5])
    model.context_length = sys.maxsize
    options = {"max_new_tokens": None, "ignore_eos": True, "tokenizer": letters}
    with pytest.raises(ValueError, match="prompt 1: with max_new_tokens=None nothing would end"):
        loop(model, [P, P], stop=[["c"], []], **options)
    for ids, least in ((tiny.random_ids(97), 0), (tiny.random_ids(90), 7)):
        with pytest.raises(ValueError, match="do not fit in the model's context"):
            loop(tiny_model(), ids, max_new_tokens=None, min_new_tokens=least)
    with pytest.raises(ValueError, match=r"max_new_tokens=None allows.* cache_tokens=50"):
        generate_continuous(tiny_model(), P, max_new_tokens=None, cache_tokens=50)


@every_loop
def test_each_prompt_may_have_its_own_stop_strings(letters, loop):
    model, stops = Scripted([3, 4, 5, tiny.BOS, 6]), [["c"], ["b", "d"], [], ["<s>"]]
    rows = loop(model, [[3]] * 4, tokenizer=letters, stop=stops, max_new_tokens=6)
    ends = [("ab", "c"), ("a", "b"), ("abcda", None), ("abc", "<s>")]
    assert [(row.text, row.stop_reason) for row in rows] == ends


@every_loop
def test_each_prompt_may_have_its_own_processors(loop):
    def force(token_id):
        return lambda ids, logits: logits.index_fill(1, torch.tensor([token_id]), 99)

    def run(processors):
        rows = loop(Scripted([5]), [[3]] * 3, logits_processors=processors, max_new_tokens=1)
        return [row.token_ids[0] for row in rows]

    assert run([[force(8)], [], (force(9),)]) == [8, 5, 9]
    assert run([transformers.LogitsProcessorList([force(8)])]) == [8, 8, 8]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"stop": [["a"]]}, ValueError, "stop has 1 values for 2 prompts"),
        ({"stop": [["a"], "b"]}, TypeError, "stop must be a list of strings"),
        ({"logits_processors": [[], [], []]}, ValueError, "logits_processors has 3 values for 2"),
        ({"logits_processors": [[], min]}, TypeError, "each of logits_processors"),
        ({"top_logprobs": -1}, ValueError, "top_logprobs must be at least 0"),
        ({"top_logprobs": True}, TypeError, "top_logprobs must be an integer"),
        ({"top_logprobs": 62}, ValueError, "top_logprobs=62 is more than the vocabulary"),
    ],
)
def test_bad_options_are_refused_at_once(letters, options, error, words):
    with pytest.raises(error, match=words):
        stream(Scripted([5]), [P, P], tokenizer=letters, **options)


def test_prefill_fills_a_trace(tiny_model):
    prefill(tiny_model(), [[4, 4], [4]], prefix=prefill(tiny_model(), P), trace=(trace := Trace()))
    assert (trace.prefill_tokens, trace.steps, trace.decode_seconds) == (3, 0, 0)
    assert trace.total_seconds >= trace.prefill_seconds + trace.cache_seconds
    assert min(trace.prefill_seconds, trace.cache_seconds) > 0
