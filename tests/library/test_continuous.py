import gc

import pytest
import tiny
import torch
from tiny import Scripted, assert_same

from tutorial_code import (
    KVCache,
    Sampling,
    Trace,
    generate,
    generate_continuous,
    load,
    stream_continuous,
)
from tutorial_code.continuous import Scheduler
from tutorial_code.engine.options import Options
from tutorial_code.engine.pages import PagedCache, PagePool, page_names
from tutorial_code.engine.request import Row
from tutorial_code.engine.results import collect
from tutorial_code.engine.runner import Runner


def test_a_paged_cache_returns_what_a_dense_one_does():
    dense, paged = KVCache(2, 6), PagedCache(PagePool(2, 5), [[4, 1, 3], [2, 0]], [0, 0])
    for positions in ([[0, 1, 2], [-1, 0, -1]], [[3, 4], [1, 2]], [[-1], [3]]):
        positions = torch.tensor(positions)
        k, v = torch.randn(2, 2, 3, positions.shape[1], 4)
        pairs = zip(dense.update(0, k, v, positions), paged.update(0, k, v, positions), strict=True)
        for ours, theirs in pairs:
            assert ours.shape == theirs.shape
            for row, length in enumerate(dense.lengths):
                assert torch.equal(ours[row, :, :length], theirs[row, :, :length])
        assert paged.lengths == dense.lengths


def test_a_pages_name_depends_on_all_that_came_before():
    one, other = page_names([1, 2, 3, 4, 5], 2), page_names([9, 2, 3, 4], 2)
    assert len({*one, *other}) == 4
    assert page_names([1, 2, 3, 4], 2) == one


def test_a_shared_page_is_freed_by_its_last_user_and_forgotten_when_reused():
    pool, ids = PagePool(2, 3), [1, 2, 3]
    first, _ = pool.reserve(ids)
    pool.publish(first, ids)
    second, held = pool.reserve(ids)
    assert (second[0], held, pool.reserve([7])) == (first[0], 2, None)
    pool.release(first)
    assert first[0] not in pool.free
    pool.release(second)
    pool.release(pool.reserve([7] * 6)[0])
    assert pool.reserve(ids)[1] == 0


def test_a_free_slot_is_taken_at_once(pools):
    trace = Trace()
    generate_continuous(
        Scripted([5]), [[3]] * 4, max_new_tokens=[1, 4, 2, 1], max_batch=2, trace=trace
    )
    assert trace.step_rows == [[0, 1], [1, 2], [1, 2], [1, 3]]


def test_a_long_prompt_is_read_in_chunks_between_the_steps_of_others(pools):
    model = Scripted([5])
    generate_continuous(model, [[3], [4] * 9], max_new_tokens=[3, 1], prefill_chunk=4)
    assert model.calls == [(1, 4), (1, 1), (1, 4), (2, 1), (1, 1)]


@pytest.mark.parametrize(
    ("unread", "prefills"),
    [
        ([5, 9, 7], [(3, 9)]),
        ([20, 4], [(2, 20)]),
        ([21, 4], [(1, 21), (1, 4)]),
        ([4, 4, 12], [(3, 12)]),
        ([4, 4, 13, 12], [(2, 4), (2, 13)]),
    ],
)
def test_prompts_share_a_prefill_call_unless_it_adds_many_pads(pools, unread, prefills):
    model = Scripted([5])
    prompts = [[3 + row] * (count + 1) for row, count in enumerate(unread)]
    generate_continuous(model, prompts, max_new_tokens=1)
    assert model.calls == [*prefills, (len(prompts), 1)]


@pytest.mark.parametrize("backend", ["scratch", "transformers"])
def test_a_row_shares_pages_that_the_same_call_fills(checkpoint, pools, backend):
    model, shapes = load(checkpoint("llama"), device=tiny.DEVICE, backend=backend)[0], []
    prompts = [[*tiny.random_ids(8), *tiny.random_ids(3 + row, row + 1)] for row in range(3)]
    expected, trace = generate(model, prompts, max_new_tokens=2, use_cache=False), Trace()
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    rows = generate_continuous(model, prompts, max_new_tokens=2, page_size=4, trace=trace)
    assert (shapes[0], trace.tokens_shared) == ((3, 10), 2 * 8)
    assert_same(rows, expected)


def test_a_very_large_prefill_call_still_fills_shared_pages_before_they_are_read(tiny_model):
    first = tiny.random_ids(41)
    prompts = [first, first[:40] + tiny.random_ids(41, 1)]
    runner = Runner(tiny_model())
    runner.model.most_tokens = 32  # at which `generate` would cut this call in three
    options = Options(runner.model, 2, max_new_tokens=2)
    rows = (Row(n, ids, options.of_prompt(n, ids)) for n, ids in enumerate(prompts))
    got = collect(Scheduler(runner, PagePool(4), 2, rows).run())
    assert_same(got, generate(tiny_model(), prompts, max_new_tokens=2))


