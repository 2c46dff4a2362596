"""Checks for chapter 11."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ...minimal import Cache
from .briefly import call
from .checking import Attempt, Checks
from .toys import ToyModel, V

check = Checks()

Child = tuple[float, int, int]
Found = list[tuple[float, list[int]]]


def _children(totals: list[float], logprobs: Tensor) -> list[Child]:
    """All of them, best first."""
    rows = enumerate(logprobs.tolist())
    every = [(totals[b] + x, b, token) for b, row in rows for token, x in enumerate(row)]
    return sorted(every, reverse=True)


def _rounded(children: Any) -> list[Child]:
    return [(round(total, 5), parent, token) for total, parent, token in children]


@check.exercise
def best_children(attempt: Attempt) -> None:
    for totals, logprobs, width in (
        ([-1.0, -1.2], torch.tensor([[-1.1, -1.1, -1.1], [-0.8, -3.0, -0.7]]), 2),
        ([0.0], torch.tensor([[-2.0, -0.5, -3.0, -1.4]]), 3),
        ([-4.0, -1.0, -1.5], torch.tensor([[-0.1, -2.4], [-1.2, -0.4], [-0.2, -1.7]]), 2),
        ([-2.0, -2.5, -2.2, -3.0], torch.randn(4, 7).log_softmax(-1), 5),
    ):
        got = call(attempt, totals=totals, logprobs=logprobs, width=width)
        every = _children(totals, logprobs)
        slips = {
            "A child's total includes its parent's.": _children([0.0] * 4, logprobs)[:width],
            "One beam may have several of the best children. Rank them all together.": [
                child for i, child in enumerate(every) if child[1] not in [c[1] for c in every[:i]]
            ][:width],
            "The best comes first.": every[:width][::-1],
            "The parent comes before the token.": [(x, t, p) for x, p, t in every[:width]],
        }
        hint = "In the flat list of all B * V children, the index is parent * V + token."
        attempt.expect(got, _rounded(every[:width]), slips=slips, hint=hint)
        attempt.require(
            all(list(map(type, child)) == [float, int, int] for child in got),
            "each child should be a plain float and two plain ints. Try `tolist`.",
        )


@check.exercise
def follow(attempt: Attempt) -> None:
    for texts, parents in (
        ([[1, 2], [3, 4], [5, 6]], [2, 0, 0]),
        ([[1], [2]], [1, 0]),
        ([[]], [0, 0, 0]),
        ([[1], [2], [3]], [1]),
    ):
        cache, children = Cache(4), [(-1.0 - i, p, 7 + i) for i, p in enumerate(parents)]
        for layer in range(2):
            cache.keys[layer], cache.values[layer] = torch.randn(2, len(texts), 2, 4, 3)
        before = deepcopy(cache)
        got = call(attempt, texts=texts, cache=cache, children=children)
        hint = "A child's text is its parent's, and then its token."
        attempt.expect(got, [texts[p] + [token] for _, p, token in children], hint=hint)
        for name in ("keys", "values"):
            for layer, old in getattr(before, name).items():
                rows = [
                    next((i for i, was in enumerate(old) if torch.equal(row, was)), None)
                    for row in getattr(cache, name)[layer]
                ]
                hint = "Pick all the rows at once. A copy in place can overwrite what it needs."
                if rows == list(range(len(texts))):
                    hint = "Nothing has changed here. Put the new tensor into the cache's dict."
                what = f"the old rows that cache.{name}[{layer}] now holds"
                attempt.expect(rows, parents, what=what, hint=hint)
                attempt.require(
                    getattr(cache, name)[layer].stride(0) or len(parents) == 1,
                    "the rows share their memory, so a write to one would change them all.",
                )


def _logprobs(ids: list[int]) -> Tensor:
    return ToyModel()(torch.tensor([ids]), torch.arange(len(ids))[None])[0, -1].log_softmax(-1)


def _search(
    prompt: list[int], width: int, steps: int, stop_ids: list[int], narrows: bool = True
) -> Found:
    beams: Found = [(0.0, [])]
    finished: Found = []
    for _ in range(steps):
        every = [
            (total + x, [*text, token])
            for total, text in beams
            for token, x in enumerate(_logprobs(prompt + text).tolist())
        ]
        kept = sorted(every, reverse=True)[: width - narrows * len(finished)]
        finished += [child for child in kept if child[1][-1] in stop_ids]
        beams = [child for child in kept if child[1][-1] not in stop_ids]
    return [(round(total, 4), text) for total, text in sorted(finished + beams, reverse=True)]


@check.exercise
def beam_search(attempt: Attempt) -> None:
    cases: list[tuple[list[int], int, int, list[int]]] = [
        ([5, 6, 7], 2, 1, []),
        ([5, 6, 7], 1, 3, []),
        ([5, 6, 7], 3, 5, []),
        ([9], 4, 6, list(range(0, V, 5))),
        ([3, 1, 4, 1], 4, 6, list(range(1, V, 3))),
        ([8, 2], 3, 30, list(range(0, V, 2))),
        ([8, 2], 2, 4, list(range(V))),
    ]
    for prompt, width, steps, stop_ids in cases:
        model, want = ToyModel(), _search(prompt, width, steps, stop_ids)
        got = call(
            attempt,
            model=model,
            prompt=prompt,
            width=width,
            max_new_tokens=steps,
            stop_ids=stop_ids,
        )
        attempt.require(
            model.calls and model.calls[0].ids == [prompt],
            "the first call should give the model the prompt, as one row.",
        )
        for position, later in enumerate(model.calls[1:], start=len(prompt)):
            attempt.require(later.ids, "it calls the model with no rows. Stop when none is left.")
            attempt.require(
                len(later.ids[0]) == 1 and later.cache is not None,
                "after the prompt, give the model one token for each beam, and the cache.",
            )
            attempt.require(
                not any(row[0] in stop_ids for row in later.ids),
                "it feeds a stop id to the model. A finished text leaves the batch.",
            )
            what = f"the positions of call {position - len(prompt) + 2}"
            hint = "All beams go in one call, and the first new token follows the prompt."
            attempt.expect(later.positions, [[position]] * len(later.ids), what=what, hint=hint)
        slips = {
            "Each finished text narrows the search by one.": _search(
                prompt, width, min(steps, 8), stop_ids, narrows=False
            ),
            "Return the beams that were still going, too.": [
                each for each in want if each[1][-1] in stop_ids
            ],
            "Leave the prompt out of each text.": [(x, prompt + text) for x, text in want],
            "The best comes first.": want[::-1],
        }
        hint = (
            "Are the totals sums of log-probabilities, does the cache follow the beams that go on, "
            "and are finished and unfinished texts sorted together?"
        )
        attempt.expect(got, want, slips=slips, hint=hint, tolerance=1e-3)
