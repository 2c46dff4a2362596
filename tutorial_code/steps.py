"""The plan of a step: which tokens of which rows run, and how they are shared out over calls.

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
    rows: list[int]  # the row's number in the cache, which holds all that is before its span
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

    def split(self, tokens_per_call: int, keys_per_call: int) -> Iterator["Step"]:
        """Smaller steps, wherever one more call of the model costs less than the pads it saves.

        A call is taken to cost as much as running so many tokens, or as reading so many keys.
        """
        for group in [self.rows] if self.cache is None else self.cache.groups():
            spans = [self.spans[row] for row in group]
            costs = [max(len(s), 1) / tokens_per_call + s.stop / keys_per_call for s in spans]
            for places in like_sized(costs):
                rows = [group[place] for place in places]
                sequences = [self.sequences[row] for row in rows]
                yield replace(
                    self, sequences=sequences, spans=[self.spans[row] for row in rows], rows=rows
                )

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
    """Group the indices of these costs so that little goes to padding.

    Padded, each row costs as much as the dearest row of its group. A group itself costs 1.
    """

    def split(rows: list[int]) -> list[list[int]]:
        # Setting the n cheapest rows apart saves each the gap from their dearest to the dearest.
        dearest = costs[rows[-1]]
        saving, n = max((n * (dearest - costs[row]), n) for n, row in enumerate(rows, start=1))
        return split(rows[:n]) + split(rows[n:]) if saving > 1 else [sorted(rows)]

    return split(sorted(range(len(costs)), key=costs.__getitem__)) if costs else []
