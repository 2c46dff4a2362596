"""Compute a prompt once, keep its keys, and continue it many times (chapter 3)."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .checks import check_context
from .engine.runner import Runner
from .grouped_cache import GroupedCache
from .models.fingerprint import Fingerprint
from .models.ready import ReadyModel
from .text.prompts import Prompts, Tokenizer, encode_after, encode_prompts, split_prompts
from .text.tokenising import common_length
from .tools.trace import Trace


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Prefix:
    """Prompts that a model has already read. `prefill` makes one, and no use of it changes it."""

    logits: Tensor  # [B, V], for each row's next token
    _ids: list[list[int]]
    _cache: GroupedCache
    _fingerprint: Fingerprint  # of the model, as it was when it filled the cache

    @property
    def prompt_ids(self) -> list[list[int]]:
        return [list(ids) for ids in self._ids]

    def select(self, rows: Iterable[int]) -> "Prefix":
        """Pick, repeat or reorder rows."""
        rows = self._cache.check_rows(rows)
        ids = [self._ids[row] for row in rows]
        return replace(self, logits=self.logits[rows], _ids=ids, _cache=self._cache.select(rows))

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"Prefix(lengths={[len(ids) for ids in self._ids]})"


def prefill(
    model: Any,
    prompts: Prompts,
    *,
    tokenizer: Tokenizer = None,
    prefix: Prefix | None = None,
    attention_mask: Tensor | None = None,
    prefill_chunk: int = 512,
    trace: Trace | None = None,
) -> Prefix:
    """Read the prompts, after `prefix` if there is one, and keep their keys and values."""
    runner = Runner(model, prefill_chunk=prefill_chunk, trace=trace)
    sequences = encode_with_prefix(runner.model, prefix, prompts, tokenizer, attention_mask)
    runner.require_cache("prefill", max(map(len, sequences), default=0))
    for index, ids in enumerate(sequences):
        check_context(f"prompt {index}", len(ids), 0, runner.model.context_length)
    cache = runner.new_cache(sequences, limit=max(map(len, sequences), default=0))
    if prefix is not None:
        copy_prefix(prefix, runner, cache, sequences, range(len(sequences)))
    logits = runner.feed(sequences, cache, trace_as_prefill=True)
    logits = logits.flatten(0, 1).to(torch.float32, copy=True)
    with runner.recorder.timing("cache"):
        fingerprint = runner.model.fingerprint()
    return Prefix(logits=logits, _ids=sequences, _cache=cache, _fingerprint=fingerprint)


def encode_with_prefix(
    model: ReadyModel,
    prefix: Prefix | None,
    prompts: Prompts,
    tokenizer: Tokenizer,
    attention_mask: Tensor | None,
) -> list[list[int]]:
    """Each prompt's ids, with its row of the prefix in front if there is a prefix."""
    if prefix is None:
        return encode_prompts(model, prompts, tokenizer, attention_mask)
    if not isinstance(prefix, Prefix):
        raise TypeError(f"prefix must come from prefill, got a {type(prefix).__name__}")
    if difference := prefix._fingerprint.difference(model.fingerprint()):
        raise ValueError(f"prefix was made {difference}: call prefill again")
    suffixes = split_prompts(prompts, attention_mask)
    if isinstance(prompts, str):
        suffixes = suffixes * len(prefix)
    if len(prefix) not in (1, len(suffixes)):
        raise ValueError(f"prefix has {len(prefix)} rows, but there are {len(suffixes)} prompts")
    parts = (
        encode_after(f"prompt {row}", prefix._ids[row % len(prefix)], suffix, model, tokenizer)
        for row, suffix in enumerate(suffixes)
    )
    return [before + after for before, after in parts]


def copy_prefix(
    prefix: Prefix,
    runner: Runner,
    cache: GroupedCache,
    sequences: list[list[int]],
    prompt_numbers: Iterable[int],
) -> None:
    """Start a new cache off with the prefix's keys, as far as each sequence agrees with them."""
    if not runner.use_cache:
        return
    rows = [number % len(prefix) for number in prompt_numbers]
    with runner.recorder.timing("cache"):
        cache.copy_from(prefix._cache, rows)
    # A row with nothing after its prefix runs its last token again, to get its logits.
    pairs = zip(rows, sequences, strict=True)
    cache.rewind([common_length(prefix._ids[row], ids[:-1]) for row, ids in pairs])
