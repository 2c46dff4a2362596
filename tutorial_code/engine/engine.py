"""The engine: one loop of schedule, run and update. Start reading at `Engine.step`."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..arguments import Arguments
from ..checks import check_int, check_memory
from ..results import Event
from ..reuse.connector import KVConnector
from ..reuse.prompt_cache import PromptCache
from ..text.tokenising import Prompt, Tokenizer, split_prompts
from ..tools.trace import Trace
from .batch import Batch
from .drafts import MAX_FORCED, DraftModel, JumpForward, attach_draft_tokens, make_proposer
from .pages import PageManager, pages_needed
from .request import Request
from .runner import ModelRunner
from .sampler import sample
from .scheduler import Scheduler


class Engine:
    """Serves requests that come and go, each with its own settings.

    Any thread may add or abort a request. One thread at a time calls `step`.

    Args:
        model: from `load`, a transformers causal LM, or one that fits `models/protocol.py`.
        tokenizer: for every request that does not bring its own.
        max_batch: the most rows that run at a time. The others wait.
        cache_tokens: the KV cache's size, rounded up to whole pages. When it is full, the newest
            row is preempted and computed again later. None lets the cache grow as needed.
        page_size: tokens per page. Requests share the full pages that their prompts have in common.
        prefill_chunk: the most prompt tokens in one step.
        prompt_cache: a `PromptCache`, which keeps keys beyond this engine's life.
        draft: a smaller model with the same vocabulary, which proposes the draft tokens. With None,
            they are looked up in each request's own text.
        lookahead: the most draft tokens for a request in one step. 0 turns speculation off.
        trace: a `Trace` to fill.
    """

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Tokenizer = None,
        max_batch: int = 16,
        cache_tokens: int | None = None,
        page_size: int = 16,
        prefill_chunk: int = 512,
        prompt_cache: PromptCache | None = None,
        draft: Any = None,
        lookahead: int = 0,
        trace: Trace | None = None,
    ) -> None:
        pages = PageManager(check_int("page_size", page_size, 1))
        self.runner = runner = ModelRunner(model, pages, prefill_chunk=prefill_chunk, trace=trace)
        self.scheduler = Scheduler(pages, check_int("max_batch", max_batch, 1), prefill_chunk)
        self.tokenizer, self.cache_tokens, self.prompt_cache = tokenizer, cache_tokens, prompt_cache
        if cache_tokens is not None:
            pages.max_pages = pages_needed(check_int("cache_tokens", cache_tokens, 1), page_size)
            self.check_fits_in_memory(pages.max_pages * page_size)
        speculates = check_int("lookahead", lookahead, 0) or draft is not None
        self.proposers = [make_proposer(draft, lookahead, runner)] if speculates else []
        self._jump_forward = JumpForward(runner.max_rows)
        self.connector: KVConnector | None = None
        if prompt_cache is not None:
            self._connect()

        # Other threads only append to the two queues, which `step` empties, so there is no lock.
        self._added: deque[tuple[list[Request], float]] = deque()
        self._aborted: deque[Request] = deque()
        self._unfinished: dict[int, list[Request]] = {}  # until their last events are handed out
        self._events: list[Event] = []  # these wait here if a Ctrl-C cuts a step short
        self._numbers: Iterator[int] = itertools.count()
        self._last_number = -1
        if runner.recorder:
            runner.recorder.pause()

    def step(self) -> list[Event]:
        """One forward pass over the running requests. Returns the events that it gave."""
        with self.runner.timing("decode"):
            self._take_arrivals_and_aborts()
            batch = self._schedule()  # admit, chunk, preempt
            if any(work.max_draft_tokens for work in batch.work):
                attach_draft_tokens(batch.work)
            logits = self.runner.run(batch.work)
            if self.runner.tells_rows_apart and self.scheduler.shares_pages:
                self.scheduler.stop_sharing(batch)
            for event in sample(batch.work, logits, self.runner.check_overflow):  # verify, stop
                self._events.append(event)
            self.scheduler.update(batch)  # cache, fork, free
            return self._hand_out_events(batch)

    def add_request(self, prompt: Prompt, **options: Any) -> int:
        """Queue a prompt, with `generate`'s options for it. Returns the `request` of its events."""
        mask: Tensor | None = options.pop("attention_mask", None)
        if (
            len(
                prompts := split_prompts(
                    [[]] if isinstance(prompt, list) and not prompt else prompt, mask
                )
            )
            != 1
        ):
            raise ValueError(f"add_request takes one prompt, but got {len(prompts)}")
        checked = self.check_options(1, **{"tokenizer": self.tokenizer} | options)
        requests = self.make_requests(checked, 0, prompts[0])
        self._connect().watches_model = True  # the model may change between any two steps
        number = next(self._numbers)
        for request in requests:
            request.request_id = number
        self.submit(requests)
        self._last_number = max(self._last_number, number)
        return number

    def abort_request(self, request: int) -> None:
        """End a request. The next step gives its last event, unless it has finished already."""
        if check_int("request", request, 0) > self._last_number and request not in self._unfinished:
            raise ValueError(f"there is no request {request} to abort")
        self._aborted.extend(self._unfinished.get(request, ()))

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    # `add_request` in three parts, for `api.py`, whose options may cover many prompts.

    def check_options(self, num_prompts: int | None, **options: Any) -> Arguments:
        if options.get("prefix") is not None:
            self._connect().check_prefix(options["prefix"])
        return Arguments(self.runner, num_prompts, **options)

    def make_requests(self, options: Arguments, number: int, prompt: Prompt) -> list[Request]:
        """A prompt's `n` requests. All that can be wrong with it is found here."""
        ids = options.encode(number, prompt)
        request = Request(ids, options.of_prompt(number, ids), number)
        if self.prompt_cache is not None:
            self._connect().check_can_keep(request, request.max_length)
        request.proposers = list(self.proposers)
        if request.options.constraint and request.use_cache:
            request.proposers.append(self._jump_forward)
        for proposer in self.proposers:
            if isinstance(proposer, DraftModel):
                proposer.check_request(request)
        size = request.max_length
        if request.window:  # a chunk or a draft comes on top, and three pages may be part used
            ahead = self.scheduler.prefill_chunk + MAX_FORCED + request.max_draft_tokens()
            size = min(
                size, request.sinks + request.window + ahead + 3 * self.runner.pages.page_size
            )
        if request.use_cache and size > (self.cache_tokens or size):
            why = ", which max_new_tokens=None allows," if request.options.open_ended else ""
            raise ValueError(
                f"prompt {number}: {len(ids)} prompt tokens and {request.options.max_new_tokens} "
                f"new tokens{why} can never fit in cache_tokens={self.cache_tokens}"
            )
        if request.use_cache and self.cache_tokens is None:
            self.check_fits_in_memory(min(size, len(ids)) if request.options.open_ended else size)
        return request.samples()

    def submit(self, requests: list[Request], arrived: float | None = None) -> None:
        self._unfinished[requests[0].request_id] = list(requests)
        self._added.append((requests, arrived or time.perf_counter()))

    def abort(self, request: Request) -> None:
        self._aborted.append(request)

    def check_fits_in_memory(self, num_tokens: int) -> None:
        """Refuse at once what the pool would refuse only when it has grown, perhaps hours later."""
        pool = self.runner.pool
        nbytes = (num_tokens - pool.capacity) * pool.bytes_per_token
        check_memory(f"a cache of {num_tokens:,} tokens", nbytes, pool.device)

    def _connect(self) -> KVConnector:
        if self.connector is None:
            reset = self.scheduler.reset_prefix_cache
            self.connector = KVConnector(self.runner, self.prompt_cache, on_model_change=reset)
            self.scheduler.connector = self.connector
        return self.connector

    def _take_arrivals_and_aborts(self) -> None:
        # An abort comes after its request, so all that these abort have been added by now.
        aborted = [self._aborted.popleft() for _ in range(len(self._aborted))]
        if self.connector:
            self.connector.before_step(has_arrivals=bool(self._added))
        while self._added:
            requests, arrived = self._added.popleft()
            self.scheduler.waiting += requests
            if self.runner.recorder:
                self.runner.recorder.arrived(requests, arrived)
            empty = [r for r in requests if not r.options.max_new_tokens and r not in aborted]
            self._events += [request.end("length") for request in empty]
        self._events += [request.end("cancelled") for request in aborted if not request.finished]

    def _schedule(self) -> Batch[Request]:
        batch = self.scheduler.schedule()
        if self.connector and self.connector.found_stale_keys(
            {request: request.options.prefix for request in batch.admitted}
        ):
            for request in reversed(batch.admitted):
                self.scheduler.preempt(request)
            batch = self.scheduler.schedule()
        if self.runner.recorder:
            self.runner.recorder.scheduled(batch)
        return batch

    def _hand_out_events(self, batch: Batch[Request]) -> list[Event]:
        events = sorted(self._events, key=lambda event: (event.request, event.row))
        if self.runner.recorder:
            self.runner.recorder.ran(batch, events)
        self._events = []
        for number in {event.request for event in events if event.completion}:
            if all(request.finished for request in self._unfinished[number]):
                del self._unfinished[number]
        return events
