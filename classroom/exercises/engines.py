"""What the checks of chapters 8 and 16 have in common: a small engine, caught in mid-run."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tutorial_code.minimal_engine import Pool, Request, extend, run

from .checking import Attempt, WrongAnswer
from .toys import ToyModel, V

PAGE_SIZE = 2


class EngineModel(ToyModel):
    def __call__(self, ids: Tensor, positions: Tensor, cache: Any = None, keep: int = 1) -> Tensor:
        if torch.is_tensor(ids) and ids.numel() == 0:
            raise WrongAnswer("it calls the model on no tokens. Skip a request with none to read.")
        if cache is not None and int(positions.max()) >= cache.page_tables.shape[1] * PAGE_SIZE:
            raise WrongAnswer("it runs a token that has no page yet. Extend the page table first.")
        return super().__call__(ids, positions, cache, keep)


class Engine:
    """Requests a, b, c and so on, oldest first.

    Args:
        running: for each, how many ids it has, how many it holds, and how many its pages cover.
        waiting: for each, how many ids it has.
    """

    def __init__(
        self, pages: int, running: Sequence[tuple[int, int, int]], waiting: Sequence[int] = ()
    ) -> None:
        self.model, self.pool = EngineModel(), Pool(pages, PAGE_SIZE)
        lengths = [length for length, _, _ in running] + list(waiting)
        self.requests = [
            Request([(5 * n + 3 * t + 1) % V for t in range(length)], length + 9)
            for n, length in enumerate(lengths)
        ]
        self.running = self.requests[: len(running)]
        self.waiting = deque(self.requests[len(running) :])
        for request, (_, held, covered) in zip(self.running, running, strict=True):
            extend(self.pool, request.page_table, covered)
            if held:
                run(self.model, self.pool, [request], held)
        self.model.calls.clear()

    def names(self, requests: Any) -> list[str]:
        known = {id(request): chr(ord("a") + n) for n, request in enumerate(self.requests)}
        return [
            known.get(id(request), "a new object, in place of a request") for request in requests
        ]

    def __str__(self) -> str:
        lines = [f"pages of {PAGE_SIZE} slots, of which {self.pool.users.count(0)} are free"]
        for name, r in zip(self.names(self.requests), self.requests, strict=True):
            state = "running" if r in self.running else "waiting" if r in self.waiting else "done"
            lines.append(
                f"  {name} is {state}: ids={r.ids}, held={r.held}, page_table={r.page_table}"
            )
        return "\n".join(lines)


def compare(
    attempt: Attempt,
    reference: Callable[..., Any],
    make: Callable[[], Engine],
    arguments: str,
    hint: str,
    **settings: Any,
) -> None:
    """The attempt must leave an engine as `reference` does, though it may choose other pages.

    `arguments` names the engine's parts that both are given, before `settings`.
    """
    got, want = make(), make()
    shown = ", ".join([*arguments.split(), *(f"{k}={v}" for k, v in settings.items())])
    before = str(got)
    try:
        result = attempt(*(getattr(got, name) for name in arguments.split()), *settings.values())
    finally:
        attempt.last_call = f"{attempt.name}({shown}), with {before}"
    wanted = reference(*(getattr(want, name) for name in arguments.split()), *settings.values())

    for part in ("running", "waiting"):
        names = got.names(getattr(got, part)), want.names(getattr(want, part))
        attempt.expect(*names, what=f"afterwards `{part}`", hint=hint)
    calls = ([(call.ids, call.positions) for call in each.model.calls] for each in (got, want))
    attempt.expect(*calls, what="the model's calls, as (ids, positions),", hint=hint)
    for name, ours, theirs in zip(
        got.names(got.requests), got.requests, want.requests, strict=True
    ):
        attempt.expect(ours.ids, theirs.ids, what=f"afterwards {name}.ids", hint=hint)
        attempt.require(all(type(t) is int for t in ours.ids), "an id must be a Python int.")
        sizes = len(ours.page_table), len(theirs.page_table)
        attempt.expect(*sizes, what=f"afterwards the number of {name}'s pages", hint=hint)
        advice = "`held` counts the tokens whose keys are in its pages. "
        advice += "`run` adds to it." if theirs.page_table else "With no pages, set it to 0."
        if theirs.page_table or theirs in want.waiting:  # not for one that has left
            attempt.expect(ours.held, theirs.held, what=f"afterwards {name}.held", hint=advice)
    listed = [page for request in got.requests for page in request.page_table]
    attempt.expect(
        got.pool.users,
        [listed.count(page) for page in range(len(got.pool.users))],
        what="afterwards pool.users",
        hint="Take pages with `extend`, and give them back with `release`.",
    )
    if wanted is not None:
        attempt.require(isinstance(result, list), f"it should return a list, not {result!r}.")
        attempt.expect(sorted(got.names(result)), want.names(wanted), hint=hint)
