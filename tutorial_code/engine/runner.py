"""Between a loop and its model: makes the loop's cache, and turns its steps into forward passes."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..cache import BaseCache, KVCache, zeros
from ..checks import check_context, check_ids, check_int, warn
from ..grouped_cache import GroupedCache
from ..memory import check_memory
from ..models.protocol import Window
from ..models.ready import on_protocol
from ..reuse import KeyStore, Reuse
from ..steps import Step, like_sized
from ..tools.trace import Recorder, Trace
from .request import Row, length_limit

_IGNORES_CACHE = "the model never calls cache.update, so it runs uncached"
T = TypeVar("T")


class Runner:
    """Serves one call of a loop, and remembers nothing beyond that call."""

    def __init__(
        self,
        model: Any,
        *,
        prefill_chunk: int = 512,
        use_cache: bool = True,
        split_rows: bool = True,
        prompt_cache: KeyStore | None = None,
        trace: Trace | None = None,
    ) -> None:
        self.model = on_protocol(model)
        self.chunk = check_int("prefill_chunk", prefill_chunk, 1)
        self.use_cache = use_cache and self.model.no_cache_reason is None
        self.recorder = Recorder(trace, self.model.device)
        self.reuse = Reuse(prompt_cache, self.model, self.recorder)
        if self.reuse.is_on:
            self.require_cache("prompt_cache")
            if not use_cache:
                raise ValueError("prompt_cache cannot be used with use_cache=False")
        self._split_rows = split_rows  # whether unlike rows may run in separate passes
        self._model_ignores_cache = False  # only its first pass can show that it does
        self.window: Window | None = None
        self.most_keys = sys.maxsize  # that a row's cache will hold

    def use_window(self, window: int | None, sinks: Any, *, has_prefix: bool) -> None:
        """Take `generate`'s arguments of these names. With no window, this does nothing."""
        if window is None:
            if not isinstance(sinks, int) or sinks != 4:
                raise ValueError(f"sinks={sinks!r} needs a window")
            return
        self.window = self.model.with_window(window, sinks)
        self.most_keys = self.window.most_keys
        if has_prefix or self.reuse.is_on or not self.use_cache:
            other = "prompt_cache" if self.reuse.is_on else "use_cache=False"
            raise ValueError(f"window cannot be used with {'prefix' if has_prefix else other}")

    def batches(self, rows: list[T], keep: int = 1, least: int = 16) -> list[list[T]]:
        """All of the rows, unless they are so many that they had better run in turns."""
        size = max(self.model.most_rows // keep, least) if self._split_rows else max(len(rows), 1)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def cache_for(self, rows: Sequence[Row]) -> GroupedCache:
        """An empty cache for these rows: `new_cache`'s, unless the call has a window."""
        if self.window:
            numbers = [row.prompt_number for row in rows]
            return self.window.new_cache(numbers, self.check_memory, self.allocate)
        return self.new_cache([row.ids for row in rows], length_limit(rows))

    def new_cache(self, sequences: Sequence[Sequence[int]], limit: int | None) -> GroupedCache:
        """An empty cache with room for these sequences, which may grow to `limit` tokens each."""
        if limit is None:
            limit = self.model.context_length
        else:
            self.check_memory(limit)  # if not even one row fits, say so now and not hours from now
        lengths = [len(ids) for ids in sequences]
        # Rows of about the same cost share a `KVCache`. Each step reads all of a row's keys, so its
        # cost follows from its length. It is counted in calls of the model.
        costs = [length / self.model.call_cost_in_keys for length in lengths]
        groups = like_sized(costs if self._split_rows else [0] * len(costs))
        return GroupedCache(groups, lengths, limit, self.check_memory, self.allocate)

    def feed(
        self,
        sequences: Sequence[Sequence[int]],
        cache: BaseCache,
        keep: int = 1,
        *,
        trace_as_prefill: bool = False,
        together: bool = False,
    ) -> Tensor:
        """Run what the cache lacks of each sequence. Returns the last logits, [B, keep, V].

        Usually this comes to one `self.model.forward(step)`, in `models/ready.py`. The rest is for
        rows of unlike lengths, which are split, and for long prompts, which go in chunks.

        Args:
            keep: how many of each row's last positions need logits.
            trace_as_prefill: changes only how a trace counts this step.
            together: run this step in one pass, however long it is and however many pads it takes.
        """
        model, step = self.model, Step.plan(sequences, cache if self.use_cache else None, keep)
        parts = [step]
        if self._split_rows and not together and not model.runs_unpadded:
            parts = list(step.split(model.call_cost_in_tokens, model.call_cost_in_keys))

        check_memory("a step's logits", 8 * len(sequences) * keep * model.vocab_size, model.device)
        tokens = sum(map(len, step.spans))
        self.reuse.has_unchecked_keys = True
        with self.recorder.prefill(tokens) if trace_as_prefill else nullcontext():
            if parts == [step] and step.width >= keep:  # the usual case: nothing was split
                return self._chunk_by_chunk(step, whole=together)
            return self._in_parts(self._chunk_by_chunk, parts, step)

    def _chunk_by_chunk(self, step: Step, *, whole: bool = False) -> Tensor:
        """Logits for the last `keep` columns, or for all if there are fewer. Usually one pass."""
        if step.cache is None or self._model_ignores_cache:
            return self._whole_texts(step)
        logits, before = [], list(step.cache.lengths)
        size = self.chunk
        if self._split_rows:  # with many rows, shorter chunks keep a pass's memory bounded
            size = min(size, max(self.model.most_tokens // len(step.rows), 16))
        for chunk in [step] if whole else step.chunks(size):
            logits.append(self.model.forward(chunk))
            if step.cache.lengths == before:
                warn(_IGNORES_CACHE)
                self._model_ignores_cache = True
                return self._whole_texts(step)
        keep = min(step.keep, step.width)
        return logits[0] if len(logits) == 1 else torch.cat(logits, 1)[:, -keep:]

    def _whole_texts(self, step: Step) -> Tensor:
        """With no cache to carry one chunk to the next, all of each text runs in one pass."""
        whole = Step.plan(step.sequences, None, min(step.keep, max(map(len, step.sequences))))
        parts = list(whole.unpadded_parts())
        if self.model.is_ours or len(parts) == 1:
            return self.model.forward(whole)
        # A module that has no use for the cache may have none for the positions that mark pads.
        return self._in_parts(self.model.forward, parts, whole)

    def _in_parts(self, run: Callable[[Step], Tensor], parts: list[Step], whole: Step) -> Tensor:
        """Run each part by itself, and put its logits back at its rows' places."""
        shape = len(whole.rows), whole.keep, self.model.vocab_size
        logits = torch.zeros(shape, dtype=torch.float32, device=self.model.device)
        for part in parts:
            if part.width > 0:
                found = run(part)
                logits[part.rows, -found.shape[1] :] = found.to(logits)
        return logits

    def require_cache(self, feature: str, tokens: int = 0) -> None:
        """`tokens` is the most that the model will read of any row, here and below."""
        if reason := self.model.why_no_cache(tokens):
            raise ValueError(f"{feature} needs our cache, but {reason}")

    def go_uncached_if_need_be(self, tokens: int) -> None:
        if self.reuse.is_on:
            self.require_cache("prompt_cache", tokens)
        if reason := self.model.why_no_cache(tokens):
            warn(f"{reason}, so it runs one row at a time and uncached, which is slow")
            self.use_cache = False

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
    """For a loop of your own: add a token to each row of the cache, and return logits [B, V]."""
    runner = Runner(model)
    ready, before = runner.model, list(cache.lengths)
    runner.require_cache("decode_step", max(before, default=0) + 1)
    if isinstance(token_ids, Tensor) and token_ids.ndim == 2:
        token_ids = token_ids.squeeze(1)
    tokens = check_ids("token_ids", token_ids, ready.vocab_size)
    if not tokens or len(tokens) != len(before):
        raise ValueError(f"token_ids has {len(tokens)} ids for {len(before)} cache rows")
    check_context("decode_step", max(before), 1, ready.context_length)
    ids, positions = torch.tensor([tokens, before], device=ready.device)[:, :, None]
    try:
        logits = ready.call(ids, positions, cache, keep=1)
    except BaseException:  # such as Ctrl-C, with only some of the layers written
        cache.rewind(before)
        raise
    if cache.lengths == before:
        warn(_IGNORES_CACHE)
    return logits[:, -1].clone()
