"""The plan of a step: which tokens of which rows run, and in which forward passes.

A step is usually one pass. It is cut into smaller steps in two ways. `split` sets unlike rows
apart: prompts of 3 and 40 tokens are read in two passes, to save 37 pads, and then decode together.
`chunks` cuts long prompts into pieces, to bound the memory of a pass.

Nothing here calls a model or changes a cache. `runner.py` carries the plan out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .cache import BaseCache
from .padding import pad_left, positions_from_mask


@dataclass(frozen=True, kw_only=True)
class Step:
    """Work for the model, with no pads. Each list has one entry for each row that takes part."""

    sequences: list[Sequence[int]]  # all of the row's ids
    spans: list[range]  # the positions that run now, which may be none
    rows: list[int]  # the row's place in the cache, which holds all that is before its span
    cache: BaseCache | None
    keep: int  # how many of the last positions need logits

    @classmethod
    def plan(cls, sequences: Sequence[Sequence[int]], cache: BaseCache | None, keep: int) -> "Step":
        """Run what the cache lacks of each sequence: a prompt, one new token, or anything else."""
        held = [0] * len(sequences) if cache is None else cache.lengths
        spans = [range(start, len(ids)) for start, ids in zip(held, sequences, strict=True)]
        rows = list(range(len(sequences)))
        return cls(sequences=list(sequences), spans=spans, rows=rows, cache=cache, keep=keep)

    @property
    def tokens(self) -> list[Sequence[int]]:
        """The ids that run now."""
        pairs = zip(self.sequences, self.spans, strict=True)
        return [ids[span.start : span.stop] for ids, span in pairs]

    @property
    def width(self) -> int:
        """T: the most tokens that any row runs."""
        return max(map(len, self.spans), default=0)

    def padded(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Ids and positions [B, T], padded on the left as in chapter 3."""
        ids, mask = pad_left(self.tokens)
        starts = torch.tensor([[span.start] for span in self.spans])
        return ids.to(device), positions_from_mask(mask, starts).to(device)

    def split(self, call_cost_in_tokens: int, call_cost_in_keys: int) -> Iterator["Step"]:
        """A step from `plan` as smaller ones, wherever their pads cost more than another call.

        One call of the model costs as much as running `call_cost_in_tokens` more tokens in a call,
        or as reading `call_cost_in_keys` more keys. So a row's cost can be counted in calls.
        """

        def cost(span: range) -> float:
            tokens = max(len(span), 1)  # a row with no token still gets a pad
            keys = span.stop if self.cache is None else min(span.stop, self.cache.most_keys)
            return tokens / call_cost_in_tokens + keys / call_cost_in_keys

        for group in [self.rows] if self.cache is None else self.cache.groups():
            for indices in like_sized([cost(self.spans[row]) for row in group]):
                yield self._only([group[index] for index in indices])

    def unpadded_parts(self) -> Iterator["Step"]:
        """A step from `plan` as smaller ones, in each of which all rows are equally long."""
        rows_by_width: dict[int, list[int]] = {}
        for row, span in enumerate(self.spans):
            rows_by_width.setdefault(len(span), []).append(row)
        for width, rows in rows_by_width.items():
            yield replace(self._only(rows), keep=min(self.keep, width))

    def _only(self, rows: list[int]) -> "Step":
        sequences, spans = [self.sequences[row] for row in rows], [self.spans[row] for row in rows]
        return replace(self, sequences=sequences, spans=spans, rows=rows)

    def chunks(self, size: int) -> Iterator["Step"]:
        """Steps of at most `size` tokens a row, to run in turn. Every row ends in the last one."""
        width = self.width
        for start in range(0, width, size):
            end = min(start + size, width)
            spans = []
            for span in self.spans:
                pads = width - len(span)
                spans.append(span[max(start - pads, 0) : max(end - pads, 0)])
            wanted = end - max(start, width - self.keep)  # of the last `keep`, those that are here
            yield replace(self, spans=spans, keep=max(wanted, 1))


def like_sized(costs: Sequence[float]) -> list[list[int]]:
    """Group rows so that little work goes to pads. Each row's cost is counted in model calls.

    Once padded, every row of a group costs as much as its largest. For costs [1, 5, 1], a group
    of rows 0 and 2 saves 2 * (5 - 1) = 8 and takes one more call, so the result is [[0, 2], [1]].
    """

    def split(rows: list[int]) -> list[list[int]]:
        # The rows are sorted by cost. Find the n for which setting the first n apart saves most.
        largest = costs[rows[-1]]
        saving, n = max((n * (largest - costs[row]), n) for n, row in enumerate(rows, start=1))
        return split(rows[:n]) + split(rows[n:]) if saving > 1 else [sorted(rows)]

    return split(sorted(range(len(costs)), key=costs.__getitem__)) if costs else []
