import gc
import weakref
from contextlib import nullcontext

import pytest
import tiny
from tiny import Scripted, assert_same

from tutorial_code import (
    Sampling,
    Trace,
    generate,
    generate_continuous,
    load,
    stream_continuous,
)
from tutorial_code.engine.request import Request


def test_a_free_slot_is_taken_at_once(engines):
    trace = Trace()
    generate_continuous(
        Scripted([5]), [[3]] * 4, max_new_tokens=[1, 4, 2, 1], max_batch=2, trace=trace
    )
    assert trace.step_rows == [[0, 1], [1, 2], [1, 2], [1, 3]]


def test_a_long_prompt_is_read_in_chunks_between_the_steps_of_others(engines):
    model = Scripted([5])
    generate_continuous(model, [[3], [4] * 9], max_new_tokens=[3, 1], prefill_chunk=4)
    assert model.calls == [(2, 3), (2, 4), (2, 2)]


@pytest.mark.parametrize(
    ("lengths", "prefills"),
    [
        ([5, 9, 7], [(3, 9)]),
        ([20, 4], [(2, 20)]),
        ([21, 4], [(1, 4), (1, 21)]),
        ([4, 4, 12], [(3, 12)]),
        ([4, 4, 13, 12], [(2, 4), (2, 13)]),
    ],
)
def test_prompts_share_a_prefill_call_unless_it_adds_many_pads(engines, lengths, prefills):
    model = Scripted([5])
    prompts = [[3 + row] * count for row, count in enumerate(lengths)]
    generate_continuous(model, prompts, max_new_tokens=1)
    assert model.calls == prefills


@pytest.mark.parametrize("backend", ["scratch", "transformers"])
def test_rows_that_arrive_together_compute_their_common_start_once(checkpoint, engines, backend):
    model, shapes = load(checkpoint("llama"), device=tiny.DEVICE, backend=backend)[0], []
    prompts = [[*tiny.random_ids(8), *tiny.random_ids(3 + row, row + 1)] for row in range(3)]
    expected, trace = generate(model, prompts, max_new_tokens=2, use_cache=False), Trace()
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    rows = generate_continuous(model, prompts, max_new_tokens=2, page_size=4, trace=trace)
    assert (shapes[0], trace.tokens_shared) == ((1, 11), 2 * 8)
    assert_same(rows, expected)


@pytest.mark.parametrize("slots", [1, 4])
def test_a_system_prompt_is_computed_once(tiny_model, engines, slots):
    prompts, trace = [[*tiny.random_ids(32), first, 9, 9] for first in range(10, 20)], Trace()
    rows = generate_continuous(
        tiny_model(), prompts, max_new_tokens=2, max_batch=slots, trace=trace
    )
    assert (trace.prefill_tokens, trace.tokens_shared) == (32 + 10 * 3, 9 * 32)
    assert_same(rows, generate(tiny_model(), prompts, max_new_tokens=2))


def test_a_prompt_that_is_cached_in_full(tiny_model, engines):
    prompts = [tiny.random_ids(8)] * 3
    options = {"sampling": Sampling(temperature=3, seed=0), "max_new_tokens": 6}
    how = {"page_size": 4, "max_batch": 2, "trace": Trace()}
    rows = generate_continuous(tiny_model(), prompts, **how, **options)
    assert how["trace"].tokens_shared == 2 * 4  # not the last page, to which each row must write
    assert_same(rows, generate(tiny_model(), prompts, **options))


def test_preemption_changes_no_token_and_never_takes_the_oldest(tiny_model, engines):
    prompts, trace = [tiny.random_ids(4, seed) for seed in range(5)], Trace()
    options = {"sampling": Sampling(seed=0), "max_new_tokens": 16, "ignore_eos": True}
    how = {"cache_tokens": 24, "page_size": 4, "trace": trace}
    rows = generate_continuous(tiny_model(), prompts, **how, **options)
    assert_same(rows, generate(tiny_model(), prompts, **options))
    assert trace.preemptions > 0
    assert engines[0].runner.pool.capacity == 24
    oldest = [batch[0] for batch in trace.step_rows]
    assert oldest == sorted(oldest)


def test_a_request_that_can_never_fit_is_refused_at_once():
    model = Scripted([5])
    with pytest.raises(ValueError, match=r"prompt 1: 9 .* 4 .*cache_tokens=12"):
        stream_continuous(model, [[3] * 8, [3] * 9], max_new_tokens=4, cache_tokens=12)
    assert model.calls == []


@pytest.mark.parametrize("name", ["max_batch", "page_size", "cache_tokens"])
def test_sizes_must_be_positive(name):
    with pytest.raises(ValueError, match=f"{name} .*0"):
        generate_continuous(Scripted([5]), [3], **{name: 0})


def test_an_endless_iterator_is_read_lazily_and_only_active_rows_are_held(engines):
    taken = []

    def prompts():
        while True:
            taken.append(1)
            yield tiny.random_ids(20, len(taken))

    gc.collect()
    events = stream_continuous(Scripted([5]), prompts(), max_batch=3, max_new_tokens=2)
    assert not taken
    assert sum(next(events).completion is not None for _ in range(300)) == len(taken) == 150
    assert sum(type(thing) is Request for thing in gc.get_objects()) <= 4
    assert len(engines[0].runner.pages.ref_counts) <= 12
    events.close()


@pytest.mark.parametrize("lengths", [[1], [1, 1, 1]])
def test_a_list_of_lengths_must_match_an_iterator(lengths):
    with pytest.raises(ValueError, match="max_new_tokens has"):
        generate_continuous(Scripted([5]), iter([[3], [4]]), max_new_tokens=lengths)


@pytest.mark.parametrize("ending", ["read to its end", "closed", "failed"])
def test_a_stream_that_has_ended_holds_no_memory(ending):
    model, pools = Scripted([5]), weakref.WeakSet()
    model.register_forward_pre_hook(
        lambda _, a, k: pools.add(k["cache"].cache.pool), with_kwargs=True
    )
    events = stream_continuous(model, iter([[3], None, [999 if ending == "failed" else 4]]))
    next(events)
    assert pools
    with pytest.raises(ValueError, match="prompt 1") if ending == "failed" else nullcontext():
        events.close() if ending == "closed" else list(events)
    gc.collect()
    assert not pools
