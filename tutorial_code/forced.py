"""Tokens that a constraint leaves no choice about need not wait for a step each (chapter 12).

They are fed in one pass, as chapter 9 feeds its guesses, and then chosen as any others are. So
the results are the same, log-probabilities included. Skip this at first.
"""

from collections.abc import Iterator

from .cache import BaseCache
from .engine.request import Choice, Row
from .engine.runner import Runner
from .engine.sampler import choose

MOST_FORCED = 16  # tokens for a row in one step; each needs logits, which take memory


def forced_ids(runner: Runner, rows: list[Row]) -> list[list[int]]:
    """For each row, the ids that are sure to come next. Without a constraint there are none."""
    limit = min(MOST_FORCED, runner.model.most_rows // len(rows) - 1) if runner.use_cache else 0
    return [row.forced_ids(limit) for row in rows]


def run_ahead(
    runner: Runner, rows: list[Row], cache: BaseCache, forced: list[list[int]]
) -> Iterator[tuple[Row, Choice]]:
    """Each row's forced tokens and one more. Append each to its row before asking for the next."""
    texts = [row.ids + ids for row, ids in zip(rows, forced, strict=True)]
    logits = runner.feed(texts, cache, keep=1 + max(map(len, forced)))
    return (
        pair
        for place, row in sorted(enumerate(rows), key=lambda pair: pair[1].index)
        for column in range(-1 - len(forced[place]), 0)
        for pair in choose([row], logits[place, column][None])
    )
