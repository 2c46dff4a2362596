"""How likely a model finds given continuations, as in multiple choice (chapter 3)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .checks import check_context
from .grouped_cache import GroupedCache
from .prefix import Prefix, copy_prefix, encode_with_prefix
from .prompts import Prompts, Tokenizer, encode, encode_after, split_prompts
from .runner import Runner
from .tokenising import common_length

Pair = tuple[list[int], list[int]]  # the ids that are only read, and the ids that are scored


@dataclass(frozen=True, kw_only=True)
class Score:
    token_ids: list[int]  # the continuation
    logprobs: list[float]  # one for each of its tokens
    is_greedy: bool  # whether greedy decoding would have written it


def score(
    model: Any,
    prompts: Prompts,
    continuations: Prompts,
    *,
    tokenizer: Tokenizer = None,
    prefix: Prefix | None = None,
    attention_mask: Tensor | None = None,
) -> list[Score]:
    """Score continuation i after prompt i. A single prompt is read once and serves them all.

    `attention_mask` belongs to the prompts. Every id of a continuation is scored. A continuation
    that is text gets the tokens of the whole text, of which the first may begin in the prompt.
    """
    runner = Runner(model)
    if not isinstance(prompts, str) or attention_mask is not None:
        prompts = split_prompts(prompts, attention_mask)
    prompt_ids = encode_with_prefix(runner.model, prefix, prompts, tokenizer, None)
    given = split_prompts(continuations)
    if len(prompt_ids) not in (1, len(given)):
        raise ValueError(f"there are {len(prompt_ids)} prompts for {len(given)} continuations")
    # Ids that the caller chose stay as they are.
    was_text = [isinstance(prompt, str) and prompt != "" for prompt in split_prompts(prompts)]
    pairs: list[Pair] = []
    for index, text in enumerate(given):
        name, ids = f"continuation {index}", prompt_ids[index % len(prompt_ids)]
        context, target = encode_after(
            name, ids, text, runner.model, tokenizer, may_retokenise=was_text[index % len(was_text)]
        )
        # If the first token took in the whole prompt, it is scored as the start of a text.
        context = context or encode(f"what comes before {name}", [], runner.model, None)
        check_context(f"row {index}", len(context), len(target), runner.model.context_length)
        pairs.append((context, target))
    if not pairs:
        return []
    runner.go_uncached_if_need_be(max(len(context) + len(target) for context, target in pairs) - 1)

    read = None
    if len(prompt_ids) == 1 and len(pairs) > 1 and runner.use_cache:
        read = _new_cache(runner, prompt_ids, prefix, prompt_ids, range(1))
        runner.feed([prompt_ids[0][:-1]], read)
    scores: list[Score] = []
    for batch in _batches(runner, pairs):
        rows, contexts = [context + target for context, target in batch], [c for c, _ in batch]
        numbers = range(len(scores), len(scores) + len(batch))
        cache = _new_cache(runner, rows, prefix if read is None else None, contexts, numbers)
        if read is not None:
            cache.copy_from(read, [0] * len(batch))
            cache.rewind([common_length(prompt_ids[0][:-1], ids[:-1]) for ids in contexts])
        scores += _score_batch(runner, cache, batch, len(scores))
        del cache  # before the next is allocated
    return scores


def _batches(runner: Runner, pairs: list[Pair]) -> Iterator[list[Pair]]:
    """A few pairs at a time, as each needs its own copy of its prompt's keys."""
    batch: list[Pair] = []
    tokens, most_rows = 0, 64 if runner.use_cache else 1
    for context, target in pairs:
        tokens += len(context) + len(target)
        if batch and (tokens > runner.model.most_tokens or len(batch) == most_rows):
            yield batch
            batch, tokens = [], len(context) + len(target)
        batch.append((context, target))
    yield batch


def _new_cache(
    runner: Runner,
    rows: list[list[int]],
    prefix: Prefix | None,
    contexts: list[list[int]],
    prompt_numbers: range,
) -> GroupedCache:
    """Room for the rows, which holds what the prefix has of their contexts."""
    cache = runner.new_cache(rows, limit=max(map(len, rows)))
    if prefix is not None:
        copy_prefix(prefix, runner, cache, contexts, prompt_numbers)
    return cache


def _score_batch(runner: Runner, cache: GroupedCache, pairs: list[Pair], first: int) -> list[Score]:
    """`first` is the number of the batch's first row."""
    longest = max(len(target) for _, target in pairs)
    # Logits are large, so take a few columns at a time, unless each pass would start from nothing.
    size = max(runner.chunk // len(pairs) if runner.use_cache else longest, 1)
    logprobs: list[list[float]] = [[] for _ in pairs]
    greedy = [True] * len(pairs)
    for start in range(0, longest, size):
        pieces = [target[start : start + size] for _, target in pairs]
        # The logits at one token judge the next, so each row is fed all but its last.
        fed = [(context + target[: start + size])[:-1] for context, target in pairs]
        logits = runner.feed(fed, cache, keep=max(map(len, pieces)))
        for row, piece in enumerate(pieces):
            if piece:
                table = logits[row, -len(piece) :].float().log_softmax(-1).cpu()
                if table.isnan().any():
                    raise ValueError(
                        f"row {first + row}: the model's logits contain NaN or infinity"
                    )
                logprobs[row] += table[torch.arange(len(piece)), piece].tolist()
                greedy[row] &= table.argmax(-1).tolist() == piece
    return [
        Score(token_ids=target, logprobs=values, is_greedy=is_greedy)
        for (_, target), values, is_greedy in zip(pairs, logprobs, greedy, strict=True)
    ]
