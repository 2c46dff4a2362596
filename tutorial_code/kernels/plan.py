"""A forward pass as a list of jobs, which any thread can take. Nothing here is compiled.

A pass is a series of stages, and each stage needs all that came before. The jobs of one stage do
not need each other. A job is a range of tokens by a range of parts, where a part is a panel of a
matmul, or a key/value head in attention. No sum is ever shared between two jobs.
"""

from functools import lru_cache
from itertools import pairwise, product

import numpy as np

from .matmul import MAX_PANELS
from .weights import Array

EMBED, ATTENTION_NORM, QKV, STORE, ATTEND, OUT, MLP_NORM, GATE_UP, GATE, DOWN, LAST_NORM, HEAD = (
    range(12)
)
# A job's columns. WAITS_FOR is how many jobs must be done before it starts.
STAGE, LAYER, FIRST_TOKEN, END_TOKEN, FIRST_PART, END_PART, WAITS_FOR = range(7)

MAX_TOKENS = 96  # in a matmul's job, so that its inputs stay in the CPU's cache
JOBS_PER_THREAD = 2


@lru_cache(maxsize=32)
def plan(
    tokens: int, kept: int, threads: int, layers: int, kv_heads: int, panels: tuple[int, ...]
) -> Array:
    """The jobs [jobs, 7] in order. `kept` tokens need logits; `panels` has each matmul's count."""
    # Few large jobs read memory best. With more tokens, small ones keep a slow core from lagging.
    jobs = threads * min(JOBS_PER_THREAD * tokens, 8)

    def by_token(count: int, parts: int = 1) -> list[tuple[int, ...]]:
        return [(*a, *b) for b, a in product(cut(parts, parts), cut(count, jobs))]

    def by_panel(count: int, panels: int) -> list[tuple[int, ...]]:
        rows = cut(count, -(-count // MAX_TOKENS), multiple=6)
        columns = cut(panels, -(-jobs // max(len(rows), 1)), multiple=MAX_PANELS)
        return [(*a, *b) for a, b in product(rows, columns)]

    qkv, out, gate_up, down, head = panels
    each = by_token(tokens)
    layer = {
        ATTENTION_NORM: each,
        QKV: by_panel(tokens, qkv),
        STORE: each,
        ATTEND: by_token(tokens, kv_heads),
        OUT: by_panel(tokens, out),
        MLP_NORM: each,
        GATE_UP: by_panel(tokens, gate_up),
        GATE: each,
        DOWN: by_panel(tokens, down),
    }
    start, one_layer = _table({EMBED: each}), _table(layer)
    end = _table({LAST_NORM: by_token(kept), HEAD: by_panel(kept, head)})
    table = np.concatenate([start, *[one_layer] * layers, end])
    table[len(start) : len(table) - len(end), LAYER] = np.arange(layers).repeat(len(one_layer))
    opens_stage = np.diff(table[:, STAGE], prepend=-1) != 0
    table[:, WAITS_FOR] = np.maximum.accumulate(np.arange(len(table)) * opens_stage)
    return table


def cut(count: int, pieces: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Cut `range(count)` into at most `pieces` even parts that start at multiples of `multiple`."""
    units = -(-count // multiple)
    pieces = max(min(pieces, units), 1)
    edges = [min(units * i // pieces * multiple, count) for i in range(pieces + 1)]
    return [(first, end) for first, end in pairwise(edges) if first < end]


def _table(stages: dict[int, list[tuple[int, ...]]]) -> Array:
    rows = [(stage, 0, *job, 0) for stage, jobs in stages.items() for job in jobs]
    return np.array(rows, np.int64).reshape(-1, 7)
