"""Between a loop and its model: makes the loop's cache, and turns its steps into forward passes."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .cache import BaseCache, KVCache, zeros
from .checks import check_context, check_ids, check_int, warn
from .grouped_cache import GroupedCache
from .memory import check_memory
from .models.ready import on_protocol
from .steps import Step, like_sized
from .trace import Recorder, Trace

_IGNORES_CACHE = "the model never calls cache.update, so it runs uncached"


class Runner:
    """Serves one call of a loop, and remembers nothing beyond that call."""

    def __init__(
        self,
        model: Any,
        *,
        prefill_chunk: int = 512,
        use_cache: bool = True,
        trace: Trace | None = None,
    ) -> None:
        self.model = on_protocol(model)
        self.chunk = check_int("prefill_chunk", prefill_chunk, 1)
        self.use_cache = use_cache and self.model.no_cache_reason is None
        self.recorder = Recorder(trace, self.model.device)
        self._warn_once = functools.cache(warn)

    def new_cache(self, sequences: Sequence[Sequence[int]], limit: int) -> GroupedCache:
        """An empty cache with room for these sequences, which may grow to `limit` tokens each."""
        self.check_memory(limit)  # if not even one row fits, say so now and not hours from now
        lengths = [len(ids) for ids in sequences]
        groups = like_sized([length / self.model.keys_per_call for length in lengths])
        return GroupedCache(groups, lengths, limit, self.check_memory, self.allocate)

    def feed(
        self,
        sequences: Sequence[Sequence[int]],
        cache: BaseCache,
        keep: int = 1,
        *,
        prefill: bool = False,
        together: bool = False,
    ) -> Tensor:
        """Run what the cache lacks of each sequence. Returns the last logits, [B, keep, V].

        Args:
            prefill: count this step as reading the prompts, in a trace.
            together: keep the rows in one batch, however many pads that takes.
        """
        model = self.model
        step = Step.plan(sequences, cache if self.use_cache else None, keep)
        parts = [step]
        if not together and not model.takes_steps:
            parts = list(step.split(model.tokens_per_call, model.keys_per_call))
        with self.recorder.prefill(sum(map(len, step.spans))) if prefill else nullcontext():
            results = [(part.rows, self._chunk_by_chunk(part)) for part in parts if part.width]
        if len(results) == 1 and results[0][0] == step.rows and step.width >= keep:
            return results[0][1]  # the usual case: one batch, which needs no putting together
        logits = torch.zeros(len(sequences), keep, model.vocab_size, device=model.device)
        for rows, result in results:
            logits[rows, -result.shape[1] :] = result.to(logits)
        return logits

    def _chunk_by_chunk(self, step: Step) -> Tensor:
        """The logits of the step's last `keep` columns, or of all if it has fewer."""
        kept = []
        for chunk in step.chunks(step.width if step.cache is None else self.chunk):
            before = None if step.cache is None else list(step.cache.lengths)
            kept.append(self.model.forward(chunk))
            if step.cache is not None and step.cache.lengths == before:
                self._warn_once(_IGNORES_CACHE)
                whole = Step.plan(step.sequences, None, step.keep)
                return kept[0] if chunk.spans == whole.spans else self._chunk_by_chunk(whole)
        return kept[0] if len(kept) == 1 else torch.cat(kept, 1)[:, -min(step.keep, step.width) :]

    def require_cache(self, feature: str) -> None:
        if reason := self.model.no_cache_reason:
            raise ValueError(f"{feature} needs our cache, but {reason}")

    def warn_if_uncached(self) -> None:
        if reason := self.model.no_cache_reason:
            warn(f"{reason}, so it runs one row at a time and uncached, which is slow")

    def check_memory(self, tokens: int) -> None:
        """Refuse a cache of this many tokens if it cannot fit, where the model says its size."""
        if self.use_cache:
            nbytes = tokens * self.model.cache_bytes_per_token
            check_memory(f"a cache of {tokens:,} tokens", nbytes, self.model.device)

    def allocate(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """Memory for a cache. It is taken inside a forward pass, but a trace shows it apart."""
        with self.recorder.timing("cache"):
            return zeros(like, shape)


def decode_step(model: Any, cache: KVCache, token_ids: Sequence[int] | Tensor) -> Tensor:
    """Append one token to each row of the cache. Returns the next-token logits, [B, V]."""
    runner = Runner(model)
    runner.require_cache("decode_step")
    ready, before = runner.model, list(cache.lengths)
    if isinstance(token_ids, Tensor) and token_ids.ndim == 2:
        token_ids = token_ids.squeeze(1)
    tokens = check_ids("token_ids", token_ids, ready.vocab_size)
    if not tokens or len(tokens) != len(before):
        raise ValueError(f"token_ids has {len(tokens)} ids for {len(before)} cache rows")
    check_context("decode_step", max(before), 1, ready.context_length)
    ids, positions = torch.tensor([tokens, before], device=ready.device)[:, :, None]
    # A reader's own cache, or subclass of ours, is passed as it is: its `update` must be called.
    slots = cache.plan(range(len(tokens)), positions) if type(cache) is KVCache else cache
    try:
        logits = ready.call(ids, positions, slots, keep=1)
    except BaseException:  # such as Ctrl-C, with only some of the layers written
        cache.rewind(before)
        raise
    if cache.lengths == before:
        warn(_IGNORES_CACHE)
    return logits[:, -1].clone()
