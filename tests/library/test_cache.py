import pytest
import torch

from tutorial_code import KVCache
from tutorial_code.cache import cache_bytes, fill_gaps


def write(cache, values, positions, layer=0):
    """Store these numbers as keys, and their negatives as values. Returns the keys, [B, S]."""
    k = torch.tensor(values, dtype=torch.float32)[:, None, :, None]
    keys, stored = cache.update(layer, k, -k, torch.tensor(positions))
    assert torch.equal(stored, -keys)
    return keys[:, 0, :, 0].tolist()


def held(cache):
    assert torch.equal(cache.values[0], -cache.keys[0])
    return [cache.keys[0][row, 0, :n, 0].tolist() for row, n in enumerate(cache.lengths)]


@pytest.fixture
def cache():
    cache = KVCache(3, 5)
    write(cache, [[9, 9, 1], [2, 3, 4], [5, 9, 6]], [[-1, -1, 0], [0, 1, 2], [0, -1, 1]])
    return cache


def test_a_slot_is_a_position_and_pads_are_never_stored(cache):
    assert held(cache) == [[1], [2, 3, 4], [5, 6]]
    assert write(cache, [[7], [8], [9]], [[1], [3], [-1]]) == [
        [1, 7, 0, 0],
        [2, 3, 4, 8],
        [5, 6, 0, 0],
    ]
    assert cache.lengths == [2, 4, 2]


def test_a_step_returns_views_of_the_same_memory(cache):
    before, k = cache.keys[0].data_ptr(), torch.ones(3, 1, 1, 1)
    keys, _ = cache.update(0, k, k, torch.tensor([[1], [3], [2]]))
    assert keys.data_ptr() == cache.keys[0].data_ptr() == before


def test_positions_changed_in_place_are_read_again():
    cache, positions = KVCache(1, 3), torch.tensor([[0]])
    for value in (1.0, 2.0):
        k = torch.full((1, 1, 1, 1), value)
        cache.update(0, k, -k, positions)
        positions += 1
    assert held(cache) == [[1, 2]]


def test_size_follows_the_first_write():
    cache, k = KVCache(2, 10), torch.zeros(2, 3, 1, 8, dtype=torch.bfloat16)
    assert cache.nbytes == 0
    for layer in range(4):
        cache.update(layer, k, k, torch.zeros(2, 1, dtype=torch.long))
    assert cache.nbytes == cache_bytes(4, 3, 8, 20, torch.bfloat16) == 7680


def test_rewind_then_write(cache):
    cache.rewind([1, 1, 0])
    write(cache, [[7], [8], [9]], [[1], [1], [0]])
    assert held(cache) == [[1, 7], [2, 8], [9]]


def test_branches_are_independent_copies(cache):
    copy = cache.select([2, 2, 0], capacity=3)
    write(copy, [[7], [8], [9]], [[2], [2], [1]])
    assert held(copy) == [[5, 6, 7], [5, 6, 8], [1, 9]]
    assert held(cache) == [[1], [2, 3, 4], [5, 6]]


def test_drop_moves_one_row_in_place(cache):
    memory = cache.keys[0].data_ptr()
    assert cache.drop([0]) == [2, 1]
    assert held(cache) == [[5, 6], [2, 3, 4]]
    assert cache.keys[0].data_ptr() == memory


def test_a_readers_subclass_may_have_a_reorder_of_its_own():
    class ForBeams(KVCache):
        def reorder(self, parents, scores):
            raise AssertionError("only the reader calls this")

    write(cache := ForBeams(2, 1), [[1], [2]], [[0], [0]])
    cache.drop([0])
    assert held(cache) == [[2]]


def test_fill_gaps_keeps_every_row_once_and_moves_no_more_than_it_must():
    for bits in range(64):
        keep = [bool(bits >> row & 1) for row in range(6)]
        order = fill_gaps(keep)
        assert sorted(order) == [row for row in range(6) if keep[row]]
        assert all(order[row] == row for row in range(len(order)) if keep[row])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda c: write(c, [[1]] * 3, [[2], [3], [2]]), "row 0 holds 1 tokens"),
        (lambda c: write(c, [[1, 1]] * 3, [[1, 3], [3, 4], [2, 3]]), "hole"),
        (lambda c: write(c, [[1] * 3] * 3, [[1, 2, 3], [3, 4, 5], [2, 3, 4]]), "capacity=5"),
        (lambda c: write(c, [[1]], [[1]]), "3 rows"),
        (lambda c: c.rewind(2), "cannot rewind"),
        (lambda c: c.rewind([0]), "cannot rewind"),
        (lambda c: c.select([3]), "below 3"),
        (lambda c: c.drop([True, False, False]), "indices"),
        (lambda c: c.select([1], capacity=2), "capacity=2"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(cache, misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(cache)
    assert held(cache) == [[1], [2, 3, 4], [5, 6]]


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize(
    ("tensor", "named"),
    [
        (torch.ones(3, 1, 1, 1).bfloat16(), "bfloat16"),
        (torch.ones(3, 2, 1, 1), "2 heads"),
        (torch.ones(3, 1, 1, 4), "size 4"),
    ],
)
def test_keys_or_values_of_another_kind_are_refused_and_change_nothing(cache, odd, tensor, named):
    new = [torch.ones(3, 1, 1, 1)] * 2
    new[odd] = tensor
    with pytest.raises(ValueError, match=f"holds 1 heads of size 1 in torch.float32.*got.*{named}"):
        cache.update(0, *new, torch.tensor([[1], [3], [2]]))
    assert held(cache) == [[1], [2, 3, 4], [5, 6]]
