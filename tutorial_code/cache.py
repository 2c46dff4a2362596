"""The key/value cache of chapters 1 and 4, for a loop of your own. This file needs only torch.

One rule keeps it simple: a token's slot is its position. A pad has position -1 and is never
stored, so a row has no holes and there is no mask to carry along. The engine follows the same
rule, and keeps the slots in pages.

Shapes: B rows, Hkv key/value heads, T tokens in this call, S slots, D head size.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def cache_bytes(layers: int, kv_heads: int, head_dim: int, tokens: int, dtype: torch.dtype) -> int:
    """The memory that the keys and values of this many tokens take."""
    return 2 * layers * kv_heads * head_dim * tokens * dtype.itemsize


def fill_gaps(keep: list[bool]) -> list[int]:
    """The kept rows, in the order that moves fewest: rows from the end fill the gaps."""
    count = sum(keep)
    movers = [row for row in range(count, len(keep)) if keep[row]]
    return [row if keep[row] else movers.pop() for row in range(count)]


def check_rows(rows: Iterable[int], count: int) -> list[int]:
    """Row numbers, from a list or a tensor, as a list."""
    rows = rows.tolist() if hasattr(rows, "tolist") else list(rows)
    if any(type(row) is not int or not 0 <= row < count for row in rows):
        raise ValueError(f"rows must be indices below {count}, got {rows}")
    return rows


class KVCache:
    """Keys and values for `rows` sequences of up to `capacity` tokens each, side by side.

    A layer's memory is allocated at its first write, which shows its heads, dtype and device.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        if rows < 0 or capacity < 0:
            raise ValueError(f"rows and capacity cannot be negative, got {rows} and {capacity}")
        self.capacity = capacity
        self.lengths = [0] * rows  # how many tokens each holds, and so the position of its next
        self.keys: dict[int, Tensor] = {}  # layer -> [B, Hkv, capacity, D]
        self.values: dict[int, Tensor] = {}

    def update(self, layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Store k and v [B, Hkv, T, D]. Returns views of all keys and values, [B, Hkv, S, D]."""
        if positions.ndim != 2 or len(positions) != len(self.lengths):
            shape = list(positions.shape)
            raise ValueError(f"positions has shape {shape}; the cache has {len(self.lengths)} rows")
        lengths, S, has_pads = list(self.lengths), 1, False
        for row, given in enumerate(positions.tolist()):
            if real := [position for position in given if position >= 0]:
                self.check_span(row, real)
                lengths[row], S = real[-1] + 1, max(S, real[-1] + 1)
            has_pads |= len(real) < len(given)
        stores = self.layer_tensors(layer, k, v)
        for store, new in zip(stores, (k, v), strict=True):
            if _kind(store) != _kind(new):
                words = "{} heads of size {} in {} on {}".format
                raise ValueError(
                    f"the cache holds {words(*_kind(store))}, but got {words(*_kind(new))}: "
                    "was it filled by another model, or under another autocast setting?"
                )
        for store, new in zip(stores, (k, v), strict=True):
            if has_pads:
                rows, columns = (positions >= 0).nonzero(as_tuple=True)
                store[rows, :, positions[rows, columns]] = new[rows, :, columns]
            else:  # the usual decode step, for which this is quicker
                store.scatter_(2, positions[:, None, :, None].expand_as(new), new)
        self.lengths = lengths
        return stores[0][:, :, :S], stores[1][:, :, :S]

    def rewind(self, lengths: int | Sequence[int]) -> None:
        """Forget all but the first `lengths` tokens of each row. Later writes replace the rest."""
        new = [lengths] * len(self.lengths) if isinstance(lengths, int) else list(lengths)
        if len(new) != len(self.lengths) or any(
            not 0 <= length <= old for length, old in zip(new, self.lengths, strict=True)
        ):
            raise ValueError(f"cannot rewind rows of lengths {self.lengths} to {lengths}")
        self.lengths = new

    def select(self, rows: Iterable[int], *, capacity: int | None = None) -> "KVCache":
        """A copy that holds these rows. Name a row twice to branch it."""
        rows = check_rows(rows, len(self.lengths))
        copy = KVCache(len(rows), self.capacity if capacity is None else capacity)
        copy.lengths = [self.lengths[row] for row in rows]
        if (used := max(copy.lengths, default=0)) > copy.capacity:
            raise ValueError(f"capacity={copy.capacity} cannot hold a row of {used} tokens")
        for layer, k in self.keys.items():
            old = k, self.values[layer]
            for new, store in zip(copy.layer_tensors(layer, *old), old, strict=True):
                new[:, :, :used] = store[rows, :, :used]
        return copy

    def reorder(self, rows: Iterable[int]) -> None:
        """`select`, in place: row i becomes what row `rows[i]` was."""
        self._reorder(check_rows(rows, len(self.lengths)))

    def drop(self, rows: Iterable[int]) -> list[int]:
        """Remove these rows in place, copying at most one other row for each.

        The rest may move: row i is afterwards what row `result[i]` was before.
        """
        dropped = set(check_rows(rows, len(self.lengths)))
        order = fill_gaps([row not in dropped for row in range(len(self.lengths))])
        self._reorder(order)
        return order

    def grow(self, capacity: int) -> None:
        """Make room for at least `capacity` tokens in each row, and keep what the rows hold."""
        if capacity > self.capacity:
            copy = self.select(range(len(self.lengths)), capacity=capacity)
            self.capacity, self.keys, self.values = capacity, copy.keys, copy.values

    @property
    def nbytes(self) -> int:
        """The memory held. Dropping rows saves work but frees none of it."""
        tensors = (*self.keys.values(), *self.values.values())
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    def check_span(self, row: int, positions: Sequence[int]) -> None:
        held, end = self.lengths[row], positions[-1] + 1
        if not 0 <= positions[0] <= held or list(positions) != list(
            range(end - len(positions), end)
        ):
            raise ValueError(
                f"row {row} holds {held} tokens, so positions {positions} would leave a hole"
            )
        if end > self.capacity:
            raise ValueError(f"the cache is full: {end} slots needed, capacity={self.capacity}")

    def layer_tensors(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values. If it has none yet, they are allocated to be like k and v."""
        if layer not in self.keys:
            shape = len(self.lengths), k.shape[1], self.capacity
            # Zeros, because attention multiplies unused slots by 0, and 0 * NaN is NaN. Outside
            # inference mode, because a tensor made in that mode can only be written to in it.
            with torch._C._InferenceMode(False):
                self.keys[layer] = k.new_zeros(*shape, k.shape[3])
                self.values[layer] = v.new_zeros(*shape, v.shape[3])
        return self.keys[layer], self.values[layer]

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


def _kind(x: Tensor) -> tuple[int, int, torch.dtype, torch.device]:
    return x.shape[1], x.shape[3], x.dtype, x.device
