"""The main loop: a batch of rows that step together and leave as they finish (chapters 1 to 5).

Start at `_step_together`, at the end of this file. It is the loop of `minimal.py`.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .engine.options import Constraints, Limits, Options, Processors, Samplings, Stops
from .engine.request import Row, rows_of_prompt
from .engine.results import Completion, Event, collect
from .engine.runner import Runner
from .engine.sampler import choose
from .forced import forced_ids, run_ahead
from .grouped_cache import GroupedCache
from .prefix import Prefix, copy_prefix, encode_with_prefix
from .reuse import KeyStore
from .text.prompts import Prompts, Tokenizer
from .tools.trace import Trace


def generate(
    model: Any,
    prompts: Prompts,
    *,
    tokenizer: Tokenizer = None,
    max_new_tokens: Limits = 64,
    min_new_tokens: int | Sequence[int] = 0,
    sampling: Samplings = None,
    n: int = 1,
    top_logprobs: int = 0,
    stop_ids: Iterable[int] = (),
    stop: Stops = (),
    ignore_eos: bool = False,
    skip_special_tokens: bool = True,
    prefix: Prefix | None = None,
    prompt_cache: KeyStore | None = None,
    attention_mask: Tensor | None = None,
    logits_processors: Processors = (),
    constraint: Constraints = None,
    window: int | None = None,
    sinks: int | Sequence[int] = 4,
    use_cache: bool = True,
    shrink: bool = True,
    prefill_chunk: int = 512,
    trace: Trace | None = None,
) -> list[Completion]:
    """Continue each prompt. Returns `n` completions for each, in one list, in the prompts' order.

    Args:
        model: from `load`, a transformers causal LM, or one that fits `models/protocol.py`.
        prompts: a string, a list of ids, a list of either, a tensor, or a tokenizer's output.
        tokenizer: needed for text in, text out and stop strings.
        max_new_tokens: one number, or a list with one per prompt. None runs to a stop or to the
            end of the context.
        min_new_tokens: no stop can end a row within this many tokens. One number, or a list.
        sampling: a `Sampling`, or a list with one per prompt. None is greedy.
        n: how many completions each prompt gets. The prompt is computed once for all of them.
        top_logprobs: for each new token, also report this many of the model's best ids.
        stop_ids: ids that end a row, besides all of the checkpoint's EOS ids.
        stop: a string, or several, that end a row and are cut from its text. A list of lists has
            one list per prompt.
        ignore_eos: treat the checkpoint's EOS ids as ordinary tokens.
        skip_special_tokens: leave special tokens out of the text.
        prefix: from `prefill`. Prompt i continues its row i, or its only row.
        prompt_cache: a `PromptCache`, which keeps keys from one call to the next.
        attention_mask: true at the real tokens of a padded tensor of prompts.
        logits_processors: functions `(ids [1, T], logits [1, V]) -> logits`, or objects with
            `start`, `apply` and `advance`, which get a state for each row. Or a list per prompt.
        constraint: a `Constraint` that the text must match, or a list with one or None per prompt.
        window: a token sees only this many last tokens, and the sinks. Memory then stops growing,
            and the text may outgrow the model's context.
        sinks: how many of a row's first tokens stay in sight. One number, or a list.
        use_cache: False computes the whole sequence at every step: the slow reference.
        shrink: False keeps finished rows in the batch, and never runs unlike rows apart.
        prefill_chunk: the most prompt tokens per row in one forward pass.
        trace: a `Trace` to fill.
    """
    events = _start(
        model,
        prompts,
        tokenizer=tokenizer,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        sampling=sampling,
        n=n,
        top_logprobs=top_logprobs,
        stop_ids=stop_ids,
        stop=stop,
        ignore_eos=ignore_eos,
        skip_special_tokens=skip_special_tokens,
        prefix=prefix,
        prompt_cache=prompt_cache,
        attention_mask=attention_mask,
        logits_processors=logits_processors,
        constraint=constraint,
        window=window,
        sinks=sinks,
        use_cache=use_cache,
        shrink=shrink,
        prefill_chunk=prefill_chunk,
        trace=trace,
        is_stream=False,
    )
    return collect(events)


def stream(
    model: Any,
    prompts: Prompts,
    *,
    tokenizer: Tokenizer = None,
    max_new_tokens: Limits = 64,
    min_new_tokens: int | Sequence[int] = 0,
    sampling: Samplings = None,
    n: int = 1,
    top_logprobs: int = 0,
    stop_ids: Iterable[int] = (),
    stop: Stops = (),
    ignore_eos: bool = False,
    skip_special_tokens: bool = True,
    prefix: Prefix | None = None,
    prompt_cache: KeyStore | None = None,
    attention_mask: Tensor | None = None,
    logits_processors: Processors = (),
    constraint: Constraints = None,
    window: int | None = None,
    sinks: int | Sequence[int] = 4,
    use_cache: bool = True,
    shrink: bool = True,
    prefill_chunk: int = 512,
    trace: Trace | None = None,
) -> Generator[Event, None, None]:
    """`generate`, as an `Event` for each token as it comes. Bad arguments are refused at once."""
    return _start(
        model,
        prompts,
        tokenizer=tokenizer,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        sampling=sampling,
        n=n,
        top_logprobs=top_logprobs,
        stop_ids=stop_ids,
        stop=stop,
        ignore_eos=ignore_eos,
        skip_special_tokens=skip_special_tokens,
        prefix=prefix,
        prompt_cache=prompt_cache,
        attention_mask=attention_mask,
        logits_processors=logits_processors,
        constraint=constraint,
        window=window,
        sinks=sinks,
        use_cache=use_cache,
        shrink=shrink,
        prefill_chunk=prefill_chunk,
        trace=trace,
        is_stream=True,
    )


def _start(
    model: Any,
    prompts: Prompts,
    *,
    tokenizer: Tokenizer,
    prefix: Prefix | None,
    prompt_cache: KeyStore | None,
    attention_mask: Tensor | None,
    window: int | None,
    sinks: int | Sequence[int],
    use_cache: bool,
    shrink: bool,
    prefill_chunk: int,
    trace: Trace | None,
    is_stream: bool,
    **for_rows: Any,
) -> Generator[Event, None, None]:
    """Check the arguments and make the rows. The loop runs only as its events are asked for."""
    if prefix is not None and prompt_cache is not None:
        raise ValueError("prefix and prompt_cache cannot be used together: pass whole prompts")
    runner = Runner(
        model,
        prefill_chunk=prefill_chunk,
        use_cache=use_cache,
        split_rows=shrink,
        prompt_cache=prompt_cache,
        trace=trace,
    )
    runner.use_window(window, sinks, has_prefix=prefix is not None)
    sequences = encode_with_prefix(runner.model, prefix, prompts, tokenizer, attention_mask)
    if runner.window:
        runner.window.check_count(len(sequences))
    options = Options(runner.model, len(sequences), tokenizer=tokenizer, **for_rows)
    rows = [row for i, ids in enumerate(sequences) for row in rows_of_prompt(i, ids, options)]
    if use_cache:
        runner.go_uncached_if_need_be(max((row.max_length - 1 for row in rows), default=0))
    batches = runner.batches(rows)  # just one, unless there are hundreds of rows
    for batch in batches:
        runner.check_memory(sum(min(row.min_length, runner.most_keys) for row in batch))

    def events() -> Generator[Event, None, None]:
        for batch in batches:
            yield from _step_together(runner, batch, prefix, shrink, is_stream)

    return runner.recorder.watch(events())  # the same events: it only fills the trace


def _read_prompts(
    runner: Runner, rows: list[Row], cache: GroupedCache, prefix: Prefix | None
) -> Tensor:
    """Fill an empty cache, and return logits [B, V]. Rows of one prompt get copies of its keys."""
    readers = {row.prompt_number: place for place, row in enumerate(rows)}  # one for each prompt
    sequences = [rows[place].ids for place in readers.values()]
    cache.reorder(readers.values())
    if prefix is not None:
        copy_prefix(prefix, runner, cache, sequences, readers.keys())
    runner.reuse.restore(cache, sequences)
    logits = runner.feed(sequences, cache, trace_as_prefill=True)[:, -1]
    if len(readers) == len(rows):
        return logits
    place_of = {number: place for place, number in enumerate(readers)}
    sources = [place_of[row.prompt_number] for row in rows]
    with runner.recorder.timing("cache"):
        cache.reorder(sources)
    runner.recorder.trace.tokens_shared += sum(len(r.ids) for r in rows) - sum(map(len, sequences))
    return logits[sources]


@contextmanager
def _saving_if_stopped(runner: Runner, rows: list[Row], cache: GroupedCache) -> Iterator[None]:
    """A prompt cache also gets the replies that Ctrl-C or the closing of a stream cuts short."""
    try:
        yield
    except (KeyboardInterrupt, GeneratorExit):
        for place, row in enumerate(rows):
            if row.token_ids and not row.finished:  # its newest token's keys may be half written
                runner.reuse.save(cache, place, row.ids[:-1])
        raise


def _step_together(
    runner: Runner, rows: list[Row], prefix: Prefix | None, shrink: bool, is_stream: bool
) -> Generator[Event, None, None]:
    """The loop. Pads and positions are not here: `feed` works them out from the cache's lengths."""
    yield from (row.empty_event() for row in rows if row.finished)  # these asked for no tokens
    cache = runner.cache_for(rows)

    for step in itertools.count():
        if all(row.finished for row in rows):
            return
        # 1. Finished rows leave the cache and the batch. A row's place is the same in both.
        if shrink:
            places = cache.drop(place for place, row in enumerate(rows) if row.finished)
            rows = [rows[place] for place in places]

        with _saving_if_stopped(runner, rows, cache):
            # 2. The model reads what the cache lacks: first the prompts, and then one token a row.
            forced = forced_ids(runner, rows) if step else []  # only a constraint forces any
            if step == 0:
                choices = choose(rows, _read_prompts(runner, rows, cache, prefix))
            elif any(forced):
                choices = run_ahead(runner, rows, cache, forced)
            else:
                choices = choose(rows, runner.feed([row.ids for row in rows], cache)[:, -1])
            runner.recorder.step([row.index for row in rows], forced=sum(map(len, forced)))
            if is_stream:
                runner.reuse.check_model()

            # 3. Each row gets its next token, and ends if that is a stop or reaches its limit.
            for row, choice in choices:
                event = row.append(choice)
                if row.finished:
                    runner.reuse.save(cache, rows.index(row), row.ids[:-1])
                yield event
