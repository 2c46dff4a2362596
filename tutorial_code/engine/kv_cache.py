"""The tensors behind the pages, and the `cache` through which a model reads and writes them.

A slot is one token's room in the pool: `page * page_size + position % page_size`. Our kernels read
slots where they lie. PyTorch's attention needs a rectangle [B, Hkv, S, D], which `Slots` makes.
Shapes are as in `models/protocol.py`.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from ..checks import check_memory
from .batch import Seq
from .pages import PageManager, pages_needed


def zeros(like: Tensor, *shape: int) -> Tensor:
    # Outside inference mode, because a tensor that is made in it can only be written to in it.
    with torch._C._InferenceMode(False):  # the C++ guard, which a Ctrl-C cannot leave half set
        return like.new_zeros(shape)


class KVPool:
    """Keys and values for a page manager's pages. A layer's are allocated at its first write."""

    def __init__(self, pages: PageManager, bytes_per_token: int, device: torch.device) -> None:
        self.pages, self.bytes_per_token, self.device = pages, bytes_per_token, device
        self.capacity = 0  # in slots
        self.headroom = 0  # slots that will soon be wanted, if the caller knows of any
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, each [Hkv, slots, D]
        # By slot, a number that changes with its content, so that a `GatheredKV` can follow it.
        self.versions, self._writes = torch.zeros(0, dtype=torch.long, device="cpu"), 1

    def sync(self) -> None:
        """Catch up with the page manager: grow to hold all its pages, and make its copies."""
        pages, size = self.pages, self.pages.page_size
        if (needed := len(pages.ref_counts) * size) > self.capacity:
            # Growing copies the whole pool, so take enough to make that rare.
            spare = max(needed // 4, 128 if self.capacity else self.headroom)
            self._grow(min(needed + spare, (pages.max_pages or needed + spare) * size))
        if pages.pending_copies:
            count = len(pages.pending_copies) * size
            targets = self.slots(list(pages.pending_copies), range(count))
            self.copy(targets, self, self.slots(list(pages.pending_copies.values()), range(count)))
            pages.pending_copies = {}

    def slots(self, page_table: Sequence[int], positions: range) -> Tensor:
        size, table = self.pages.page_size, torch.tensor(page_table, device="cpu").long()
        slots = table[:, None] * size + torch.arange(size, device="cpu")
        return slots.flatten()[positions.start : positions.stop]

    def copy(self, targets: Tensor, source: "KVPool", slots: Tensor) -> None:
        """Copy slots of a pool, which may be this one, to these slots of ours."""
        if source is self:
            self.versions[targets] = self.versions[slots]
        else:
            self.mark_written(targets)
        for layer, theirs in source.layers.items():
            for new, old in zip(self.layer(layer, *theirs), theirs, strict=True):
                new.index_copy_(
                    1, targets.to(new.device), old.index_select(1, slots.to(old.device))
                )

    def copy_positions(self, target: Seq, source: "KVPool", seq: Seq, positions: range) -> None:
        """Copy these positions from a sequence of that pool to one of ours."""
        slots = source.slots(seq.page_table, positions)
        self.copy(self.slots(target.page_table, positions), source, slots)

    def layer(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values. If it has none yet, they are like k and v [..., Hkv, T, D]."""
        if layer not in self.layers:
            keys, values = (zeros(x, x.shape[-3], self.capacity, x.shape[-1]) for x in (k, v))
            self.layers[layer] = keys, values
        return self.layers[layer]

    def mark_written(self, slots: Tensor) -> None:
        self._writes += len(slots)
        self.versions[slots] = torch.arange(self._writes - len(slots), self._writes, device="cpu")

    def _grow(self, capacity: int) -> None:
        nbytes = (capacity - self.capacity) * self.bytes_per_token
        check_memory(f"a cache of {capacity:,} tokens", nbytes, self.device)

        def grown(old: Tensor) -> Tensor:
            new = zeros(old, len(old), capacity, old.shape[2])
            new[:, : self.capacity] = old[:, : self.capacity]
            return new

        for layer, (keys, values) in self.layers.items():  # one at a time, to need little room
            self.layers[layer] = grown(keys), grown(values)
        self.versions = grown(self.versions[None, :, None]).flatten()
        self.capacity = capacity