@pytest.mark.parametrize("slots", [1, 4])
def test_a_system_prompt_is_computed_once(tiny_model, pools, slots):
    prompts, trace = [[*tiny.random_ids(32), first, 9, 9] for first in range(10, 20)], Trace()
    rows = generate_continuous(
        tiny_model(), prompts, max_new_tokens=2, max_batch=slots, trace=trace
    )
    assert (trace.prefill_tokens, trace.tokens_shared) == (32 + 10 * 2, 9 * 32)
    assert_same(rows, generate(tiny_model(), prompts, max_new_tokens=2))


def test_a_prompt_that_is_cached_in_full(tiny_model, pools):
    prompts = [tiny.random_ids(8)] * 3
    options = {"sampling": Sampling(temperature=3, seed=0), "max_new_tokens": 6}
    how = {"page_size": 4, "max_batch": 2, "trace": Trace()}
    rows = generate_continuous(tiny_model(), prompts, **how, **options)
    assert how["trace"].tokens_shared == 2 * 4  # not the last page, to which each row must write
    assert_same(rows, generate(tiny_model(), prompts, **options))


def test_preemption_changes_no_token_and_never_takes_the_oldest(tiny_model, pools):
    prompts, trace = [tiny.random_ids(4, seed) for seed in range(5)], Trace()
    options = {"sampling": Sampling(seed=0), "max_new_tokens": 16, "ignore_eos": True}
    how = {"cache_tokens": 24, "page_size": 4, "trace": trace}
    rows = generate_continuous(tiny_model(), prompts, **how, **options)
    assert_same(rows, generate(tiny_model(), prompts, **options))
    assert trace.preemptions > 0
    assert len(pools[0].stores[0]) == 6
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


def test_pages_come_back_after_an_error_or_an_early_end(pools):
    with pytest.raises(ZeroDivisionError):
        generate_continuous(Scripted([5]), [[3] * 40] * 2, logits_processors=[lambda *_: 1 / 0])
    with pytest.raises(ValueError, match="prompt 1"):
        generate_continuous(Scripted([5]), iter([[3], [999]]))
    events = stream_continuous(Scripted([5]), [[3] * 40] * 2)
    next(events)
    assert any(pools[-1].users)
    events.close()


def test_an_endless_iterator_is_read_lazily_and_only_active_rows_are_held(pools):
    taken = []

    def prompts():
        while True:
            taken.append(1)
            yield tiny.random_ids(20, len(taken))

    gc.collect()
    events = stream_continuous(Scripted([5]), prompts(), max_batch=3, max_new_tokens=2)
    assert not taken
    assert sum(next(events).completion is not None for _ in range(300)) == len(taken) == 150
    assert sum(type(thing) is Row for thing in gc.get_objects()) <= 4
    assert len(pools[0].users) <= 12
    events.close()


@pytest.mark.parametrize("lengths", [[1], [1, 1, 1]])
def test_a_list_of_lengths_must_match_an_iterator(lengths):
    with pytest.raises(ValueError, match="max_new_tokens has"):
        generate_continuous(Scripted([5]), iter([[3], [4]]), max_new_tokens=lengths)


@pytest.mark.parametrize("ending", ["closed", "interrupted"])
def test_no_page_keeps_a_name_without_its_keys(tiny_model, ending):
    model, ids, pool = tiny_model(), tiny.random_ids(40), PagePool(4)

    def run(*lengths):
        runner = Runner(model)
        options = Options(runner.model, len(lengths), max_new_tokens=lengths)
        rows = [Row(n, ids, options.of_prompt(n, ids)) for n in range(len(lengths))]
        return Scheduler(runner, pool, 4, iter(rows)).run()

    def interrupt(*_):
        raise KeyboardInterrupt

    if ending == "closed":
        next(events := run(5, 5, 0))
        events.close()
    else:
        with model.blocks[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            next(run(5, 5))
    assert_same(collect(run(5)), generate(model, ids, max_new_tokens=5))


def test_positions_that_are_changed_in_place():
    results = []
    for cache in (KVCache(1, 3), PagedCache(PagePool(2), [[]], [0])):
        positions = torch.tensor([[0]])
        for step in range(3):
            k = torch.full((1, 1, 1, 1), step + 1.0)
            keys, _ = cache.update(0, k, k, positions)
            positions += 1
        results.append(keys.flatten().tolist())
    assert results == [[1, 2, 3]] * 2
