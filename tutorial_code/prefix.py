"""Compute a prompt once, keep its keys, and continue it many times (chapter 3)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .checks import check_context
from .grouped_cache import GroupedCache
from .models.fingerprint import Fingerprint
from .models.ready import ReadyModel
from .prompts import Prompts, Tokenizer, encode_prompts
from .runner import Runner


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
) -> Prefix:
    """Read the prompts, after `prefix` if there is one, and keep their keys and values."""
    runner = Runner(model, prefill_chunk=prefill_chunk)
    runner.require_cache("prefill")
    sequences = encode_prompts(
        runner.model, prompts, tokenizer, attention_mask, add_bos=prefix is None
    )
    if prefix is not None:
        sequences = with_prefix(
            prefix, runner.model, sequences, one_for_all=isinstance(prompts, str)
        )
    for index, ids in enumerate(sequences):
        check_context(f"prompt {index}", len(ids), 0, runner.model.context_length)
    cache = runner.new_cache(sequences, limit=max(map(len, sequences), default=0))
    if prefix is not None:
        copy_prefix(prefix, runner, cache, sequences)
    logits = runner.feed(sequences, cache).flatten(0, 1).to(torch.float32, copy=True)
    fingerprint = runner.model.fingerprint()
    return Prefix(logits=logits, _ids=sequences, _cache=cache, _fingerprint=fingerprint)


def with_prefix(
    prefix: Prefix, model: ReadyModel, suffixes: list[list[int]], *, one_for_all: bool
) -> list[list[int]]:
    """Each suffix, with its row of the prefix in front. `one_for_all` repeats a single suffix."""
    if not isinstance(prefix, Prefix):
        raise TypeError(f"prefix must come from prefill, got a {type(prefix).__name__}")
    if difference := prefix._fingerprint.difference(model.fingerprint()):
        raise ValueError(f"prefix was made {difference}: call prefill again")
    if one_for_all:
        suffixes = suffixes * len(prefix)
    if len(prefix) not in (1, len(suffixes)):
        raise ValueError(f"prefix has {len(prefix)} rows, but there are {len(suffixes)} prompts")
    return [prefix._ids[row % len(prefix)] + ids for row, ids in enumerate(suffixes)]


def copy_prefix(
    prefix: Prefix, runner: Runner, cache: GroupedCache, sequences: Sequence[Sequence[int]]
) -> None:
    """Start a new cache off with the prefix's keys. `sequences` came from `with_prefix`."""
    if not runner.use_cache:
        return
    with runner.recorder.timing("cache"):
        cache.copy_from(prefix._cache, [row % len(prefix) for row in range(len(sequences))])
    # A row with nothing after its prefix runs its last token again, to get its logits.
    pairs = zip(cache.lengths, sequences, strict=True)
    cache.rewind([min(held, len(ids) - 1) for held, ids in pairs])
