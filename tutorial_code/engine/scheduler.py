"""Who runs at each step of continuous batching, and in which pages (chapters 8 and 16)."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from .pages import PagedCache, PagePool
from .request import Row
from .results import Event
from .runner import Runner
from .sampler import choose

SHORTEST_NAP, LONGEST_NAP = 0.001, 0.01  # seconds between two looks for work, when there is none


@dataclass(eq=False)
class Request:
    """A row that has a seat."""

    row: Row
    table: list[int]  # its pages
    held: int  # how many of its tokens are in them
    has_decoded: bool = False  # until then, another row may have yet to fill its shared pages

    @property
    def unread(self) -> int:
        """Tokens that prefill has yet to read. The last token is left for the decode step."""
        return len(self.row.ids) - 1 - self.held


Chunks = dict[Request, int]  # how many prompt tokens each request reads in this step
Twins = dict[Request, Request]  # for a request, the one whose last page it will copy


class Scheduler:
    """First come, first served. The oldest row is never preempted, so none can starve.

    `rows` come in the order of their numbers. A None among them means that none has come yet.
    """

    def __init__(
        self, runner: Runner, pool: PagePool, max_batch: int, rows: Iterator[Row | None]
    ) -> None:
        self.runner, self.pool, self.max_batch, self.arrivals = runner, pool, max_batch, rows
        self.running: list[Request] = []  # oldest first
        self.waiting: deque[Row] = deque()  # preempted rows, and the next arrival if it did not fit
        self.to_cancel: deque[int] = deque()  # any thread may add a row's number
        self._cancelled_early: set[int] = set()  # numbers of rows that have yet to arrive
        self._last_events: deque[Event] = deque()  # of rows that ended without a new token
        self._rows_seen, self._more_may_come = 0, True
        self._pages_checked = len(pool.users)  # the caller checked that these fit in memory

    def run(self) -> Generator[Event, None, None]:
        nap = SHORTEST_NAP
        try:
            while self.running or self.waiting or self._last_events or self._more_may_come:
                self.carry_out_cancellations()
                self._make_room()
                chunks, twins = self._admit()
                if self.running or self._last_events:
                    nap = SHORTEST_NAP
                    yield from self._step(chunks, twins)
                elif self._more_may_come:
                    with self.runner.recorder.paused():
                        time.sleep(nap)
                    nap = min(2 * nap, LONGEST_NAP)
        except (KeyboardInterrupt, GeneratorExit):
            for request in self.running:
                self._save(request)
            raise
        finally:
            for request in self.running:
                # If we stop during a prefill, some pages have a name and not yet their keys.
                self.pool.unpublish(request.table[request.held // self.pool.page_size :])
                self.pool.release(request.table)
            self.running.clear()
            self.waiting.clear()

    def carry_out_cancellations(self) -> None:
        """Safe between two events or two steps, when every page that has a name has its keys."""
        while self.to_cancel:
            number = self.to_cancel.popleft()
            if number >= self._rows_seen:
                self._cancelled_early.add(number)
            for request in [r for r in self.running if r.row.index == number]:
                self._leave(request)
                self._last_events.append(request.row.cancel())
            for row in [row for row in self.waiting if row.index == number]:
                self.waiting.remove(row)
                self._last_events.append(row.cancel())

    def _make_room(self) -> None:
        """Give each row a slot for its last token, at the cost of the newest rows if need be."""
        served = 0
        while served < len(self.running):
            request = self.running[served]
            if self.pool.extend(request.table, len(request.row.ids)):
                served += 1
            else:
                newest = self.running.pop()
                self.pool.release(newest.table)
                self.waiting.appendleft(newest.row)  # it keeps its tokens, and loses only its keys
                self.runner.recorder.trace.preemptions += 1

    def _admit(self) -> tuple[Chunks, Twins]:
        """Seat waiting rows, and share out this step's budget of prompt tokens among them."""
        budget = self.runner.chunk
        chunks: Chunks = {}
        twins: Twins = {}
        # Only the newest row can be part of the way through its prompt.
        request = self.running[-1] if self.running else self._seat_next()
        while request:
            if request.unread and (twin := self._twin_with_last_page(request)):
                twins[request] = twin
            elif request.unread:
                chunks[request] = min(budget, request.unread)
                budget -= chunks[request]
                # The next row may share these pages already. It is read in a later call or in the
                # same one, and a layer writes the keys of all its rows before it reads any.
                self.pool.publish(request.table, request.row.ids[: request.held + chunks[request]])
            request = self._seat_next() if budget else None
        return chunks, twins

    def _seat_next(self) -> Request | None:
        """The row at the head of the queue, if there are a seat and pages for it."""
        if len(self.running) == self.max_batch:
            return None
        row = self.waiting.popleft() if self.waiting else self._next_arrival()
        if row is None:
            return None
        if not (reserved := self.pool.reserve(row.ids)):
            self.waiting.appendleft(row)
            return None
        self.running.append(request := Request(row, *reserved))
        self.runner.recorder.trace.tokens_shared += request.held
        self.runner.recorder.seated(row.index)
        self._restore(request)
        return request

    def _next_arrival(self) -> Row | None:
        """The next row that needs a seat, if one has come."""
        for row in self.arrivals:
            if row is None:
                return None
            self._rows_seen = row.index + 1
            if row.index in self._cancelled_early:
                self._cancelled_early.remove(row.index)
                self._last_events.append(row.cancel())
            elif row.finished:  # it asked for no tokens
                self._last_events.append(row.empty_event())
            else:
                return row
            if len(self._last_events) >= self.max_batch:  # an endless run of these must not pile up
                return None
        self._more_may_come = False
        return None

    def _step(self, chunks: Chunks, twins: Twins) -> Iterator[Event]:
        # A model that needs no pads reads the chunks in the decode step's pass, which saves a call.
        if twins or not self.runner.model.runs_unpadded:
            self._prefill(chunks, twins)
            chunks = {}
        yield from self._decode(chunks)
        while self._last_events:
            yield self._last_events.popleft()

    def _prefill(self, chunks: Chunks, twins: Twins) -> None:
        for batch in _prefill_batches(chunks, self.runner.model.call_cost_in_tokens):
            sequences = [request.row.ids[: request.held + chunks[request]] for request in batch]
            # Together, as a split could run a row before the one that fills its shared pages.
            self.runner.feed(sequences, self._cache(batch), trace_as_prefill=True, together=True)
            for request in batch:
                request.held += chunks[request]
        for request, twin in twins.items():  # only now is the twin sure to have its keys
            page = request.held // self.pool.page_size
            self.pool.copy_into([request.table[page]], [twin.table[page]])
            self.runner.recorder.trace.tokens_shared += request.unread
            request.held += request.unread

    def _decode(self, chunks: Chunks) -> Iterator[Event]:
        """A token for each row that has read its prompt, or will have once it has read `chunks`."""
        ready = {r.row: r for r in self.running if r.unread == chunks.get(r, 0)}
        reading = [request for request in chunks if request.row not in ready]
        if not ready and not reading:
            return
        rows, recorder = list(ready), self.runner.recorder
        sequences = [row.ids for row in rows] + [r.row.ids[: r.held + chunks[r]] for r in reading]
        cache = self._cache([*ready.values(), *reading])
        with recorder.prefill(sum(chunks.values())) if chunks else nullcontext():
            logits = self.runner.feed(sequences, cache, together=bool(chunks))
        for request, count in chunks.items():
            request.held += count
        if not rows:
            return
        recorder.step([row.index for row in rows])
        self.runner.reuse.check_model()
        for row, choice in choose(rows, logits[: len(rows), -1]):
            request = ready[row]
            request.held += 1
            request.has_decoded = True
            if request.held % self.pool.page_size == 0:
                self.pool.publish(request.table, row.ids)
            event = row.append(choice)
            if row.finished:
                self._leave(request)
            yield event

    def _leave(self, request: Request) -> None:
        self._save(request)
        self.running.remove(request)
        self.pool.release(request.table)

    def _restore(self, request: Request) -> None:
        """Take from the prompt cache, if there is one, what the pool did not have."""
        if self.runner.reuse.is_on and request.unread:
            self.runner.reuse.restore(cache := self._cache([request]), [request.row.ids])
            [request.held] = cache.lengths
            self.pool.publish(request.table, request.row.ids[: request.held])

    def _save(self, request: Request) -> None:
        """Give the row's keys to the prompt cache, if there is one."""
        if request.has_decoded:
            cache = PagedCache(self.pool, [request.table], [request.held])
            self.runner.reuse.save(cache, 0, request.row.ids)

    def _twin_with_last_page(self, request: Request) -> Request | None:
        """With `n`, rows share their prompt's full pages, and can copy the one that follows."""
        size = self.pool.page_size
        if request.row.token_ids or request.held % size + request.unread >= size:
            return None
        number = request.row.prompt_number
        return next((r for r in self.running[:-1] if r.row.prompt_number == number), None)

    def _cache(self, requests: list[Request]) -> PagedCache:
        if growth := len(self.pool.users) - self._pages_checked:
            self.runner.check_memory(growth * self.pool.page_size)
            self._pages_checked += growth
        return PagedCache(self.pool, [r.table for r in requests], [r.held for r in requests])


def _prefill_batches(chunks: Chunks, call_cost_in_tokens: int) -> list[list[Request]]:
    """These requests, in order. One joins the last call if its pads cost less than a new call."""

    def pads(batch: list[Request]) -> int:
        widths = [chunks[request] for request in batch]
        return len(widths) * max(widths) - sum(widths)

    batches: list[list[Request]] = []
    for request in chunks:
        if batches and pads([*batches[-1], request]) - pads(batches[-1]) <= call_cost_in_tokens:
            batches[-1].append(request)
        else:
            batches.append([request])
    return batches
