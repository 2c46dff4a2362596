"""The key/value cache (chapter 1), and what all caches have in common. This file needs only torch.

One rule keeps it simple: a token's slot is its position. A pad has position -1 and is never
stored, so a row has no holes and there is no mask to carry along.

Read `KVCache` first: it is chapter 1's cache. A forward pass uses it in two moves. `slots_for`
checks the positions and works out where the new keys go, once. The model gets the result as its
`cache`, and each layer calls `update` on it. Chapter 1's `update` is now `DenseSlots.write`.
A cache's row number is what chapter 4 calls a place.

Shapes: B rows, Hkv key/value heads, T tokens in this call, S slots, D head size.
"""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

Allocate = Callable[[Tensor, Sequence[int]], Tensor]  # (like, shape) -> zeros of that shape
Keys = dict[int, tuple[Tensor, Tensor]]  # layer -> keys and values [Hkv, T, D] of a part of one row


def cache_bytes(layers: int, kv_heads: int, head_dim: int, tokens: int, dtype: torch.dtype) -> int:
    """The memory that the keys and values of this many tokens take."""
    return 2 * layers * kv_heads * head_dim * tokens * dtype.itemsize


def fill_gaps(keep: list[bool]) -> list[int]:
    """The kept rows, in the order that moves fewest: rows from the end fill the gaps."""
    count = sum(keep)
    movers = [row for row in range(count, len(keep)) if keep[row]]
    return [row if keep[row] else movers.pop() for row in range(count)]


def zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    # Zeros, because attention multiplies unused slots by 0, and 0 * NaN is NaN. Outside inference
    # mode, because a tensor that is made in that mode can only be written to in that mode.
    with torch._C._InferenceMode(False):  # the C++ guard, which a Ctrl-C cannot leave half set
        return like.new_zeros(shape)


