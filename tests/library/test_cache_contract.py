"""Every kind of cache does what `BaseCache` promises. To test a new kind, add it to `CACHES`."""

import itertools
import random

import pytest
import torch

from tutorial_code import KVCache
from tutorial_code.cache import BaseCache, fill_gaps, zeros
from tutorial_code.engine.pages import PagedCache, PagePool
from tutorial_code.grouped_cache import GroupedCache
from tutorial_code.window_cache import RingCache

ROWS, LIMIT, LAYERS = 4, 400, 2


def grouped(groups):
    return GroupedCache(groups, [1] * ROWS, LIMIT, lambda tokens: None, zeros)


CACHES = {
    "dense": lambda: KVCache(ROWS, LIMIT),
    "one group": lambda: grouped([[0, 1, 2, 3]]),
    "two groups": lambda: grouped([[0, 3], [1, 2]]),
    "paged": lambda: PagedCache(PagePool(3), [[]] * ROWS, [0] * ROWS),
    "a ring that is not yet full": lambda: RingCache(LIMIT, [4, 0, 2, 4]),
}


@pytest.fixture(params=CACHES)
def cache(request):
    return CACHES[request.param]()


def write(cache, new):
    """Append `new[row]`, a list of numbers, to each row in it. Returns what those rows hold."""
    held = {}
    for group in cache.groups():
        if not (rows := [row for row in group if row in new]):
            continue
        width = max(len(new[row]) for row in rows)
        numbers, positions = torch.zeros(len(rows), width), torch.full((len(rows), width), -1)
        for place, row in enumerate(rows):
            if count := len(new[row]):
                numbers[place, -count:] = torch.tensor(new[row])
                positions[place, -count:] = cache.lengths[row] + torch.arange(count)
        slots = cache.slots_for(rows, positions)
        for layer in range(LAYERS):
            k = numbers[:, None, :, None] + layer
            keys, values = slots.update(layer, k, -k, positions)
            assert keys.shape == values.shape == (len(rows), 1, max(positions.max(), 0) + 1, 1)
            for place, row in enumerate(rows):
                if new[row]:
                    used = keys[place, 0, : cache.lengths[row], 0]
                    assert torch.equal(values[place, 0, : len(used), 0], -used)
                    assert held.setdefault(row, (used - layer).tolist()) == (used - layer).tolist()
    return held


def contents(cache):
    """What each row holds, read by adding a token and taking it off again."""
    before = list(cache.lengths)
    held = write(cache, {row: [0] for row in range(len(before))})
    cache.rewind(before)
    return [held[row][:-1] for row in range(len(before))]


def test_every_kind_of_cache_is_tested():
    ours = {kind for kind in BaseCache.__subclasses__() if "tutorial_code" in kind.__module__}
    assert {type(make()) for make in CACHES.values()} == ours


@pytest.mark.parametrize("cache", list(CACHES)[:-1], indirect=True)  # a ring serves no prompt cache
def test_keys_can_be_copied_out_of_one_row_and_onto_the_end_of_another(cache):
    long = list(range(10, 90))
    write(cache, {0: [1, 2, 3, 4, 5], 1: [6], 3: long})
    cache.extend(1, [cache.read(0, 1), cache.read(3, 4)])
    assert contents(cache) == [[1, 2, 3, 4, 5], [6, 2, 3, 4, 5, *long[4:]], [], long]


