"""A key/value cache in fixed-size pages that rows take, share and give back (chapter 8).

A row's page table lists its pages in order, so a token's slot is still its position: the table
only says where that slot lives. Shapes are as in `cache.py`, with P pages per row.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..cache import Allocate, BaseCache, Keys, Slots, count_tokens, zeros


def pages_needed(tokens: int, page_size: int) -> int:
    return (tokens + page_size - 1) // page_size


def locate(table: Tensor, positions: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Where positions [B, T] live, given page tables [B, P]: their pages and places in them."""
    return table.gather(1, positions // page_size), positions % page_size


def gather_pages(store: Tensor, table: Tensor) -> Tensor:
    """From pages [pages, page_size, Hkv, D], each row's slots in order: [B, Hkv, S, D]."""
    pages = store.index_select(0, table.flatten())
    return pages.view(len(table), -1, *store.shape[2:]).transpose(1, 2)


def page_names(ids: Sequence[int], page_size: int, name: bytes = b"") -> list[bytes]:
    """A name for each full page. Keys depend on all earlier tokens, so the name does too.

    `name` is that of the page before these ids, if they are not the start of the text.
    """
    names = []
    for end in range(page_size, len(ids) + 1, page_size):
        name = hashlib.sha256(name + repr(list(ids[end - page_size : end])).encode()).digest()
        names.append(name)
    return names


class PagePool:
    """The pages, and who uses them. With no `limit`, it doubles whenever it runs out."""

    def __init__(
        self, page_size: int, limit: int | None = None, allocate: Allocate = zeros
    ) -> None:
        self.page_size, self.limit, self._allocate = page_size, limit, allocate
        self.users: list[int] = []  # by page: how many rows hold it
        # Next to be reused first. A free page keeps its name until then, and can still be found.
        self.free: OrderedDict[int, None] = OrderedDict()
        # By layer, [pages, page_size, 2 * Hkv, D]: keys, then values, to write and gather as one.
        self.stores: dict[int, Tensor] = {}
        self._page_of: dict[bytes, int] = {}  # of the pages with one name, the first to get it
        self._name_of: dict[int, bytes] = {}
        self._add_pages(limit or 0)

    def reserve(self, ids: Sequence[int]) -> tuple[list[int], int] | None:
        """A page table for these ids and how many of them it already holds, or None if no room."""
        table, name, size = [], b"", self.page_size
        # The last token is always run again, for its logits, and must not write to a shared page.
        for end in range(size, len(ids), size):
            [name] = page_names(ids[end - size : end], size, name)
            if name not in self._page_of:
                break
            table.append(self._page_of[name])
        held = len(table) * self.page_size
        wanted = pages_needed(len(ids) - held, self.page_size)
        if not self._has_room(wanted + sum(page in self.free for page in table)):
            return None
        for page in table:
            self.free.pop(page, None)
            self.users[page] += 1
        self.extend(table, len(ids))
        return table, held

    def extend(self, table: list[int], tokens: int) -> bool:
        """Add pages to a table until it covers this many tokens. False if there is no room."""
        wanted = pages_needed(tokens, self.page_size) - len(table)
        if not self._has_room(wanted):
            return False
        if wanted > len(self.free):
            self._add_pages(max(wanted, len(self.users)))
        for _ in range(wanted):
            page, _ = self.free.popitem(last=False)
            self.unpublish([page])
            self.users[page] = 1
            table.append(page)
        return True

    def copy(self, pages: Sequence[int]) -> list[int]:
        """New pages with the same content as these."""
        copies: list[int] = []
        if not self.extend(copies, len(pages) * self.page_size):
            raise ValueError(f"the pool is full: no room to copy {len(pages)} pages")
        self.copy_into(copies, pages)
        return copies

    def copy_into(self, targets: Sequence[int], pages: Sequence[int]) -> None:
        for layer, old in list(self.stores.items()):
            store = self.store(layer, old[0])
            store[list(targets)] = store[list(pages)]

    def publish(self, table: Sequence[int], ids: Sequence[int]) -> None:
        """Let other rows find the pages that these ids, now computed, have filled."""
        first = min(len(table), len(ids) // self.page_size)
        while first and table[first - 1] not in self._name_of:  # earlier pages have their names
            first -= 1
        before = self._name_of[table[first - 1]] if first else b""
        names = page_names(ids[first * self.page_size :], self.page_size, before)
        for page, name in zip(table[first:], names, strict=False):
            self._name_of[page] = name
            self._page_of.setdefault(name, page)

    def unpublish(self, pages: Iterable[int]) -> None:
        for page in pages:
            if self._can_be_found(page):
                del self._page_of[self._name_of[page]]
            self._name_of.pop(page, None)

    def is_shared(self, page: int) -> bool:
        """Whether another row holds this page, or it has a name that says what is in it."""
        return self.users[page] > 1 or page in self._name_of

    def release(self, table: Sequence[int]) -> None:
        for page in reversed(table):  # so a prompt's first pages, the most shared, last longest
            self.users[page] -= 1
            if self.users[page] == 0:
                self.free[page] = None
                self.free.move_to_end(page, last=self._can_be_found(page))

    def store(self, layer: int, like: Tensor) -> Tensor:
        """A layer's pages, allocated or enlarged to match the pool."""
        old = self.stores.get(layer)
        if old is None or len(old) < len(self.users):
            new = self._allocate(like, (len(self.users), self.page_size, *like.shape[1:]))
            if old is not None:
                new[: len(old)] = old
            self.stores[layer] = new
        return self.stores[layer]

    def _can_be_found(self, page: int) -> bool:
        return page in self._name_of and self._page_of.get(self._name_of[page]) == page

    def _has_room(self, pages: int) -> bool:
        return self.limit is None or pages <= len(self.free)

    def _add_pages(self, count: int) -> None:
        for page in reversed(range(len(self.users), len(self.users) + count)):
            self.free[page] = None
            self.free.move_to_end(page, last=False)
        self.users += [0] * count


class PagedCache(BaseCache):
    """Some rows of a pool, as a cache. Making one copies no keys and takes no pages."""

    def __init__(
        self, pool: PagePool, tables: Sequence[Sequence[int]], lengths: Sequence[int]
    ) -> None:
        self.pool, self.lengths = pool, list(lengths)
        self.tables = [list(table) for table in tables]

    def slots_for(self, rows: Sequence[int], positions: Tensor) -> "PagedSlots":
        return PagedSlots(self, rows, positions)

    def make_room(self, row: int, tokens: int) -> None:
        if not self.pool.extend(self.tables[row], tokens):
            raise ValueError(f"the pool is full: row {row} needs room for {tokens} tokens")

    def select(self, rows: Iterable[int]) -> "PagedCache":
        rows = self.check_rows(rows)
        tables = self._copy_each([self.tables[row] for row in rows])
        return PagedCache(self.pool, tables, [self.lengths[row] for row in rows])

    def _reorder(self, rows: list[int]) -> None:
        """A row that moves takes its table along. Only a row that is named again is copied."""
        heirs = {row: place for place, row in enumerate(rows)}  # who gets each old table
        twins = [place for place, row in enumerate(rows) if heirs[row] != place]
        tables = [self.tables[row] for row in rows]
        for place, table in zip(twins, self._copy_each([tables[p] for p in twins]), strict=True):
            tables[place] = table
        for row, table in enumerate(self.tables):
            if row not in heirs:
                self.pool.release(table)
        self.tables, self.lengths = tables, [self.lengths[row] for row in rows]

    def rewind(self, lengths: int | Sequence[int]) -> None:
        """A row gives back the pages past its end, and will not write to a page that others use."""
        super().rewind(lengths)
        for table, length in zip(self.tables, self.lengths, strict=True):
            full, used = length // self.pool.page_size, pages_needed(length, self.pool.page_size)
            self.pool.release(table[used:])
            del table[used:]
            if used > full and self.pool.is_shared(table[full]):
                shared, table[full:] = table[full:], self.pool.copy(table[full:])
                self.pool.release(shared)

    def read(self, row: int, start: int) -> Keys:
        """A copy of what a row holds from position `start` on."""
        size, found = self.pool.page_size, {}
        pages = self.tables[row][start // size : pages_needed(self.lengths[row], size)]
        for layer, store in self.pool.stores.items():
            slots = store[pages].flatten(0, 1)[start % size :][: self.lengths[row] - start]
            k, v = slots.transpose(0, 1).chunk(2)
            found[layer] = k, v
        return found

    def extend(self, row: int, pieces: Sequence[Keys]) -> None:
        """Add keys that were computed elsewhere to the end of a row."""
        start, device = self.lengths[row], next(iter(pieces[0].values()))[0].device
        positions = torch.arange(start, start + sum(map(count_tokens, pieces)), device=device)
        slots = self.slots_for([row], positions[None])
        for layer in pieces[0]:
            ks, vs = zip(*(piece[layer] for piece in pieces), strict=True)
            slots.put(layer, torch.cat(ks, 1)[None], torch.cat(vs, 1)[None])
        self.lengths = slots.new_lengths

    def _copy_each(self, tables: list[list[int]]) -> list[list[int]]:
        """All in one request, so that a pool with too little room is left as it was."""
        copies = iter(self.pool.copy([page for table in tables for page in table]))
        return [[next(copies) for _ in table] for table in tables]


class PagedSlots(Slots):
    """A forward pass on a `PagedCache`. `update` returns a copy, gathered from the pages."""

    def __init__(self, cache: PagedCache, rows: Sequence[int], positions: Tensor) -> None:
        super().__init__(cache, rows, positions)
        self._pool, size = cache.pool, cache.pool.page_size
        width, tables = pages_needed(self.end, size), []
        for row in self.rows:
            cache.make_room(row, self.new_lengths[row])
            # A short table is filled with page 0: it lies past the row's end, where no query looks.
            tables.append([*cache.tables[row], *[0] * width][:width])
        self._table = torch.tensor(tables, device=positions.device)
        pages, places = locate(self._table, positions.clamp(min=0), size)
        self._real = positions.flatten() >= 0
        self._places = (pages * size + places).flatten()[self._real]

    def put(self, layer: int, k: Tensor, v: Tensor) -> Tensor:
        """Store k and v [B, Hkv, T, D]. Returns all of the layer's pages."""
        new = torch.cat([k, v], 1).transpose(1, 2).flatten(0, 1)  # [B * T, 2 * Hkv, D]
        store = self._pool.store(layer, new)
        store.flatten(0, 1).index_copy_(0, self._places, new[self._real] if self.has_pads else new)
        return store

    def write(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        store = self.put(layer, k, v)
        keys, values = gather_pages(store, self._table).narrow(2, 0, self.end).chunk(2, 1)
        return keys, values