class BaseCache(ABC):
    """What a loop may ask of any cache. A new kind writes the three abstract methods."""

    lengths: list[int]  # by row: how many tokens it holds, and so the position of its next one
    most_keys = sys.maxsize  # a row never has more to read, however long it gets

    @abstractmethod
    def slots_for(self, rows: Sequence[int], positions: Tensor) -> "Slots":
        """Work out, once for all layers, where these rows' tokens at positions [B, T] will go."""

    @abstractmethod
    def select(self, rows: Iterable[int]) -> Self:
        """A copy that holds these rows. Name a row twice to branch it."""

    @abstractmethod
    def _reorder(self, rows: list[int]) -> None:
        """`reorder`, for rows that have been checked."""

    def reorder(self, rows: Iterable[int]) -> None:
        """`select`, in place: row i becomes what row `rows[i]` was."""
        self._reorder(self.check_rows(rows))

    def groups(self) -> list[list[int]]:
        """The rows that may share a forward pass. In most caches, all of them may."""
        return [list(range(len(self.lengths)))]

    def update(self, layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`Slots.update` on all rows, for code that passes the cache itself to a model."""
        return self.slots_for(range(len(self.lengths)), positions).update(layer, k, v, positions)

    def rewind(self, lengths: int | Sequence[int]) -> None:
        """Forget all but the first `lengths` tokens of each row. Later writes replace the rest."""
        new = [lengths] * len(self.lengths) if isinstance(lengths, int) else list(lengths)
        if len(new) != len(self.lengths) or any(
            not 0 <= length <= old for length, old in zip(new, self.lengths, strict=True)
        ):
            raise ValueError(f"cannot rewind rows of lengths {self.lengths} to {lengths}")
        self.lengths = new

    def drop(self, rows: Iterable[int]) -> list[int]:
        """Remove these rows in place, copying at most one other row for each.

        The rest may change places: row i is afterwards what row `result[i]` was before.
        """
        dropped = set(self.check_rows(rows))
        order = fill_gaps([row not in dropped for row in range(len(self.lengths))])
        if dropped:
            self._reorder(order)
        return order

    def check_rows(self, rows: Iterable[int]) -> list[int]:
        """Row numbers, from a list or a tensor, as a list."""
        rows, count = rows.tolist() if hasattr(rows, "tolist") else list(rows), len(self.lengths)
        if any(type(row) is not int or not 0 <= row < count for row in rows):
            raise ValueError(f"rows must be indices below {count}, got {rows}")
        return rows


class Slots(ABC):
    """Where one forward pass puts its keys and values. A loop gives this to the model as `cache`.

    Making one checks the positions and changes nothing. The first `update` lengthens the rows.
    """

    def __init__(self, cache: BaseCache, rows: Sequence[int], positions: Tensor) -> None:
        self.cache, self.rows, self.positions = cache, list(rows), positions
        if positions.ndim != 2 or len(positions) != len(self.rows):
            shape = list(positions.shape)
            raise ValueError(f"positions has shape {shape}; the cache has {len(self.rows)} rows")
        self.new_lengths = list(cache.lengths)
        self.end = 1  # S: the highest position, plus one
        self.has_pads = False
        self._written: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # layer -> k, positions
        for row, given in zip(self.rows, positions.tolist(), strict=True):
            real = [position for position in given if position >= 0]
            self.has_pads |= len(real) < len(given)
            if not real:
                continue
            held = cache.lengths[row]
            if real[0] > held or real != list(range(real[0], real[-1] + 1)):
                raise ValueError(
                    f"row {row} holds {held} tokens, so positions {real} would leave a hole"
                )
            self.new_lengths[row] = real[-1] + 1
            self.end = max(self.end, real[-1] + 1)

    @property
    def lengths(self) -> list[int]:
        return [self.cache.lengths[row] for row in self.rows]

    def update(self, layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Store k and v [B, Hkv, T, D]. Returns the rows' keys and values, each [B, Hkv, S, D]."""
        if layer in self._written:
            old_k, old_positions = self._written[layer]
            if old_k() is not k and torch.equal(old_positions, positions):
                raise ValueError(
                    f"cache.update got two sets of keys for layer {layer} in one pass: "
                    "give each layer its own number"
                )
        self._written[layer] = weakref.ref(k), positions
        if positions is not self.positions:  # the model made its own, which need slots of their own
            return self.cache.slots_for(self.rows, positions).update(layer, k, v, positions)
        keys, values = self.write(layer, k, v)
        self.cache.lengths = self.new_lengths
        return keys, values

    @abstractmethod
    def write(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The part of `update` that depends on how the cache lays out its memory."""


class KVCache(BaseCache):
    """Keys and values for `rows` sequences of up to `capacity` tokens each, side by side.

    A layer's memory is allocated at its first write, which shows its heads, dtype and device.
    """

    def __init__(self, rows: int, capacity: int, *, allocate: Allocate = zeros) -> None:
        if rows < 0 or capacity < 0:
            raise ValueError(f"rows and capacity cannot be negative, got {rows} and {capacity}")
        self.capacity, self._allocate = capacity, allocate
        self.lengths = [0] * rows
        self.keys: dict[int, Tensor] = {}  # layer -> [B, Hkv, capacity, D]
        self.values: dict[int, Tensor] = {}

    def slots_for(self, rows: Sequence[int], positions: Tensor) -> "DenseSlots":
        return DenseSlots(self, rows, positions)

    def select(self, rows: Iterable[int], *, capacity: int | None = None) -> "KVCache":
        rows = self.check_rows(rows)
        copy = KVCache(len(rows), self.capacity if capacity is None else capacity)
        for new, old in enumerate(rows):
            copy.copy_row(new, self, old)
        return copy

    def _reorder(self, rows: list[int]) -> None:
        if len(rows) > len(self.lengths):  # the tensors are too small for that
            copy = self.select(rows)
            self.lengths, self.keys, self.values = copy.lengths, copy.keys, copy.values
            return
        moves = [(new, old, self.lengths[old]) for new, old in enumerate(rows) if new != old]
        for store in (self.keys, self.values):
            for layer, tensor in store.items():
                # Read all before writing any, as two rows may be changing places.
                moving = [(new, used, tensor[old, :, :used].clone()) for new, old, used in moves]
                for new, used, content in moving:
                    tensor[new, :, :used] = content
                store[layer] = tensor[: len(rows)]
        self.lengths = [self.lengths[row] for row in rows]

    def grow(self, capacity: int) -> None:
        """Make room for at least `capacity` tokens in each row, and keep what the rows hold."""
        if capacity <= self.capacity:
            return
        for store in (self.keys, self.values):
            for layer, old in store.items():
                B, Hkv, _, D = old.shape
                new = self._allocate(old, (B, Hkv, capacity, D))
                new[:, :, : self.capacity] = old[:, :, : self.capacity]
                store[layer] = new
        self.capacity = capacity

    def require_slots(self, tokens: int) -> None:
        if tokens > self.capacity:
            raise ValueError(f"the cache is full: {tokens} slots needed, capacity={self.capacity}")

    def copy_row(self, row: int, source: "KVCache", source_row: int) -> None:
        """Make one of our rows a copy of a row of another cache."""
        used = source.lengths[source_row]
        if used > self.capacity:
            raise ValueError(f"capacity={self.capacity} cannot hold a row of {used} tokens")
        for layer, k in source.keys.items():
            v = source.values[layer]
            keys, values = self.layer_tensors(layer, k, v)
            keys[row, :, :used] = k[source_row, :, :used]
            values[row, :, :used] = v[source_row, :, :used]
        self.lengths[row] = used

    def read(self, row: int, start: int) -> Keys:
        """Views of what a row holds from position `start` on."""
        part = row, slice(None), slice(start, self.lengths[row])
        return {layer: (k[part], self.values[layer][part]) for layer, k in self.keys.items()}

    def extend(self, row: int, pieces: Sequence[Keys]) -> None:
        """Add keys that were computed elsewhere to the end of a row."""
        start = self.lengths[row]
        end = start + sum(map(count_tokens, pieces))
        if end > self.capacity:
            raise ValueError(f"capacity={self.capacity} cannot hold a row of {end} tokens")
        for layer in pieces[0]:
            ks, vs = zip(*(piece[layer] for piece in pieces), strict=True)
            keys, values = self.layer_tensors(layer, ks[0][None], vs[0][None])
            torch.cat(ks, 1, out=keys[row, :, start:end])
            torch.cat(vs, 1, out=values[row, :, start:end])
        self.lengths[row] = end

    def layer_tensors(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values. If it has none yet, they are allocated to be like k and v."""
        if layer not in self.keys:
            shape = (len(self.lengths), k.shape[1], self.capacity)
            self.keys[layer] = self._allocate(k, (*shape, k.shape[3]))
            self.values[layer] = self._allocate(v, (*shape, v.shape[3]))
        return self.keys[layer], self.values[layer]

    def check_kind(self, layer: int, k: Tensor, v: Tensor) -> None:
        for held, new in ((self.keys.get(layer), k), (self.values.get(layer), v)):
            if held is not None and _kind(held) != _kind(new):
                words = "{} heads of size {} in {} on {}".format
                raise ValueError(
                    f"the cache holds {words(*_kind(held))}, but got {words(*_kind(new))}: "
                    "was it filled by another model, or under another autocast setting?"
                )

    @property
    def nbytes(self) -> int:
        """The memory held. Dropping rows saves work but frees none of it."""
        tensors = (*self.keys.values(), *self.values.values())
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


class DenseSlots(Slots):
    """A forward pass on a `KVCache`. Given all of the rows, `update` returns views, not copies."""

    cache: KVCache

    def __init__(self, cache: KVCache, rows: Sequence[int], positions: Tensor) -> None:
        super().__init__(cache, rows, positions)
        self.capacity = cache.capacity
        cache.require_slots(self.end)
        self._kind_checked = False
        self._all_rows = self.rows == list(range(len(cache.lengths)))
        if self.has_pads or not self._all_rows:
            # For each real token: where it is in this pass, and where it goes in the cache.
            indices, columns = (positions >= 0).nonzero(as_tuple=True)
            self._source = indices, slice(None), columns
            cache_rows = positions.new_tensor(self.rows)[indices]
            self._target = cache_rows, slice(None), positions[indices, columns]
        else:
            self._slots = positions[:, None, :, None]

    def write(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not self._kind_checked:  # once for the pass, and not for each layer
            self.cache.check_kind(layer, k, v)
            self._kind_checked = True
        keys, values = self.cache.layer_tensors(layer, k, v)
        if self.has_pads or not self._all_rows:
            keys[self._target], values[self._target] = k[self._source], v[self._source]
        else:  # the usual decode step, for which this is quicker
            keys.scatter_(2, self._slots.expand_as(k), k)
            values.scatter_(2, self._slots.expand_as(v), v)
        keys, values = keys.narrow(2, 0, self.end), values.narrow(2, 0, self.end)
        return (keys, values) if self._all_rows else (keys[self.rows], values[self.rows])

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes


def count_tokens(keys: Keys) -> int:
    k, _ = next(iter(keys.values()))
    return k.shape[1]


def _kind(x: Tensor) -> tuple[int, int, torch.dtype, torch.device]:
    return x.shape[1], x.shape[3], x.dtype, x.device
