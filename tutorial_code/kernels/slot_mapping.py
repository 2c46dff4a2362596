"""The slot mapping: where in a cache's memory each token's keys and values lie.

The kernels check no index, so everything is checked here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cache import KVCache, check_rows
from ..engine.kv_cache import PagedCache
from .weights import Array

# The columns of `tokens`: where the token's row starts in `slots`, and its position.
ROW_START, POSITION = range(2)
_EMPTY = torch.empty(0, dtype=torch.float32, device="cpu")


class SlotMapping(NamedTuple):
    """Sizes and slots count float32s."""

    tokens: Array  # [N, 2]
    slots: Array  # for each row in turn, for each position: where its first head's key is
    addresses: Array  # [layers, 2]: of the keys, and of the values
    size: int  # how much lies at each address
    head_stride: int  # how far it is from one head's key to the next head's


def map_slots(
    cache: Any, rows: Sequence[int], spans: Sequence[range], layers: int, Hkv: int, D: int
) -> tuple[SlotMapping, list[Tensor]]:
    """Also returns the tensors, which the caller must hold for the addresses to stay good."""
    rows = check_rows(rows, len(cache.lengths))
    if len(set(rows)) < len(rows):
        raise ValueError(f"a row can take part in a pass only once, got rows {rows}")
    for row, span in zip(rows, spans, strict=True):
        cache.check_span(row, span)

    like, shape = _EMPTY.view(0, Hkv, 0, D), tuple[int, ...]()
    if type(cache) is KVCache:
        shape = len(cache.lengths), Hkv, cache.capacity, D
        tensors = [t for layer in range(layers) for t in cache.layer_tensors(layer, like, like)]
        starts = [row * Hkv * cache.capacity for row in rows]
        slots = [start + np.arange(span.stop) for start, span in zip(starts, spans, strict=True)]
    else:
        shape = Hkv, cache.pool.capacity, D
        tensors = [t for layer in range(layers) for t in cache.pool.layer(layer, like, like)]
        slots = [_in_pages(cache, row, span.stop) for row, span in zip(rows, spans, strict=True)]
    for t in tensors:
        if t.shape != shape or t.dtype != torch.float32 or not t.is_cpu or not t.is_contiguous():
            raise ValueError(
                f"the cache holds {list(t.shape)} in {t.dtype} on {t.device}, but backend='numba' "
                f"needs a contiguous {list(shape)} in float32 on the CPU: was it filled by "
                "another model?"
            )

    tokens, row_start = [], 0
    for span in spans:
        tokens += [(row_start, position) for position in span]
        row_start += span.stop
    mapping = SlotMapping(
        tokens=np.array(tokens, np.int64),
        slots=np.concatenate(slots).astype(np.int64) * D,
        addresses=np.array([t.data_ptr() for t in tensors], np.uintp).reshape(layers, 2),
        size=tensors[0].numel(),
        head_stride=shape[-2] * D,
    )
    return mapping, tensors


def check_cache(cache: Any) -> None:
    if cache is not None and type(cache) not in (KVCache, PagedCache):
        raise ValueError(
            "backend='numba' reads a cache's memory itself, so it takes a KVCache or the engine's "
            f"pages, but got a {type(cache).__name__}: load with backend='scratch' to use your own"
        )


def _in_pages(cache: PagedCache, row: int, length: int) -> Array:
    table, size = np.array(cache.seqs[row].page_table, np.int64), cache.pool.pages.page_size
    if table.min() < 0 or table.max() >= cache.pool.capacity // size:
        raise ValueError(f"row {row} has pages {table}, in a pool of {cache.pool.capacity} slots")
    return (table[:, None] * size + np.arange(size)).ravel()[:length]
