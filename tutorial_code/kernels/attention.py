"""Attention for one token, and for the G query heads that share one key/value head.

There is no mask and no pad: `places` lists just the keys that the token may see. `keys` and
`values` are a layer's whole memory as flat arrays, and key s is `keys[places[s]:][:D]`. So the
cache is read where it lies, in one piece or in pages.
"""

import numpy as np

from .compiling import kernel
from .lanes import LANES, exp, fma, largest, load, maximum, prefetch, registers, splat, store, total
from .weights import Array
import os

SPAN = int(os.environ.get("SPAN", 32))  # so many keys stay in the CPU's nearest cache while each head in turn reads them
TOGETHER = 4  # the keys whose dot products advance side by side
PF = int(os.environ.get("PF", 1))


@kernel
def attend(
    q: Array, keys: Array, values: Array, places: Array, D: int, scores: Array, y: Array
) -> None:
    """q and y hold G heads of D numbers. `scores` is room for G rows of S, filled up to 16s."""
    G, S = len(q) // D, len(places)
    for first in range(0, S, SPAN):
        span = places[first : first + SPAN]
        for g in range(G):
            dot_products(q[g * D : (g + 1) * D], keys, span, scores[g, first:])
    for g in range(G):
        softmax(scores[g], S, np.float32(D**-0.5))
    for i in range(len(y)):
        y[i] = 0
    for first in range(0, S, SPAN):
        span = places[first : first + SPAN]
        for g in range(G):
            add_values(scores[g, first:], values, span, y[g * D : (g + 1) * D])


@kernel
def dot_products(q: Array, keys: Array, places: Array, scores: Array) -> None:
    D, last = len(q), len(places) - 1
    whole = D - D % LANES
    for first in range(0, len(places), TOGETHER):
        sums = registers(TOGETHER, 1)
        for d in range(0, whole, LANES):
            for s in range(TOGETHER):  # past the end, the last key stands in
                place = places[np.uint64(min(first + s, last))] + d
                if PF:
                    prefetch(keys, place, 16 * 4 * D)
                sums[s, 0] = fma(load(q, d), load(keys, place), sums[s, 0])
        for s in range(TOGETHER):
            scores[np.uint64(first + s)] = total(sums[s, 0])
    for d in range(whole, D):
        for s in range(len(places)):
            scores[s] += q[d] * keys[places[s] + d]


@kernel
def softmax(scores: Array, S: int, scale: float) -> None:
    """Of the first S scores times `scale`, in place."""
    end = S + -S % LANES
    for s in range(S, end):
        scores[s] = -np.inf
    tops = splat(-np.inf)
    for s in range(0, end, LANES):
        tops = maximum(load(scores, s), tops)
    top, sums = splat(largest(tops)), splat(0)
    for s in range(0, end, LANES):
        weights = exp((load(scores, s) - top) * splat(scale))
        store(scores, s, weights)
        sums += weights
    share = splat(1 / total(sums))
    for s in range(0, end, LANES):
        store(scores, s, load(scores, s) * share)


@kernel
def add_values(weights: Array, values: Array, places: Array, y: Array) -> None:
    """Add each value, times its weight, to y [D]: 64 features at a time, then 16, then one."""
    D, done = len(y), 0
    while D - done >= 4 * LANES:
        done = add_features(weights, values, places, y, done, 4)
    while D - done >= LANES:
        done = add_features(weights, values, places, y, done, 1)
    for d in range(done, D):
        for s in range(len(places)):
            y[d] += weights[s] * values[places[s] + d]


@kernel
def add_features(
    weights: Array, values: Array, places: Array, y: Array, first: int, vectors: int
) -> int:
    sums = registers(1, vectors)
    for v in range(vectors):
        sums[0, v] = load(y, first + v * LANES)
    for s in range(len(places)):
        for v in range(vectors):
            if PF:
                prefetch(values, places[s] + first + v * LANES, 16 * 4 * len(y))
            value = load(values, places[s] + first + v * LANES)
            sums[0, v] = fma(splat(weights[s]), value, sums[0, v])
    for v in range(vectors):
        store(y, first + v * LANES, sums[0, v])
    return first + vectors * LANES
