"""Continuous batching: a waiting prompt takes a seat as soon as one is free (chapter 8)."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .checks import check_int
from .choosing import choose
from .options import Options
from .paged_cache import PagedCache, PagePool, pages_needed
from .prompts import Prompt, Prompts, encode, split_prompts
from .results import Completion, Event, collect
from .reuse import KeyStore
from .rows import Row, rows_of_prompt
from .runner import Runner
from .trace import Trace


def generate_continuous(
    model: Any,
    prompts: Prompts | Iterable[Prompt],
    *,
    max_batch: int = 16,
    cache_tokens: int | None = None,
    page_size: int = 16,
    prefill_chunk: int = 512,
    prompt_cache: KeyStore | None = None,
    attention_mask: Tensor | None = None,
    trace: Trace | None = None,
    **options: Any,
) -> list[Completion]:
    """`generate` for many prompts: the same results, with at most `max_batch` rows at a time.

    Args:
        max_batch: the number of seats.
        cache_tokens: the cache's size, rounded up to whole pages. When it is full, the newest row
            gives up its pages and is computed again later. None lets the cache grow as needed.
        page_size: tokens per page. Rows share the full pages that their prompts have in common.
        prefill_chunk: the most prompt tokens to read between two decode steps.
        prompt_cache: a `PromptCache`, which keeps keys from one call to the next.
        options: `generate`'s tokenizer, length, sampling, stop, processor and constraint
            arguments, `n` and `top_logprobs`.
    """
    events = stream_continuous(
        model,
        prompts,
        max_batch=max_batch,
        cache_tokens=cache_tokens,
        page_size=page_size,
        prefill_chunk=prefill_chunk,
        prompt_cache=prompt_cache,
        attention_mask=attention_mask,
        trace=trace,
        **options,
    )
    return collect(events)


def stream_continuous(
    model: Any,
    prompts: Prompts | Iterable[Prompt],
    *,
    max_batch: int = 16,
    cache_tokens: int | None = None,
    page_size: int = 16,
    prefill_chunk: int = 512,
    prompt_cache: KeyStore | None = None,
    attention_mask: Tensor | None = None,
    trace: Trace | None = None,
    **options: Any,
) -> Generator[Event, None, None]:
    """`generate_continuous`, as an `Event` for each token.

    A list of prompts is checked at once. An iterator is read, and checked, one prompt at a time
    as seats come free, and only the active rows are held.
    """
    runner = Runner(model, prefill_chunk=prefill_chunk, prompt_cache=prompt_cache, trace=trace)
    runner.require_cache("continuous batching")
    check_int("max_batch", max_batch, 1)
    check_int("page_size", page_size, 1)
    limit = None
    if cache_tokens is not None:
        limit = pages_needed(check_int("cache_tokens", cache_tokens, 1), page_size)
        runner.check_memory(limit * page_size)
    given: Any = prompts
    lazy = isinstance(given, Iterable) and not isinstance(given, Sized) and attention_mask is None
    given = given if lazy else split_prompts(given, attention_mask)
    checked = Options(runner.model, None if lazy else len(given), **options)

    def arrivals() -> Iterator[Row]:
        index = -1
        for index, prompt in enumerate(given):
            ids = encode(f"prompt {index}", prompt, runner.model, checked.tokenizer)
            row, *twins = rows_of_prompt(index, ids, checked)
            runner.require_cache(f"prompt {index}: continuous batching", row.max_length - 1)
            if cache_tokens is not None and row.max_length > cache_tokens:
                why = ", which max_new_tokens=None allows," if row.options.open_ended else ""
                raise ValueError(
                    f"prompt {index}: {len(ids)} prompt tokens and {row.options.max_new_tokens} "
                    f"new tokens{why} can never fit in cache_tokens={cache_tokens}"
                )
            yield from (row, *twins)
        checked.check_count(index + 1)

    rows = arrivals() if lazy else iter(list(arrivals()))
    scheduler = Scheduler(runner, PagePool(page_size, limit, runner.allocate), max_batch, rows)
    return runner.recorder.watch(scheduler.run())


@dataclass(eq=False)
class Request:
    """A row that has a seat."""

    row: Row
    table: list[int]  # its pages
    held: int  # how many of its tokens are in them
    has_decoded: bool = (
        False  # until then, another row may have yet to fill the pages that it shares
    )

    @property
    def unread(self) -> int:
        """Tokens that prefill has yet to read. The last token is left for the decode step."""
        return len(self.row.ids) - 1 - self.held


class Scheduler:
    """First come, first served. The oldest row is never preempted, so none can starve."""

    def __init__(self, runner: Runner, pool: PagePool, max_batch: int, rows: Iterator[Row]) -> None:
        self.runner, self.pool, self.max_batch, self.arrivals = runner, pool, max_batch, rows
        self.running: list[Request] = []  # oldest first
        self.waiting: deque[Row] = deque()  # preempted rows, and the next arrival if it did not fit
        self._pages_checked = len(pool.users)  # the caller checked that these fit in memory

    def run(self) -> Generator[Event, None, None]:
        try:
            while True:
                self._make_room()
                yield from self._admit_and_prefill()
                if not self.running:
                    return
                yield from self._decode()
        except (KeyboardInterrupt, GeneratorExit):
            for request in self.running:
                if request.has_decoded:
                    self._save(request)
            raise
        finally:
            for request in self.running:
                # If we stop during a prefill, some pages have a name and not yet their keys.
                self.pool.unpublish(request.table[request.held // self.pool.page_size :])
                self.pool.release(request.table)
            self.running.clear()

    def _make_room(self) -> None:
        """Give each row a place for its last token, at the cost of the newest rows if need be."""
        place = 0
        while place < len(self.running):
            request = self.running[place]
            if self.pool.extend(request.table, len(request.row.ids)):
                place += 1
            else:
                newest = self.running.pop()
                self.pool.release(newest.table)
                self.waiting.appendleft(newest.row)  # it keeps its tokens, and loses only its keys
                self.runner.recorder.trace.preemptions += 1

    def _admit_and_prefill(self) -> Iterator[Event]:
        """Seat waiting rows, and read up to a chunk of their prompts."""
        budget, counts, twins = self.runner.chunk, {}, {}
        while budget > 0:
            request = self.running[-1] if self.running else None
            if request and request.unread and request not in counts and request not in twins:
                if twin := self._twin_with_last_page(request):
                    twins[request] = twin
                    continue
                counts[request] = min(budget, request.unread)
                budget -= counts[request]
                # The next row may share these pages already. It is read in a later call or in the
                # same one, and a layer writes the keys of all its rows before it reads any.
                self.pool.publish(request.table, request.row.ids[: request.held + counts[request]])
                continue
            if len(self.running) == self.max_batch:
                break
            row = self.waiting.popleft() if self.waiting else next(self.arrivals, None)
            if row is None:
                break
            if row.finished:
                yield row.empty_event()
            elif reserved := self.pool.reserve(row.ids):
                self.running.append(Request(row, *reserved))
                self.runner.recorder.trace.tokens_shared += reserved[1]
                self._restore(self.running[-1])
            else:
                self.waiting.appendleft(row)
                break
        for batch in _prefill_batches(counts, self.runner.model.call_cost_in_tokens):
            sequences = [request.row.ids[: request.held + counts[request]] for request in batch]
            # Together, as a split could run a row before the one that fills its shared pages.
            self.runner.feed(sequences, self._cache(batch), trace_as_prefill=True, together=True)
            for request in batch:
                request.held += counts[request]
        for request, twin in twins.items():  # only now is the twin sure to have its keys
            page = request.held // self.pool.page_size
            self.pool.copy_into([request.table[page]], [twin.table[page]])
            self.runner.recorder.trace.tokens_shared += request.unread
            request.held += request.unread

    def _restore(self, request: Request) -> None:
        """Take from the prompt cache, if there is one, what the pool did not have."""
        if self.runner.reuse.is_on and request.unread:
            self.runner.reuse.restore(cache := self._cache([request]), [request.row.ids])
            [request.held] = cache.lengths
            self.pool.publish(request.table, request.row.ids[: request.held])

    def _save(self, request: Request) -> None:
        cache = PagedCache(self.pool, [request.table], [request.held])
        self.runner.reuse.save(cache, 0, request.row.ids)

    def _twin_with_last_page(self, request: Request) -> Request | None:
        """With `n`, rows share their prompt's full pages, and can copy the one that follows."""
        size = self.pool.page_size
        if request.row.token_ids or request.held % size + request.unread >= size:
            return None
        number = request.row.prompt_number
        return next((r for r in self.running[:-1] if r.row.prompt_number == number), None)

    def _decode(self) -> Iterator[Event]:
        ready = {request.row: request for request in self.running if not request.unread}
        if not ready:
            return
        rows = list(ready)
        logits = self.runner.feed([row.ids for row in rows], self._cache(list(ready.values())))
        self.runner.recorder.step([row.index for row in rows])
        self.runner.reuse.check_model()
        for row, choice in choose(rows, logits[:, -1]):
            request = ready[row]
            request.held += 1
            request.has_decoded = True
            if request.held % self.pool.page_size == 0:
                self.pool.publish(request.table, row.ids)
            event = row.append(choice)
            if row.finished:
                self._save(request)
                self.running.remove(request)
                self.pool.release(request.table)
            yield event

    def _cache(self, requests: list[Request]) -> PagedCache:
        if growth := len(self.pool.users) - self._pages_checked:
            self.runner.check_memory(growth * self.pool.page_size)
            self._pages_checked += growth
        return PagedCache(self.pool, [r.table for r in requests], [r.held for r in requests])


def _prefill_batches(counts: dict[Request, int], call_cost_in_tokens: int) -> list[list[Request]]:
    """These requests, in order. One joins the last call if its pads cost less than a new call."""

    def pads(batch: list[Request]) -> int:
        widths = [counts[request] for request in batch]
        return len(widths) * max(widths) - sum(widths)

    batches: list[list[Request]] = []
    for request in counts:
        if batches and pads([*batches[-1], request]) - pads(batches[-1]) <= call_cost_in_tokens:
            batches[-1].append(request)
        else:
            batches.append([request])
    return batches
