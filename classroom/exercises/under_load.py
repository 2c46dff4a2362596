"""Checks for chapter 16."""

from collections import deque
from functools import partial

from tutorial_code import minimal_engine
from tutorial_code.minimal_engine import Pool, Request, release

from .briefly import call
from .checking import Attempt, Checks
from .engines import Engine, compare

check = Checks()


@check.exercise
def percentile(attempt: Attempt) -> None:
    attempt.expect(
        call(attempt, values=[30, 10, 40, 20], p=50),
        20,
        slips={
            "Return one of the values, and not a point between two.": 25,
            "Half of the values are no larger than 20 already. Indices count from 0.": 30,
            "Sort the values first.": 10,
        },
    )
    for p, wanted in ((51, 30), (1, 10), (100, 40), (75, 30)):
        attempt.expect(
            call(attempt, values=[30, 10, 40, 20], p=p),
            wanted,
            hint="Round the number of values up, and then turn it into an index.",
        )
    attempt.expect(call(attempt, values=[0.5, 9.5, 0.5], p=60), 0.5, hint="Count every repeat.")
    attempt.expect(call(attempt, values=list(range(200, 0, -1)), p=99), 198)


@check.exercise
def admit_in_chunks(attempt: Attempt) -> None:
    def case(engine: partial[Engine], seats: int, budget: int, hint: str) -> None:
        reference, parts = minimal_engine.admit_in_chunks, "model pool running waiting"
        compare(attempt, reference, engine, parts, hint, seats=seats, budget=budget)

    case(partial(Engine, 9, [], [7]), 2, 4, "Take pages for all its ids, but read only `budget`.")
    case(partial(Engine, 9, [], [4]), 2, 8, "Leave the last token for the decode step.")
    case(
        partial(Engine, 9, [(3, 2, 3), (7, 4, 7)]),
        2,
        4,
        "A request that is part of the way through goes on, though nobody is seated. One that is "
        "decoding has nothing to read.",
    )
    case(
        partial(Engine, 16, [(5, 2, 5)], [3, 6, 4, 2]),
        4,
        5,
        "Fill every seat first. Then share one budget among them all, oldest first.",
    )
    case(
        partial(Engine, 5, [(6, 1, 6)], [5, 2]),
        3,
        3,
        "If the head of the queue does not fit, nobody is seated. The reading still goes on.",
    )


@check.exercise
def make_room(attempt: Attempt) -> None:
    def case(engine: partial[Engine], hint: str) -> None:
        compare(attempt, minimal_engine.make_room, engine, "pool running waiting", hint)

    case(
        partial(Engine, 5, [(3, 2, 2), (2, 1, 2)]),
        "There is room, so only extend each page table to cover all of its request's ids.",
    )
    case(
        partial(Engine, 4, [(3, 2, 2), (2, 1, 2), (4, 3, 4)], [2]),
        "The newest running request gives up its pages, and goes to the front of the queue. The "
        "request that needed a page then takes one. Do not extend one that you have preempted.",
    )
    case(
        partial(Engine, 2, [(2, 1, 2), (3, 2, 2)]),
        "The request that needs the page is the newest, so it preempts itself, and gets no page.",
    )
    case(
        partial(Engine, 4, [(3, 2, 2), (3, 2, 2), (2, 1, 2), (2, 1, 2)], [2]),
        "Two requests each need a page, so two must go. Keep the queue oldest first.",
    )
    case(
        partial(Engine, 4, [(3, 2, 2), (2, 1, 2), (3, 2, 2), (2, 1, 2)]),
        "Go oldest first, and try again after each preemption. A preempted request gets no page.",
    )


@check.exercise
def cancel(attempt: Attempt) -> None:
    def reference(pool: Pool, running: list[Request], waiting: deque[Request], r: Request) -> None:
        release(pool, r.page_table)
        for requests in (running, waiting):
            if r in requests:
                requests.remove(r)

    class Cancelling(Engine):
        def __init__(self, number: int, has_finished: bool) -> None:
            super().__init__(6, [(3, 2, 3), (4, 3, 4)], [2, 3])
            self.request = self.requests[number]
            self.requests[2].ids = list(self.requests[3].ids)  # two people may ask the same
            if has_finished:
                reference(self.pool, self.running, self.waiting, self.request)

        def __str__(self) -> str:
            return f"request {self.names([self.request])[0]}, and {super().__str__()}"

    for number, has_finished, hint in (
        (0, False, "A running request leaves `running`, and gives back its pages."),
        (3, False, "A waiting request leaves the queue, wherever it stands."),
        (1, True, "This request is in neither list, so nothing should change."),
    ):
        engine = partial(Cancelling, number, has_finished)
        compare(attempt, reference, engine, "pool running waiting request", hint)
