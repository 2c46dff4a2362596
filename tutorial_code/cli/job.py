"""One run of the command line: from checked flags and prompts to written results."""

import sys
import time
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from tqdm import tqdm

from ..checks import check_context
from ..continuous import stream_continuous
from ..generation import stream
from ..models.loading import load
from ..models.protocol import Model
from ..models.ready import on_protocol
from ..prompts import Tokenizer, chat_prompt, encode
from ..results import Completion, Event
from ..sampling import Sampling
from .arguments import FILTERS, PENALTIES
from .output import OrderedOutput
from .prompt_files import PromptFile
from .records import PromptRecord
from .signals import Signals
from .terminal import log, say, to_json

# Results leave in the order of the prompts, so a slow row makes later ones wait in memory. Giving
# the continuous loop this many batches at a time bounds that, and rarely leaves a seat empty.
BATCHES_AT_A_TIME = 32
# Row r is seeded with --seed + r * this. With a step of 1, the rows of --seed 1 would be those of
# --seed 0, moved up by one.
SEED_STEP_PER_ROW = 1 << 64
# A tokenizer takes hundreds of bytes of memory for each byte of text, and aborts if it runs out.
MOST_BYTES, MOST_BYTES_PER_TOKEN = 10_000_000, 100


class Job:
    """Making one loads the model and checks every prompt against it, but generates nothing."""

    def __init__(
        self, options: Namespace, prompts: list[PromptRecord] | PromptFile, output: OrderedOutput
    ) -> None:
        self.options, self.prompts, self.output = options, prompts, output
        self.sampling = _sampling(options)
        self.model, self.tokenizer = _load(options)
        self.ready = on_protocol(self.model)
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
                    text = to_json(self._record(prompt, done)) if options.output else ""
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
        return tqdm(
            total=len(self.prompts),
            initial=sum(map(self.output.has, range(len(self.prompts)))),
            unit="prompt",
            disable=in_the_way or not self.options.prompts_file,
            mininterval=0.1 if on_terminal else 10,  # a log keeps every redraw
        )

    def _remaining(self) -> Iterator[tuple[int, PromptRecord]]:
        return ((row, p) for row, p in enumerate(self.prompts) if not self.output.has(row))

    def _events(self) -> Generator[tuple[int, PromptRecord, Event], None, None]:
        """Every event, with its prompt and that prompt's place among all of them."""
        options = self.options
        longest = self.longest_prompt + options.max_new_tokens - 1  # the last token is never read
        continuous = options.prompts_file and not self.ready.why_no_cache(longest)
        size = options.batch_size * (BATCHES_AT_A_TIME if continuous else 1)
        remaining = self._remaining()
        while group := list(islice(remaining, size)):
            ids = [self._ids(prompt) for _, prompt in group]
            settings: dict[str, Any] = {
                "tokenizer": self.tokenizer,
                "max_new_tokens": options.max_new_tokens,
                "min_new_tokens": options.max_new_tokens if options.exact_length else 0,
                "sampling": [self._sampling_of(row) for row, _ in group],
                "stop": options.stop,
            }
            if continuous:
                events = stream_continuous(
                    self.model, ids, max_batch=options.batch_size, **settings
                )
            else:
                events = stream(self.model, ids, **settings)
            with closing(events):
                for event in events:
                    yield *group[event.row], event

    def _sampling_of(self, row: int) -> Sampling:
        """Each row has a seed of its own, so that its text cannot depend on --batch-size."""
        if self.sampling.seed is None:
            return self.sampling
        return replace(self.sampling, seed=self.sampling.seed + row * SEED_STEP_PER_ROW)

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
        check_context(prompt.origin, len(ids), options.max_new_tokens, self.ready.context_length)
        return ids

    def _check_size(self, prompt: PromptRecord) -> None:
        """`encode` has a limit too, but a chat is tokenised before it gets there."""
        text = prompt.content
        size = len((text if isinstance(text, str) else to_json([text, prompt.tools])).encode())
        limit = min(MOST_BYTES, MOST_BYTES_PER_TOKEN * (self.ready.context_length or MOST_BYTES))
        if size > limit:
            raise ValueError(
                f"{prompt.origin}: {size:,} bytes of text, but the limit for this model's context "
                f"is {limit:,}"
            )

    def _record(self, prompt: PromptRecord, done: Completion) -> dict[str, object]:
        text = prompt.content
        if not isinstance(text, str):
            text = self.tokenizer.decode(done.prompt_ids, clean_up_tokenization_spaces=False)
        return prompt.row(text, done.text, done.token_ids, done.finish_reason)

    def _verify_length(self, prompt: PromptRecord, done: Completion) -> str:
        count, wanted = len(done.token_ids), self.options.max_new_tokens
        if count != wanted:
            raise ValueError(f"{prompt.origin}: expected exactly {wanted} new tokens, got {count}")
        return f"HF completion ({count} tokens): {to_json(done.text)}"


def _load(options: Namespace) -> tuple[Model, Tokenizer]:
    if not sys.stderr.isatty():
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()  # the Hub's too
    model, tokenizer = load(
        options.hf_model,
        dtype=options.dtype,
        device=options.device,
        backend=options.backend,
        quantize=options.quantize,
        trust_remote_code=options.trust_remote_code,
    )
    if tokenizer is None:
        raise ValueError(f"{options.hf_model} has no tokenizer files, so it cannot take text")
    return model, tokenizer


def _sampling(options: Namespace) -> Sampling:
    names = ("temperature", *FILTERS, *PENALTIES, "seed")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    given.setdefault("temperature", 1.0 if given.keys() & FILTERS else 0.0)
    sampling = Sampling(**given)
    if sampling.temperature <= 0 and (idle := [n for n in (*FILTERS, "seed") if n in given]):
        flags = ", ".join("--" + name.replace("_", "-") for name in idle)
        say(f"note: greedy decoding does not use {flags}; give a --temperature above 0 to sample")
    return sampling
