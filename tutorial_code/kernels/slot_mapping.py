"""The slot mapping: where in a cache's memory each token's keys and values lie.

The kernels check no index, so everything is checked here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cache import KVCache
from ..engine.pages import PagedCache
from ..grouped_cache import GroupedCache
from .weights import Array

# The columns of `tokens`: the token's memory, where its row starts in `slots`, and its position.
MEMORY, ROW_START, POSITION = range(3)


class SlotMapping(NamedTuple):
    """A memory is one `KVCache` or one pool of pages. Sizes and slots count float32s."""

    tokens: Array  # [N, 3]
    slots: Array  # for each row in turn, for each position: where its first head's key is
    addresses: Array  # [memories, layers, 2]: of the keys, and of the values
    sizes: Array  # [memories]: how much lies at each of its addresses
    head_strides: Array  # [memories]: how far it is from one head's key to the next head's


class Memory(NamedTuple):
    tensors: list[Tensor]  # held, so that the addresses stay good
    addresses: list[int]
    size: int
    head_stride: int


def map_slots(
    cache: Any, rows: Sequence[int], spans: Sequence[range], layers: int, Hkv: int, D: int
) -> tuple[SlotMapping, list[Memory]]:
    """Make room for these positions of these rows. The rows' lengths stay as they are."""
    if type(cache) not in (KVCache, GroupedCache, PagedCache):
        raise ValueError(
            "backend='numba' reads a cache's memory itself, so it takes a KVCache or a PagedCache, "
            f"but got a {type(cache).__name__}"
        )
    rows, lengths = cache.check_rows(rows), cache.lengths
    if len(set(rows)) < len(rows):
        raise ValueError(f"a row can take part in a pass only once, got rows {rows}")
    homes = []  # the holder of each row's memory, and the row's index there
    for row, span in zip(rows, spans, strict=True):
        if span.step != 1 or not 0 <= span.start <= lengths[row]:
            raise ValueError(
                f"row {row} holds {lengths[row]} tokens, so positions {span} would leave a hole"
            )
        homes.append(_make_room(cache, row, span.stop))

    # Addresses are read only now, since making room for one row may move the memory of another.
    numbers = {holder: n for n, holder in enumerate(dict.fromkeys(holder for holder, _ in homes))}
    memories = [_memory(holder, layers, Hkv, D) for holder in numbers]
    tokens, slots, row_start = [], [], 0
    for (holder, index), span in zip(homes, spans, strict=True):
        slots.append(_slots(holder, index, span.stop, Hkv, D))
        tokens += [(numbers[holder], row_start, position) for position in span]
        row_start += span.stop
    mapping = SlotMapping(
        tokens=np.array(tokens, np.int64),
        slots=np.concatenate(slots),
        addresses=np.array([m.addresses for m in memories], np.uintp).reshape(-1, layers, 2),
        sizes=np.array([memory.size for memory in memories], np.int64),
        head_strides=np.array([memory.head_stride for memory in memories], np.int64),
    )
    return mapping, memories


def _make_room(cache: Any, row: int, length: int) -> tuple[KVCache | PagedCache, int]:
    if isinstance(cache, PagedCache):
        cache.make_room(row, length)
        return cache, row
    dense, index = cache.make_room(row, length) if isinstance(cache, GroupedCache) else (cache, row)
    dense.require_slots(length)
    return dense, index


def _memory(holder: KVCache | PagedCache, layers: int, Hkv: int, D: int) -> Memory:
    """Allocates what is missing, and checks that each tensor is just what the kernels assume."""
    if isinstance(holder, KVCache):
        like = torch.empty((0, Hkv, 0, D), dtype=torch.float32, device="cpu")
        tensors = [t for layer in range(layers) for t in holder.layer_tensors(layer, like, like)]
        _require(tensors, (len(holder.lengths), Hkv, holder.capacity, D))
        addresses = [tensor.data_ptr() for tensor in tensors]
        return Memory(tensors, addresses, tensors[0].numel(), holder.capacity * D)
    pool, like = holder.pool, torch.empty((0, 2 * Hkv, D), dtype=torch.float32, device="cpu")
    tensors = [pool.store(layer, like) for layer in range(layers)]
    _require(tensors, (len(pool.users), pool.page_size, 2 * Hkv, D))
    # A slot of a page holds its keys, and then its values.
    addresses = [tensor.data_ptr() + 4 * skip for tensor in tensors for skip in (0, Hkv * D)]
    return Memory(tensors, addresses, tensors[0].numel() - Hkv * D, D)


def _require(tensors: list[Tensor], shape: tuple[int, ...]) -> None:
    for t in tensors:
        if t.shape != shape or t.dtype != torch.float32 or not t.is_cpu or not t.is_contiguous():
            raise ValueError(
                f"the cache holds {list(t.shape)} in {t.dtype} on {t.device}, but backend='numba' "
                f"needs a contiguous {list(shape)} in float32 on the CPU: was it filled by "
                "another model?"
            )


def _slots(holder: KVCache | PagedCache, index: int, length: int, Hkv: int, D: int) -> Array:
    if isinstance(holder, KVCache):
        start = index * Hkv * holder.capacity * D
        return np.arange(start, start + length * D, D, dtype=np.int64)
    table, size = holder.tables[index], holder.pool.page_size
    if min(table) < 0 or max(table) >= len(holder.pool.users):
        raise ValueError(f"row {index} has pages {table}, in a pool of {len(holder.pool.users)}")
    slots = np.array(table, np.int64)[:, None] * size + np.arange(size)
    return slots.ravel()[:length] * (2 * Hkv * D)