@dataclass(eq=False)
class GatheredKV:
    """Gathered keys and values that are kept for the next step, which gathers only what changed.

    Gathering every row anew would make a decode step with a long context 1.4 times as slow.
    """

    versions: Tensor  # [B, S]: of the slot that each column holds a copy of; -1 for none
    seqs: list[Seq] = field(default_factory=list)  # by row, in the last pass
    layers: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)  # each [B, Hkv, S, D]


class PagedCache:
    """Some sequences of a pool, as the rows of a cache. Their pages are already allocated."""

    def __init__(self, pool: KVPool, seqs: Sequence[Seq], lengths: list[int]) -> None:
        self.pool, self.seqs, self.lengths = pool, seqs, lengths

    def slots_for(
        self, rows: Sequence[int], positions: Tensor, gathered: GatheredKV | None = None
    ) -> "Slots":
        return Slots(self, rows, positions, gathered)

    def check_span(self, row: int, positions: Sequence[int]) -> None:
        held, table = self.lengths[row], self.seqs[row].page_table
        is_run = list(positions) == list(range(positions[0], positions[0] + len(positions)))
        if not (is_run and 0 <= positions[0] <= held):
            raise ValueError(
                f"row {row} holds {held} tokens, so positions {positions} would leave a hole"
            )
        if positions[-1] >= len(table) * self.pool.pages.page_size:
            raise ValueError(f"the cache is full: row {row} has no slot for {positions[-1]}")


