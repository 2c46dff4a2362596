"""Attention for one token, and for the G query heads that share one key/value head.

There is no mask and no pad: `places` lists just the keys that the token may see. `keys` and
`values` are a layer's whole memory as flat arrays, and key s is `keys[places[s]:][:D]`. So the
cache is read where it lies, in one piece or in pages.
"""

import numpy as np

from .compiling import kernel
from .lanes import LANES, exp, fma, largest, load, maximum, registers, splat, store, total
from .weights import Array

SPAN = 64  # so many keys stay in the CPU's nearest cache while each head in turn reads them


@kernel
def attend(
    q: Array, keys: Array, values: Array, places: Array, D: int, scores: Array, y: Array
) -> None:
    """q and y hold G heads of D numbers. `scores` is room for G rows of S, filled up to 16s."""
    G, S = len(q) // D, len(places)
    for first in range(0, S, SPAN):
        span = places[first : first + SPAN]
        for g in range(G):
            dot_products(q[g * D : (g + 1) * D], keys, span, scores[g][first:])
    for g in range(G):
        softmax(scores[g], S, np.float32(1 / np.sqrt(D)))
    for i in range(len(y)):
        y[i] = 0
    for first in range(0, S, SPAN):
        span = places[first : first + SPAN]
        for g in range(G):
            add_values(scores[g][first:], values, span, y[g * D : (g + 1) * D])


@kernel
def dot_products(q: Array, keys: Array, places: Array, scores: Array) -> None:
    """Of q [D] with each key: 64 features at a time, then 16, then one."""
    for s in range(len(places)):
        scores[s] = 0
    D = len(q)
    for first in range(0, D - D % 64, 64):
        dot_features(q, keys, places, scores, first, 4)
    for first in range(D - D % 64, D - D % LANES, LANES):
        dot_features(q, keys, places, scores, first, 1)
    for d in range(D - D % LANES, D):
        for s in range(len(places)):
            scores[s] += q[d] * keys[places[s] + d]


@kernel
def dot_features(
    q: Array, keys: Array, places: Array, scores: Array, first: int, vectors: int
) -> None:
    query = registers(1, vectors)
    for v in range(vectors):
        query[0, v] = load(q, first + v * LANES)
    for s in range(len(places)):
        products = query[0, 0] * load(keys, places[s] + first)
        for v in range(1, vectors):
            products = fma(query[0, v], load(keys, places[s] + first + v * LANES), products)
        scores[s] += total(products)


@kernel
def softmax(scores: Array, S: int, scale: np.float32) -> None:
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
    D = len(y)
    for first in range(0, D - D % 64, 64):
        add_features(weights, values, places, y, first, 4)
    for first in range(D - D % 64, D - D % LANES, LANES):
        add_features(weights, values, places, y, first, 1)
    for d in range(D - D % LANES, D):
        for s in range(len(places)):
            y[d] += weights[s] * values[places[s] + d]


@kernel
def add_features(
    weights: Array, values: Array, places: Array, y: Array, first: int, vectors: int
) -> None:
    sums = registers(1, vectors)
    for v in range(vectors):
        sums[0, v] = load(y, first + v * LANES)
    for s in range(len(places)):
        for v in range(vectors):
            value = load(values, places[s] + first + v * LANES)
            sums[0, v] = fma(splat(weights[s]), value, sums[0, v])
    for v in range(vectors):
        store(y, first + v * LANES, sums[0, v])
