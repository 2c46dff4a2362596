"""The main loop: a batch of rows that step together and leave as they finish (chapters 1 to 5).

Start at `_step_together`, at the end of this file. It is the loop of `minimal.py`.
"""

import itertools
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from torch import Tensor

from .choosing import choose
from .options import Options, Samplings
from .prefix import Prefix, copy_prefix, encode_with_prefix
from .processors import LogitsProcessor
from .prompts import Prompts, Tokenizer
from .results import Completion, Event, collect
from .rows import Row
from .runner import Runner
from .trace import Trace


def generate(
    model: Any,
    prompts: Prompts,
    *,
    tokenizer: Tokenizer = None,
    max_new_tokens: int | Sequence[int] = 64,
    min_new_tokens: int | Sequence[int] = 0,
    sampling: Samplings = None,
    stop_ids: Iterable[int] = (),
    stop: str | Sequence[str] = (),
    ignore_eos: bool = False,
    skip_special_tokens: bool = True,
    prefix: Prefix | None = None,
    attention_mask: Tensor | None = None,
    logits_processors: Sequence[LogitsProcessor] = (),
    use_cache: bool = True,
    shrink: bool = True,
    prefill_chunk: int = 512,
    trace: Trace | None = None,
) -> list[Completion]:
    """Continue each prompt. Returns one `Completion` per prompt, in their order.

    Args:
        model: from `load`, a transformers causal LM, or one that fits `models/protocol.py`.
        prompts: a string, a list of ids, a list of either, a tensor, or a tokenizer's output.
        tokenizer: needed for text in, text out and stop strings.
        max_new_tokens: one number, or a list with one per prompt.
        min_new_tokens: likewise. No stop can fall on any of a row's first this many tokens.
        sampling: a `Sampling`, or a list with one per prompt. None is greedy.
        stop_ids: ids that end a row, besides all of the checkpoint's EOS ids.
        stop: a string, or several, that end a row and are cut from its text.
        ignore_eos: treat the checkpoint's EOS ids as ordinary tokens.
        skip_special_tokens: leave special tokens out of the text.
        prefix: from `prefill`. Prompt i continues its row i, or its only row.
        attention_mask: true at the real tokens of a padded tensor of prompts.
        logits_processors: functions `(ids [1, T], logits [1, V]) -> logits`, or objects with
            `start`, `apply` and `advance`, which get a state for each row.
        use_cache: False computes the whole sequence at every step: the slow reference.
        shrink: False keeps finished rows in the batch, and never runs unlike rows apart.
        prefill_chunk: the most prompt tokens per row in one forward pass.
        trace: a `Trace` to fill.
    """
    events = stream(
        model,
        prompts,
        tokenizer=tokenizer,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        sampling=sampling,
        stop_ids=stop_ids,
        stop=stop,
        ignore_eos=ignore_eos,
        skip_special_tokens=skip_special_tokens,
        prefix=prefix,
        attention_mask=attention_mask,
        logits_processors=logits_processors,
        use_cache=use_cache,
        shrink=shrink,
        prefill_chunk=prefill_chunk,
        trace=trace,
    )
    return collect(events)


def stream(
    model: Any,
    prompts: Prompts,
    *,
    tokenizer: Tokenizer = None,
    max_new_tokens: int | Sequence[int] = 64,
    min_new_tokens: int | Sequence[int] = 0,
    sampling: Samplings = None,
    stop_ids: Iterable[int] = (),
    stop: str | Sequence[str] = (),
    ignore_eos: bool = False,
    skip_special_tokens: bool = True,
    prefix: Prefix | None = None,
    attention_mask: Tensor | None = None,
    logits_processors: Sequence[LogitsProcessor] = (),
    use_cache: bool = True,
    shrink: bool = True,
    prefill_chunk: int = 512,
    trace: Trace | None = None,
) -> Generator[Event, None, None]:
    """`generate`, as an `Event` for each token as it comes. Bad arguments are refused at once."""
    runner = Runner(
        model, prefill_chunk=prefill_chunk, use_cache=use_cache, split_rows=shrink, trace=trace
    )
    sequences = encode_with_prefix(runner.model, prefix, prompts, tokenizer, attention_mask)
    options = Options(
        runner.model,
        len(sequences),
        tokenizer=tokenizer,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        sampling=sampling,
        stop_ids=stop_ids,
        stop=stop,
        ignore_eos=ignore_eos,
        skip_special_tokens=skip_special_tokens,
        logits_processors=logits_processors,
    )
    rows = [Row(index, ids, options.of_prompt(index, ids)) for index, ids in enumerate(sequences)]
    if use_cache:
        runner.go_uncached_if_need_be(max((row.max_length - 1 for row in rows), default=0))
    batches = runner.batches(rows)  # just one, unless there are hundreds of rows
    for batch in batches:
        runner.check_memory(sum(row.min_length for row in batch))
    events = (event for batch in batches for event in _step_together(runner, batch, prefix, shrink))
    return runner.recorder.watch(events)  # the same events: it only fills the trace


def _step_together(
    runner: Runner, rows: list[Row], prefix: Prefix | None, shrink: bool
) -> Generator[Event, None, None]:
    """The loop. Pads and positions are not here: `feed` works them out from the cache's lengths."""
    yield from (row.empty_event() for row in rows if row.finished)  # these asked for no tokens
    sequences = [row.ids for row in rows]
    cache = runner.new_cache(sequences, limit=max(row.max_length for row in rows))
    if prefix is not None:
        copy_prefix(prefix, runner, cache, sequences, [row.index for row in rows])

    for step in itertools.count():
        if all(row.finished for row in rows):
            return
        # 1. Finished rows leave the cache and the batch. A row's place is the same in both.
        if shrink:
            places = cache.drop(place for place, row in enumerate(rows) if row.finished)
            rows = [rows[place] for place in places]

        # 2. The model reads what the cache lacks: first the prompts, and then one token a row.
        logits = runner.feed([row.ids for row in rows], cache, trace_as_prefill=step == 0)[:, -1]
        runner.recorder.step([row.index for row in rows])

        # 3. Each row gets its next token, and ends if that is a stop or reaches its limit.
        for row, choice in choose(rows, logits):
            yield row.append(choice)
