"""The matrix product y = x @ weight.T, where nearly all of a pass's time goes (chapter 14).

Each output has a lane of its own, and adds its terms in the order of the inputs. A tile only
decides how many such sums advance side by side, so every tile gives the same bits.
"""

import os
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from .compiling import HAS_AVX512, OPTIONS, kernel
from .lanes import LANES, fma, load, load_nibbles, prefetch, registers, splat, store, total
from .weights import GROUP, Array

# A tile is some rows by some panels, with one sum of 16 lanes for each pair. The sums must fit in
# the registers: AVX-512 has room for 32 of them, and AVX2 and NEON for 8.
BLOCK = 4 if HAS_AVX512 else int(os.environ.get("BLOCK", 2))  # the panels of a tile of one or two rows
PANELS_OF_TALL_TILE = 4 if HAS_AVX512 else 1
NOPF = int(os.environ.get("NOPF", 1))


@kernel
def multiply(
    x: Array, codes: Array, steps: Any, lows: Any, layer: int, y: Array, first: int, end: int
) -> None:
    """Add x [N, K] times the panels from `first` to `end` to their columns of y [N, M]."""
    N, panel_bytes = len(x), codes.strides[1]
    # Only the first rows' tile waits for a block's weights, which are then in the CPU's cache. To
    # keep memory busy all the while, the tiles fetch the next block between them, at an even pace.
    passes = (N + 5) // 6
    pace = -(-2 * panel_bytes // (x.shape[1] * passes))
    if NOPF and N <= 2 and steps is None:
        pace = 0
    for block in range(first, end, BLOCK):
        ahead = (block + BLOCK) * panel_bytes
        if block + BLOCK >= end:
            pace = 0
        if pace == 0:
            ahead = block * panel_bytes
        row = 0
        while N - row >= 4:
            six = N - row >= 6 and N - row != 8  # two tiles of 4 are faster than 6 and 2
            for panel in range(block, block + BLOCK, PANELS_OF_TALL_TILE):
                if six:
                    ahead = tile(x[row:], codes, steps, lows, layer, y[row:], panel, ahead, pace, 6, PANELS_OF_TALL_TILE)
                else:
                    ahead = tile(x[row:], codes, steps, lows, layer, y[row:], panel, ahead, pace, 4, PANELS_OF_TALL_TILE)
            row += 6 if six else 4
        if N - row >= 2:
            ahead = tile(x[row:], codes, steps, lows, layer, y[row:], block, ahead, pace, 2, BLOCK)
            row += 2
        if N - row == 1:
            tile(x[row:], codes, steps, lows, layer, y[row:], block, ahead, pace, 1, BLOCK)


@kernel
def tile(
    x: Array,
    codes: Array,
    steps: Any,
    lows: Any,
    layer: int,
    y: Array,
    first: int,
    ahead: int,
    pace: int,
    rows: int,
    panels: int,
) -> int:
    """The first `rows` of x times some panels. Returns how far ahead it has fetched, in bytes."""
    K = x.shape[1]
    size = K if steps is None else GROUP  # floats need no groups
    for group in range(K // size):
        sums = registers(rows, panels)
        for pair in range(group * size // 2, (group + 1) * size // 2):
            for p in range(panels):
                prefetch(codes, (layer, 0, 0, 0), ahead)
                ahead += pace
            for half in range(2):  # in 4 bits, two inputs share a byte
                k = np.uint64(2 * pair + half)  # unsigned, or Numba would allow for x[r, -1]
                for p in range(panels):
                    weights = load_codes(codes, (layer, first + p), pair, half)
                    for r in range(rows):
                        sums[r, p] = fma(weights, splat(x[r, k]), sums[r, p])

        # The sum of (code * step + low) * x is step * sum(code * x) + low * sum(x).
        for r in range(rows):
            inputs = load(x, (r, group * GROUP)) + load(x, (r, group * GROUP + LANES))
            for p in range(panels):
                output, at = (r, (first + p) * LANES), (layer, first + p, group, 0)
                step = splat(1) if steps is None else load(steps, at)
                result = fma(step, sums[r, p], load(y, output))
                if steps is not None and r == 0:
                    prefetch(steps, at, BLOCK * steps.strides[1])
                if lows is not None:
                    if r == 0:
                        prefetch(lows, at, BLOCK * lows.strides[1])
                    result = fma(load(lows, at), splat(total(inputs)), result)
                store(y, output, result)
    return ahead


def load_codes(codes: Array, panel: tuple[int, int], pair: int, half: int) -> Any:
    """A panel's 16 codes for input 2 * pair + half. Numba picks the way by the array's type."""


@overload(load_codes, jit_options=OPTIONS, strict=False)
def _load_codes(codes, panel, pair, half):  # type: ignore[no-untyped-def]
    if codes.dtype == types.uint8:
        return lambda codes, panel, pair, half: load_nibbles(codes, (panel[0], panel[1], pair, 0), half)
    return lambda codes, panel, pair, half: load(codes, (panel[0], panel[1], 2 * pair + half, 0))


