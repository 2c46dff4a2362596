"""Attention for one token, and for the G query heads that share one key/value head.

There is no mask and no pad: `slots` lists just the keys that the token may see. `keys` and
`values` are a layer's whole memory as flat arrays, and key s is `keys[slots[s]:][:D]`. So the
cache is read where it lies, in one piece or in pages.
"""

import numpy as np

from .compiling import kernel
from .lanes import LANES, exp, fma, largest, load, maximum, registers, splat, store, total
from .weights import Array

SPAN = 64  # keys at a time: few enough to stay in the L1 cache while each head reads them


@kernel
def attend(
    q: Array, keys: Array, values: Array, slots: Array, D: int, scores: Array, y: Array
) -> None:
    """q and y hold G heads of D numbers. `scores` is scratch space [G, S rounded up to 16]."""
    G, S = len(q) // D, len(slots)
    for first in range(0, S, SPAN):
        span = slots[first : first + SPAN]
        for g in range(G):
            dot_products(q[g * D : (g + 1) * D], keys, span, scores[g][first:])
    for g in range(G):
        softmax(scores[g], S, np.float32(1 / np.sqrt(D)))
    for i in range(len(y)):
        y[i] = 0
    for first in range(0, S, SPAN):
        span = slots[first : first + SPAN]
        for g in range(G):
            add_values(scores[g][first:], values, span, y[g * D : (g + 1) * D])


@kernel
def dot_products(q: Array, keys: Array, slots: Array, scores: Array) -> None:
    """The dot product of q [D] with each key: 64 features at a time, then 16, then one."""
    for s in range(len(slots)):
        scores[s] = 0
    D = len(q)
    for first in range(0, D - D % 64, 64):
        dot_features(q, keys, slots, scores, first, 4)
    for first in range(D - D % 64, D - D % LANES, LANES):
        dot_features(q, keys, slots, scores, first, 1)
    for d in range(D - D % LANES, D):
        for s in range(len(slots)):
            scores[s] += q[d] * keys[slots[s] + d]


@kernel
def dot_features(
    q: Array, keys: Array, slots: Array, scores: Array, first: int, vectors: int
) -> None:
    query = registers(1, vectors)
    for v in range(vectors):
        query[0, v] = load(q, first + v * LANES)
    for s in range(len(slots)):
        products = query[0, 0] * load(keys, slots[s] + first)
        for v in range(1, vectors):
            products = fma(query[0, v], load(keys, slots[s] + first + v * LANES), products)
        scores[s] += total(products)


@kernel
def softmax(scores: Array, S: int, scale: np.float32) -> None:
    """The softmax of the first S scores times `scale`, in place."""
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
def add_values(weights: Array, values: Array, slots: Array, y: Array) -> None:
    """Add each value, times its weight, to y [D]: 64 features at a time, then 16, then one."""
    D = len(y)
    for first in range(0, D - D % 64, 64):
        add_features(weights, values, slots, y, first, 4)
    for first in range(D - D % 64, D - D % LANES, LANES):
        add_features(weights, values, slots, y, first, 1)
    for d in range(D - D % LANES, D):
        for s in range(len(slots)):
            y[d] += weights[s] * values[slots[s] + d]


@kernel
def add_features(
    weights: Array, values: Array, slots: Array, y: Array, first: int, vectors: int
) -> None:
    sums = registers(1, vectors)
    for v in range(vectors):
        sums[0, v] = load(y, first + v * LANES)
    for s in range(len(slots)):
        for v in range(vectors):
            value = load(values, slots[s] + first + v * LANES)
            sums[0, v] = fma(splat(weights[s]), value, sums[0, v])
    for v in range(vectors):
        store(y, first + v * LANES, sums[0, v])
