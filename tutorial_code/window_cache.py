"""A cache that stops growing: a row's first tokens, the sinks, and a ring of its last (chapter 13).

Until a row holds `sinks + window` tokens, a token's slot is its position. After that, each new
token takes the slot of the one that is `window` before it. Keys stay turned to their true
positions. `models/windowed.py` makes the sinks seem to stand right before the window.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from .cache import Allocate, BaseCache, KVCache, Slots, zeros
from .checks import check_int


class SlidingCaches:
    """`generate`'s `window` and `sinks`, checked. It makes the call's caches."""

    def __init__(self, window: int, sinks: Any, context_length: int) -> None:
        self._window = check_int("window", window, 1)
        sinks = sinks.tolist() if hasattr(sinks, "tolist") else sinks
        self._is_list = isinstance(sinks, list | tuple | range)
        self._sinks = [check_int("sinks", n, 0) for n in (sinks if self._is_list else [sinks])]
        self.most_keys = self._window + max(self._sinks, default=0)
        if self.most_keys > context_length:
            raise ValueError(
                f"window={window} and sinks={self.most_keys - window} together do not fit in the "
                f"model's context of {context_length}"
            )

    def check_count(self, prompts: int) -> None:
        if self._is_list and len(self._sinks) != prompts:
            raise ValueError(f"sinks has {len(self._sinks)} values for {prompts} prompts")

    def new_cache(
        self, prompt_numbers: Sequence[int], check_memory: Callable[[int], None], allocate: Allocate
    ) -> "RingCache":
        sinks = [self._sinks[number if self._is_list else 0] for number in prompt_numbers]
        return RingCache(self._window, sinks, check_memory, allocate)


class RingCache(BaseCache):
    """`lengths` count all that a row has read, and not only what it still holds.

    Args:
        window: how many of a row's last tokens are kept.
        sinks: by row, how many of its first tokens are kept.
        check_memory: raises if a cache of so many more tokens would not fit.
        allocate: makes the tensors.
    """

    def __init__(
        self,
        window: int,
        sinks: Sequence[int],
        check_memory: Callable[[int], None] = lambda tokens: None,
        allocate: Allocate = zeros,
    ) -> None:
        self.window, self.sinks, self._check_memory = window, list(sinks), check_memory
        self.most_keys = window + max(sinks, default=0)
        self.lengths = [0] * len(sinks)
        self.store = KVCache(len(sinks), 0, allocate=allocate)  # its lengths are the slots in use

    def slots_for(self, rows: Sequence[int], positions: Tensor) -> "RingSlots":
        return RingSlots(self, rows, positions)

    def select(self, rows: Iterable[int]) -> "RingCache":
        rows, result = self.check_rows(rows), copy(self)
        result.store = self._counted_store().select(rows)
        result.sinks = [self.sinks[row] for row in rows]
        result.lengths = [self.lengths[row] for row in rows]
        return result

    def _reorder(self, rows: list[int]) -> None:
        if len(rows) > len(self.lengths):
            self._check_memory(len(rows) * self.store.capacity)
        self._counted_store().reorder(rows)
        self.sinks = [self.sinks[row] for row in rows]
        self.lengths = [self.lengths[row] for row in rows]

    def rewind(self, lengths: int | Sequence[int]) -> None:
        wanted = [lengths] * len(self.lengths) if isinstance(lengths, int) else list(lengths)
        for row, length in enumerate(wanted[: len(self.lengths)]):
            self.check_can_return(row, length)
        super().rewind(wanted)

    def check_can_return(self, row: int, length: int) -> None:
        held, sinks = self.lengths[row], self.sinks[row]
        if sinks < length < held and held > sinks + self.window:
            raise ValueError(f"row {row} cannot go back to {length} tokens: its ring has moved on")

    def make_room(self, slots: int) -> None:
        """Memory follows the tokens that are made, until the ring is full."""
        if slots > self.store.capacity:
            capacity = min(slots + max(slots // 2, 64), self.most_keys)
            self._check_memory(len(self.lengths) * (capacity - self.store.capacity))
            self.store.grow(capacity)

    @property
    def nbytes(self) -> int:
        return self.store.nbytes

    def _counted_store(self) -> KVCache:
        pairs = zip(self.lengths, self.sinks, strict=True)
        self.store.lengths = [min(length, sinks + self.window) for length, sinks in pairs]
        return self.store


class RingSlots(Slots):
    """One forward pass. `key_positions` [B, S] says which token each key is, with -1 for none.

    A chunk of T tokens needs `window + T - 1` keys, which is more than the ring holds. So a token
    that would push out a key which its chunk still needs is *late*: it is handed to attention
    beside the ring, and stored only afterwards.
    """

    cache: RingCache

    def __init__(self, cache: RingCache, rows: Sequence[int], positions: Tensor) -> None:
        super().__init__(cache, rows, positions)
        W = self.window = cache.window
        real = positions >= 0
        ends = positions.new_tensor([[self.new_lengths[row]] for row in self.rows])
        starts = ends - real.sum(1, keepdim=True)
        for row, [start] in zip(self.rows, starts.tolist(), strict=True):
            cache.check_can_return(row, start)
        sinks = self.sinks = positions.new_tensor([[cache.sinks[row]] for row in self.rows])
        self._size = min(self.end, cache.most_keys)
        cache.make_room(self._size)

        late = (positions >= sinks + W) & (positions.shape[1] > 1)
        slots = torch.where(positions < sinks, positions, sinks + (positions - sinks) % W)
        self._early = self._places(real & ~late, slots)
        self._late = self._places(late & (positions >= ends - W), slots) if late.any() else None
        self._all_rows = self.rows == list(range(len(cache.lengths)))

        # A slot of the ring holds the last stored position that is a whole number of laps from it.
        stored = ends - late.sum(1, keepdim=True)
        slot = torch.arange(self._size, device=positions.device)
        held = torch.where(slot < sinks, slot, slot + (stored - 1 - slot) // W * W)
        self.key_positions = held.masked_fill(slot >= stored.minimum(sinks + W), -1)
        if self._late is not None:
            self.key_positions = torch.cat([self.key_positions, positions.where(late, -1)], 1)

    def write(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.store.layer_tensors(layer, k, v)
        return self._write_one(keys, k), self._write_one(values, v)

    def _write_one(self, store: Tensor, new: Tensor) -> Tensor:
        source, target = self._early
        store[target] = new[source]
        seen = store[:, :, : self._size] if self._all_rows else store[self.rows, :, : self._size]
        if self._late is not None:
            seen = torch.cat([seen, new], 2)
            source, target = self._late
            store[target] = new[source]
        return seen

    def _places(self, chosen: Tensor, slots: Tensor) -> tuple[tuple, tuple]:
        """Where the chosen tokens are in this pass, and where they go in the cache."""
        indices, columns = chosen.nonzero(as_tuple=True)
        rows = slots.new_tensor(self.rows)[indices]
        return (indices, slice(None), columns), (rows, slice(None), slots[indices, columns])
