"""Continuous batching: a waiting prompt takes a seat as soon as one is free (chapter 8)."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .checks import check_int
from .engine.options import Options
from .engine.pages import PagePool, pages_needed
from .engine.request import Row, rows_of_prompt
from .engine.results import Completion, Event, collect
from .engine.runner import Runner
from .engine.scheduler import Request as Request
from .engine.scheduler import Scheduler
from .reuse import KeyStore
from .text.prompts import Prompt, Prompts, encode, split_prompts
from .tools.trace import Trace


@dataclass(frozen=True)
class Arrival:
    """A prompt and when it came, so that a trace counts the time that it spent in your queue."""

    prompt: Prompt
    time: float = field(default_factory=time.perf_counter)


class ContinuousStream(Generator[Event, None, None]):
    """What `stream_continuous` returns: a generator of events that can also cancel a row."""

    def __init__(self, scheduler: Scheduler, row_count: int | None) -> None:
        self._scheduler, self._row_count = scheduler, row_count
        self._events = scheduler.runner.recorder.watch(scheduler.run())
        self._in_use = threading.Lock()  # held while any of the scheduler's code runs

    def cancel(self, row: int) -> None:
        """End this row and free its pages. Its last event has the `finish_reason` "cancelled".

        Any thread may call this. If a step is under way, the row ends when that step does.
        """
        row = check_int("row", row, 0)
        if self._row_count is not None and row >= self._row_count:
            raise ValueError(f"there is no row {row} to cancel, as the call has {self._row_count}")
        self._scheduler.to_cancel.append(row)
        if self._in_use.acquire(blocking=False):
            try:
                self._scheduler.carry_out_cancellations()
            finally:
                self._in_use.release()

    def __next__(self) -> Event:  # not inherited, so that a warning names the reader's own line
        return self.send(None)

    def send(self, value: None) -> Event:
        with self._in_use:
            return self._events.send(value)

    def throw(self, *error: Any) -> Event:  # `close` calls this
        with self._in_use:
            return self._events.throw(*error)


def generate_continuous(
    model: Any,
    prompts: Prompts | Iterable[Prompt | Arrival | None],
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
    prompts: Prompts | Iterable[Prompt | Arrival | None],
    *,
    max_batch: int = 16,
    cache_tokens: int | None = None,
    page_size: int = 16,
    prefill_chunk: int = 512,
    prompt_cache: KeyStore | None = None,
    attention_mask: Tensor | None = None,
    trace: Trace | None = None,
    **options: Any,
) -> ContinuousStream:
    """`generate_continuous`, as an `Event` for each token.

    A list of prompts is checked at once. An iterator is read, and checked, one prompt at a time
    as seats come free, and only the active rows are held. It may yield None for "nothing has
    come yet", and the rows that are running go on.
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

    def arrivals() -> Iterator[Row | None]:
        index = 0
        for item in given:
            if item is None and lazy:
                yield None
                continue
            arrival = item if isinstance(item, Arrival) else Arrival(item)
            ids = encode(f"prompt {index}", arrival.prompt, runner.model, checked.tokenizer)
            row, *twins = rows_of_prompt(index, ids, checked)
            runner.require_cache(f"prompt {index}: continuous batching", row.max_length - 1)
            if cache_tokens is not None and row.max_length > cache_tokens:
                why = ", which max_new_tokens=None allows," if row.options.open_ended else ""
                raise ValueError(
                    f"prompt {index}: {len(ids)} prompt tokens and {row.options.max_new_tokens} "
                    f"new tokens{why} can never fit in cache_tokens={cache_tokens}"
                )
            runner.recorder.arrived(arrival.time, checked.n)
            yield from (row, *twins)
            index += 1
        checked.check_count(index)

    rows = arrivals() if lazy else iter(list(arrivals()))
    scheduler = Scheduler(runner, PagePool(page_size, limit, runner.allocate), max_batch, rows)
    return ContinuousStream(scheduler, None if lazy else len(given) * checked.n)
