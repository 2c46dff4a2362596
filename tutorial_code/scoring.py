"""How likely a model finds given continuations, as in multiple choice (chapter 3)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .checks import check_context
from .prefix import Prefix, copy_prefix, with_prefix
from .prompts import Prompts, Tokenizer, encode, encode_prompts, split_prompts
from .runner import Runner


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

    `attention_mask` belongs to the prompts. Every id of a continuation is scored.
    """
    runner = Runner(model)
    contexts = encode_prompts(
        runner.model, prompts, tokenizer, attention_mask, add_bos=prefix is None
    )
    if prefix is not None:
        contexts = with_prefix(prefix, runner.model, contexts, one_for_all=isinstance(prompts, str))
    targets = [
        encode(f"continuation {index}", text, runner.model, tokenizer, add_bos=False)
        for index, text in enumerate(split_prompts(continuations))
    ]
    if len(contexts) not in (1, len(targets)):
        raise ValueError(f"there are {len(contexts)} prompts for {len(targets)} continuations")
    sources = [index % len(contexts) for index in range(len(targets))]
    rows = [contexts[source] + target for source, target in zip(sources, targets, strict=True)]
    for index, (ids, target) in enumerate(zip(rows, targets, strict=True)):
        check_context(
            f"row {index}", len(ids) - len(target), len(target), runner.model.context_length
        )
    if not rows:
        return []
    runner.warn_if_uncached()
    cache = runner.new_cache(rows, limit=max(map(len, rows)))
    if runner.use_cache:
        read = runner.new_cache(contexts, limit=max(map(len, contexts)))
        if prefix is not None:
            copy_prefix(prefix, runner, read, contexts)
        runner.feed([ids[:-1] for ids in contexts], read)
        cache.copy_from(read, sources)
        del read  # its memory is not needed while the continuations run

    logprobs: list[list[float]] = [[] for _ in rows]
    greedy = [True] * len(rows)
    size = max(1, runner.chunk // len(rows))  # logits are large, so take a few columns at a time
    for start in range(0, max(map(len, targets)), size):
        pieces = [target[start : start + size] for target in targets]
        # The logits at one token judge the next, so each row is fed all but its last.
        fed = [
            (contexts[s] + t[: start + size])[:-1] for s, t in zip(sources, targets, strict=True)
        ]
        logits = runner.feed(fed, cache, keep=max(map(len, pieces)))
        for index, piece in enumerate(pieces):
            if piece:
                table = logits[index, -len(piece) :].float().log_softmax(-1).cpu()
                if table.isnan().any():
                    raise ValueError(f"row {index}: the model's logits contain NaN or infinity")
                logprobs[index] += table[torch.arange(len(piece)), piece].tolist()
                greedy[index] &= table.argmax(-1).tolist() == piece
    return [
        Score(token_ids=target, logprobs=values, is_greedy=is_greedy)
        for target, values, is_greedy in zip(targets, logprobs, greedy, strict=True)
    ]