@pytest.mark.parametrize("seed", range(12))
def test_a_cache_behaves_like_a_list_of_lists(cache, seed):
    chance, numbers = random.Random(seed), itertools.count(1)
    expected, left_behind = [[] for _ in range(ROWS)], []
    for _ in range(40):
        rows = range(len(expected))
        picks = chance.choices(rows, k=chance.randint(1, 6))
        match chance.choice(["write", "write", "write", "rewind", "select", "reorder", "drop"]):
            case "write":
                counts = {row: chance.choice([1, 1, 2, 0, 7, 30]) for row in picks}
                counts[picks[0]] = 1
                new = {row: [*itertools.islice(numbers, n)] for row, n in counts.items()}
                if any(not any(new.get(r) for r in g) and {*g} & {*new} for g in cache.groups()):
                    continue  # a forward pass never consists of pads alone
                expected = [old + new.get(row, []) for row, old in enumerate(expected)]
                assert write(cache, new) == {row: expected[row] for row in new if new[row]}
            case "rewind":
                expected = [old[: len(old) - chance.randint(0, 5)] for old in expected]
                cache.rewind([len(old) for old in expected])
            case "select":
                left_behind.append((cache, expected))
                cache, expected = cache.select(picks), [expected[row] for row in picks]
            case "reorder":
                cache.reorder(picks)
                expected = [expected[row] for row in picks]
            case "drop":
                gone = picks[:2][: len(rows) - 1]
                order = cache.drop(gone)
                assert order == fill_gaps([row not in gone for row in rows])
                expected = [expected[row] for row in order]
        assert cache.lengths == [len(old) for old in expected]
    for each, held in [*left_behind, (cache, expected)]:
        assert contents(each) == held


def test_a_long_row_keeps_its_start(cache):
    for start in range(0, 300, 20):
        held = write(cache, {1: list(range(start, start + 20))})
    assert held == {1: list(range(300))}


def test_all_rows_can_be_dropped(cache):
    write(cache, {0: [1], 2: [2]})
    assert cache.drop(range(ROWS)) == cache.lengths == []


def test_update_needs_no_plan_and_reads_positions_that_changed_in_place(cache):
    cache, positions = cache.select([1]), torch.tensor([[0]])
    for number in (1.0, 2.0, 3.0, 4.0):
        k = torch.full((1, 1, 1, 1), number)
        for layer in range(LAYERS):
            cache.update(layer, k + layer, -k - layer, positions)
        positions += 1
    assert contents(cache) == [[1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda c: c.slots_for([0], torch.tensor([[3]])), "hole"),
        (lambda c: c.slots_for([0], torch.tensor([[2, 4]])), "hole"),
        (lambda c: c.slots_for([0], torch.tensor([[2], [2]])), "shape"),
        (lambda c: c.rewind(3), "cannot rewind"),
        (lambda c: c.select([ROWS]), "below 4"),
        (lambda c: c.reorder([0, -1]), "below 4"),
        (lambda c: c.drop([True]), "indices"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(cache, misuse, message):
    write(cache, {0: [1, 2], 1: [3]})
    with pytest.raises(ValueError, match=message):
        misuse(cache)
    assert contents(cache) == [[1, 2], [3], [], []]


def test_a_plan_that_is_not_carried_out_changes_nothing(cache):
    cache.slots_for([0], torch.tensor([[0, 1]]))
    assert cache.lengths == [0] * ROWS


def test_rows_of_different_groups_cannot_share_a_plan():
    with pytest.raises(ValueError, match="not all in one of the groups"):
        grouped([[0, 3], [1, 2]]).slots_for([0, 1], torch.zeros(2, 1, dtype=torch.long))


def test_a_paged_cache_gives_back_the_pages_that_it_no_longer_needs():
    cache = PagedCache(pool := PagePool(2, 6), [[], []], [0, 0])
    write(cache, {0: [1, 2, 3], 1: [4, 5, 6]})
    with pytest.raises(ValueError, match="pool is full"):
        cache.reorder([0, 0, 1, 1])
    assert len(pool.free) == 2
    cache.reorder([1, 1])
    cache.rewind([1, 3])
    assert len(pool.free) == 3
    cache.drop([0, 1])
    assert not any(pool.users)


def test_a_paged_row_that_rewinds_leaves_a_shared_page_alone():
    pool, ids = PagePool(2), [1, 2, 3]
    first = PagedCache(pool, [pool.reserve(ids)[0]], [0])
    write(first, {0: ids})
    pool.publish(first.tables[0], ids)
    table, held = pool.reserve(ids)
    first.rewind(1)
    assert write(first, {0: [9]}) == {0: [1, 9]}
    assert contents(PagedCache(pool, [table], [held])) == [[1, 2]]