class Slots:
    """The slot mapping of one forward pass, for all its layers. A model gets it as `cache`."""

    key_positions: Tensor | None = None  # with a window, [B, S]: each key's token, or -1 for none

    def __init__(
        self,
        cache: PagedCache,
        rows: Sequence[int],
        positions: Tensor,
        gathered: GatheredKV | None,
    ) -> None:
        self.cache, self.rows, self.positions = cache, list(rows), positions
        if positions.ndim != 2 or len(positions) != len(rows):
            shape = list(positions.shape)
            raise ValueError(f"positions has shape {shape}; the cache has {len(rows)} rows")
        pool, given, device = cache.pool, positions.tolist(), positions.device
        self.seqs, self.new_lengths = [cache.seqs[row] for row in rows], list(cache.lengths)
        size, targets = pool.pages.page_size, []
        for row, seq, own in zip(rows, self.seqs, given, strict=True):
            if real := [position for position in own if position >= 0]:  # a pad is never stored
                cache.check_span(row, real)
                self.new_lengths[row] = real[-1] + 1
                targets += [seq.page_table[p // size] * size + p % size for p in real]
        self._targets = torch.tensor(targets, dtype=torch.long, device="cpu")
        pool.mark_written(self._targets)
        self._targets = self._targets.to(device)
        self._real: Tensor | None = None  # with pads: which of the B * T tokens are stored
        if len(targets) < positions.numel():
            self._real = positions.new_tensor([n for n, p in enumerate(chain(*given)) if p >= 0])
        self._written: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # layer -> k, positions

        S = max(max(map(max, given)), 0) + 1
        self._contiguous = self._adjacent_slots(S)
        self._gathered = None if self._contiguous else gathered
        if not self._contiguous:
            slots = self._ring_slots(S) if self.seqs[0].window else self._row_slots(S)
            self.shape, self._sources = slots.shape, slots.flatten().to(device)
            if gathered:
                now, held = pool.versions[slots], gathered.versions[: len(rows), : slots.shape[1]]
                changed = (now != held).nonzero(as_tuple=True)
                self._changed = [index.to(device) for index in (*changed, slots[changed])]
                held.copy_(now)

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
            if self._gathered:
                self._gathered.layers.pop(layer, None)
            return self.cache.slots_for(self.rows, positions).update(layer, k, v, positions)
        keys, values = self.write(layer, k, v)
        self.cache.lengths = self.new_lengths
        return keys, values

    def write(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        stores = self.cache.pool.layer(layer, k, v)
        for store, new in zip(stores, (k, v), strict=True):
            new = new.transpose(0, 1).flatten(1, 2)  # [Hkv, B * T, D]
            new = new if self._real is None else new.index_select(1, self._real)
            store.index_copy_(1, self._targets, new)
        keys, values = self._read(layer, stores)
        return keys, values

    def _read(self, layer: int, stores: tuple[Tensor, Tensor]) -> list[Tensor]:
        if self._contiguous:  # one row in adjacent pages needs no copy
            return [store[None, :, self._contiguous] for store in stores]
        (B, S), gathered = self.shape, self._gathered
        if gathered and layer in gathered.layers:
            rows, columns, slots = self._changed
            for kept, store in zip(gathered.layers[layer], stores, strict=True):
                kept[rows, :, columns] = store.index_select(1, slots).transpose(0, 1)
            return [kept[:B, :, :S] for kept in gathered.layers[layer]]
        fresh = [
            store.index_select(1, self._sources).unflatten(1, (B, S)).transpose(0, 1)
            for store in stores
        ]
        if gathered:
            height, width = gathered.versions.shape
            made = tuple(zeros(x, height, x.shape[1], width, x.shape[3]) for x in fresh)
            for kept, x in zip(made, fresh, strict=True):
                kept[:B, :, :S] = x
            gathered.layers[layer] = made
        return fresh

    def _adjacent_slots(self, S: int) -> slice | None:
        size = self.cache.pool.pages.page_size
        table = self.seqs[0].page_table[: pages_needed(S, size)]
        if len(self.seqs) > 1 or self.seqs[0].window or not table:
            return None
        is_run = table == list(range(table[0], table[0] + len(table)))
        return slice(table[0] * size, table[0] * size + S) if is_run else None

    def _row_slots(self, S: int) -> Tensor:
        """[B, S]. Attention gives weight 0 to the columns past a row's end, but 0 * NaN is NaN. So
        they repeat the row's own first slot, where no other request can have left one."""
        pool = self.cache.pool
        P = pages_needed(S, pool.pages.page_size)
        tables = [page for seq in self.seqs for page in (seq.page_table[:P] + [0] * P)[:P]]
        slots = pool.slots(tables, range(len(tables) * pool.pages.page_size))
        slots = slots.view(len(self.seqs), -1)[:, :S]
        ends = slots.new_tensor([[self.new_lengths[row]] for row in self.rows])
        return slots.where(torch.arange(S, device="cpu") < ends, slots[:, :1])

    def _ring_slots(self, S: int) -> Tensor:
        """With a window: the sinks, and then a ring, in which a step changes only one column."""
        size, T = self.cache.pool.pages.page_size, self.positions.shape[1]
        ring = (self.seqs[0].window or 0) + T - 1  # the keys that T tokens see between them
        S = min(S, max(seq.sinks for seq in self.seqs) + ring)
        keys, slots = [], []
        for row, seq in zip(self.rows, self.seqs, strict=True):
            end, table = self.new_lengths[row], seq.page_table
            used = range(min(end, seq.sinks + ring, S))
            own = [c if c < seq.sinks else c + (end - 1 - c) // ring * ring for c in used]
            own = [p if table[p // size] >= 0 else -1 for p in own] + [-1] * (S - len(own))
            spare = max(own)  # as in `_row_slots`
            own_slots = [spare if p < 0 else p for p in own]
            slots.append([table[p // size] * size + p % size if p >= 0 else 0 for p in own_slots])
            keys.append(own)
        self.key_positions = self.positions.new_tensor(keys)
        return torch.tensor(slots, device="cpu")
