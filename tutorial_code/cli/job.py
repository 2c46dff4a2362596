"""One run of the command line: from checked flags and prompts to written results."""

import math
import sys
import time
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from tqdm import tqdm

from ..beams import generate_beams
from ..checks import check_context
from ..continuous import stream_continuous
from ..generation import stream
from ..models.ready import on_protocol
from ..prompts import chat_prompt, encode
from ..results import Completion, Event
from ..tokenising import longest_text
from .output import OrderedOutput
from .prompt_files import PromptFile
from .records import OutputRows, PromptRecord
from .settings import constraint_from, load_model, sampling_from, seeded_for
from .signals import Signals
from .terminal import log, say, to_json

# Results leave in the order of the prompts, so a slow row makes later ones wait in memory. Giving
# the continuous loop this many batches at a time bounds that, and rarely leaves a seat empty.
BATCHES_AT_A_TIME = 32


class Job:
    """Making one loads the model and checks every prompt against it, but generates nothing."""

    def __init__(
        self,
        options: Namespace,
        prompts: list[PromptRecord] | PromptFile,
        rows: OutputRows,
        output: OrderedOutput,
    ) -> None:
        self.options, self.prompts, self.rows, self.output = options, prompts, rows, output
        self.sampling = sampling_from(options)
        self.constraint = constraint_from(options)
        self.model, self.tokenizer = load_model(options)
        self.ready = on_protocol(self.model)
        self.sinks = 4 if options.sinks is None else options.sinks
        if options.window:
            self.ready.with_window(options.window, self.sinks)  # which lifts the context's limit
        self.prompt_tokens = self.longest_prompt = 0
        for _, prompt in self._remaining():
            length = len(self._ids(prompt))
            self.prompt_tokens += length
            self.longest_prompt = max(self.longest_prompt, length)
        unused = (n for p in prompts for n in p.other_fields if n != "tools" or not p.tools)
        if field := next(unused, None):
            fate = "are copied to the output" if options.output else "need --output to be kept"
            say(f"note: other fields, such as {to_json(field)}, are not settings; they {fate}")

    def run(self, signals: Signals) -> None:
        options, output = self.options, self.output
        started, first_token_seconds, new_tokens = time.perf_counter(), None, 0
        with self._progress_bar() as bar, closing(self._events()) as events:
            for row, prompt, event in signals.allowed_between(events):
                first_token_seconds = first_token_seconds or time.perf_counter() - started
                if not options.output:
                    output.add(row, event.text or "")
                if done := event.completion:
                    text = to_json(self._record(row, prompt, done)) if options.output else ""
                    remark = self._verify_length(prompt, done) if options.exact_length else None
                    output.finish(row, text + "\n", remark)
                    new_tokens += len(done.token_ids)
                    bar.update()
        if options.stats:
            seconds = time.perf_counter() - started
            log(
                f"{self.prompt_tokens} prompt tokens, {new_tokens} new tokens in {seconds:.2f} s "
                f"({new_tokens / seconds:.1f} tokens/s), first after {first_token_seconds:.2f} s"
            )

    def _progress_bar(self) -> tqdm:
        # A bar must not be drawn through results on a terminal, or through lines kept in a log.
        on_terminal = sys.stderr.isatty()
        in_the_way = self.output.on_terminal() or (self.options.exact_length and not on_terminal)
        total = len(self.prompts) * self.options.n
        return tqdm(
            total=total,
            initial=sum(map(self.output.has, range(total))),
            unit="prompt" if self.options.n == 1 else "row",
            disable=in_the_way or not self.options.prompts_file,
            mininterval=0.1 if on_terminal else 10,  # a log keeps every redraw
        )

    def _remaining(self) -> Iterator[tuple[int, PromptRecord]]:
        """The prompts that lack any of their rows, each after its number."""
        n = self.options.n
        for number, prompt in enumerate(self.prompts):
            if not all(map(self.output.has, range(number * n, (number + 1) * n))):
                yield number, prompt

    def _events(self) -> Generator[tuple[int, PromptRecord, Event], None, None]:
        """Every event, after its row's place in the output and that row's prompt."""
        options, most = self.options, self.options.max_new_tokens
        longest = self.ready.context_length if most is None else self.longest_prompt + most
        cached = not self.ready.why_no_cache(longest - 1)  # the last token is never read
        can_page = cached and not options.window and not options.num_beams
        continuous = can_page and (options.prompts_file or options.n > options.batch_size)
        rows = options.batch_size * (BATCHES_AT_A_TIME if continuous else 1)
        size = max(rows // (options.num_beams or options.n), 1)
        remaining = self._remaining()
        while group := list(islice(remaining, size)):
            ids = [self._ids(prompt) for _, prompt in group]
            settings: dict[str, Any] = {
                "tokenizer": self.tokenizer,
                "max_new_tokens": options.max_new_tokens,
                "min_new_tokens": options.max_new_tokens if options.exact_length else 0,
                "sampling": [seeded_for(self.sampling, number) for number, _ in group],
                "n": options.n,
                "top_logprobs": options.top_logprobs or 0,
                "stop": options.stop,
                "constraint": self.constraint,
            }
            if options.window:
                settings |= {"window": options.window, "sinks": self.sinks}
            if options.num_beams:
                events = self._beam_events(ids, [prompt for _, prompt in group], settings)
            elif continuous:
                events = stream_continuous(
                    self.model, ids, max_batch=options.batch_size, **settings
                )
            else:
                events = stream(self.model, ids, **settings)
            with closing(events):
                for event in events:
                    place, sample = divmod(event.row, options.n)
                    number, prompt = group[place]
                    # A resumed prompt runs all of its rows again, so that each keeps its seed.
                    if not self.output.has(row := number * options.n + sample):
                        yield row, prompt, event

    def _beam_events(
        self, ids: list[list[int]], prompts: list[PromptRecord], settings: dict[str, Any]
    ) -> Generator[Event, None, None]:
        """Nothing is known of a beam's text until its search ends, so a row is one event."""
        options = self.options
        beams: dict[str, Any] = {"num_beams": options.num_beams, "sampling": None}
        if options.length_penalty is not None:
            beams["length_penalty"] = options.length_penalty
        results = generate_beams(self.model, ids, **settings | beams)
        for own, prompt in zip(ids, prompts, strict=True):
            found = sum(done.prompt_ids == own for done in results) // ids.count(own)
            if found < options.n:
                raise ValueError(f"{prompt.origin}: --n is {options.n}, but beams found {found}")
        for row, done in enumerate(results):
            yield Event(row=row, token_id=None, text=done.text, completion=done)

    def _ids(self, prompt: PromptRecord) -> list[int]:
        options = self.options
        self._check_size(prompt)
        text_or_ids: str | list[int]
        if isinstance(prompt.content, str) and not options.chat_template:
            text_or_ids = prompt.content
        else:
            extras: dict[str, Any] = {"tools": prompt.tools} if prompt.tools else {}
            if options.disable_thinking:
                extras["enable_thinking"] = False
            try:
                text_or_ids = chat_prompt(self.tokenizer, prompt.content, **extras)
            except Exception as error:  # A template is a program, and may raise anything.
                raise ValueError(f"{prompt.origin}: {error}") from error
        ids = encode(prompt.origin, text_or_ids, self.ready, self.tokenizer)
        check_context(
            prompt.origin, len(ids), options.max_new_tokens or 0, self.ready.context_length
        )
        return ids

    def _check_size(self, prompt: PromptRecord) -> None:
        """`encode` has a limit too, but a chat is tokenised before it gets there."""
        text = prompt.content
        size = len((text if isinstance(text, str) else to_json([text, prompt.tools])).encode())
        limit = longest_text(self.ready.context_length)
        if size > limit:
            raise ValueError(
                f"{prompt.origin}: {size:,} bytes of text, but the limit for this model's context "
                f"is {limit:,}"
            )

    def _record(self, row: int, prompt: PromptRecord, done: Completion) -> dict[str, object]:
        text = prompt.content
        if not isinstance(text, str):
            text = self.tokenizer.decode(done.prompt_ids, clean_up_tokenization_spaces=False)
        prompt = self.rows.of(prompt, row % self.options.n)
        record = prompt.row(text, done.text, done.token_ids, done.finish_reason)
        if done.top_logprobs is not None:
            record["logprobs"] = list(map(_json_number, done.logprobs))
            record["top_logprobs"] = [
                [
                    {"id": i, "token": self.tokenizer.decode([i]), "logprob": _json_number(value)}
                    for i, value in best.items()
                ]
                for best in done.top_logprobs
            ]
        if done.score is not None:
            record["score"] = _json_number(done.score)
        return record

    def _verify_length(self, prompt: PromptRecord, done: Completion) -> str:
        count, wanted = len(done.token_ids), self.options.max_new_tokens
        if count != wanted:
            raise ValueError(f"{prompt.origin}: expected exactly {wanted} new tokens, got {count}")
        return f"HF completion ({count} tokens): {to_json(done.text)}"


def _json_number(logprob: float) -> float | None:
    return round(logprob, 6) if math.isfinite(logprob) else None  # JSON has no infinity
