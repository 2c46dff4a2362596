"""Keys that outlive a call, so that a chat's next turn computes only what is new (chapter 10).

A text is kept in blocks, which are named as chapter 8 names pages: by their own ids and all those
before. So texts that start alike share blocks. `reuse.py` says how the loops use this.

No block and no table of blocks is ever changed. A new table takes the old one's place in a single
assignment, so neither another thread nor Ctrl-C can find a change half made, and there is no lock.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .cache import Keys, count_tokens
from .checks import check_int, warn
from .engine.pages import page_names
from .memory import check_memory
from .models.fingerprint import Fingerprint
from .text.tokenising import common_length

BLOCK = 32  # tokens. Larger blocks are quicker to copy, and smaller ones repeat less at a fork.


@dataclass(frozen=True, eq=False)
class Block:
    before: bytes  # the name of the block that it follows; empty at the start of a text
    ids: list[int]  # `BLOCK` of them, or fewer at the end of a text
    keys: Keys


Table = dict[bytes, Block]  # by name


class PromptCache:
    """Pass the same one as `prompt_cache=` to many calls. Results are as they are without it.

    It keeps the keys of prompts and replies, and drops the least recently used to stay within
    `cache_tokens`. It serves one model at a time, and starts afresh when that changes.
    """

    def __init__(self, cache_tokens: int = 16384) -> None:
        self._cache_tokens = check_int("cache_tokens", cache_tokens, 1)
        # The model that made the keys, and the blocks, with the next to be dropped first.
        self._state: tuple[Fingerprint | None, Table] = None, {}

    @property
    def cache_tokens(self) -> int:
        return self._cache_tokens

    @property
    def tokens(self) -> int:
        """How many tokens it holds now."""
        return _tokens(self._state[1])

    @property
    def nbytes(self) -> int:
        """The memory that their keys and values take."""
        return sum(_nbytes(block.keys) for block in self._state[1].values())

    def clear(self) -> None:
        """Drop all keys, and let go of the model."""
        self._state = None, {}

    def __repr__(self) -> str:
        return f"<PromptCache with {self.tokens:,} of {self.cache_tokens:,} tokens>"

    def open(self, fingerprint: Fingerprint) -> object:
        held = self._state[0]
        if held is not None and not held.difference(fingerprint):
            return held
        self._state = fingerprint, {}
        return fingerprint

    def find(self, ticket: object, ids: Sequence[int], start: int) -> list[Keys]:
        fingerprint, table = self._state
        if ticket is not fingerprint:
            return []
        path, length = _longest_start(table, list(ids))
        self._use(ticket, path)
        return [
            _cut(block.keys, max(start - at, 0), length - at)
            for at, block in zip(range(0, length, BLOCK), path.values(), strict=True)
            if max(start, at) < min(at + BLOCK, length)
        ]

    def add(self, ticket: object, ids: Sequence[int], read: Callable[[int], Keys]) -> None:
        fingerprint, table = self._state
        if ticket is not fingerprint:
            return
        ids = list(ids[: self.cache_tokens])
        path, length = _longest_start(table, ids)
        if length < len(ids):
            path = dict(list(path.items())[: length // BLOCK])  # a part of a block is made anew
            start = len(path) * BLOCK
            if keys := read(start):  # a model may never have used its cache
                path |= _new_blocks(next(reversed(path), b""), ids[start:], keys)
        self._use(ticket, path)

    def _use(self, ticket: object, path: Table) -> None:
        """Make a text's blocks the most recently used, and drop others until all fit."""
        state = fingerprint, old = self._state
        if ticket is not fingerprint or not path:
            return
        new = [block for name, block in path.items() if name not in old]
        table = {
            name: block
            for name, block in old.items()
            if name not in path and not (new and _starts(block, new[0]))
        }
        table |= reversed(path.items())  # so a text's end is dropped before its start
        excess = _tokens(table) - self.cache_tokens
        for name in list(table):
            if excess <= 0:
                break
            excess -= len(table.pop(name).ids)
        if self._state is state:
            self._state = fingerprint, table
        else:  # another thread got in first
            self._use(ticket, path)

    def check_integrity(self) -> None:
        """Raise an error if any of the rules that this file relies on is broken."""
        table, later = self._state[1], {b"": BLOCK}
        if _tokens(table) > self.cache_tokens:
            raise RuntimeError(f"{self!r} is over its size")
        for name, block in reversed(table.items()):
            size, tensors = len(block.ids), [x for pair in block.keys.values() for x in pair]
            for holds, fault in (
                (name == _name(block.before, block.ids), "has the wrong name"),
                (later.get(block.before) == BLOCK, "could outlive the block before it"),
                ({x.shape[1] for x in tensors} == {size}, "has keys for other tokens"),
                (all(x.untyped_storage().nbytes() == x.nbytes for x in tensors), "is a view"),
            ):
                if not holds:
                    raise RuntimeError(f"the block of ids {block.ids} {fault}")
            later[name] = size


def _longest_start(table: Table, ids: list[int]) -> tuple[Table, int]:
    """The blocks that hold the longest start of these ids, in order, and that start's length."""
    path, last = {}, b""
    for name in page_names(ids, BLOCK):
        if name not in table:
            break
        path[name], last = table[name], name
    length = len(path) * BLOCK
    rest = ids[length : length + BLOCK]
    # One more block may agree in part. Of those that agree as far, the shortest will do.
    agreements = [
        (common_length(block.ids, rest), -len(block.ids), name)
        for name, block in table.items()
        if block.before == last and block.ids[:1] == rest[:1]
    ]
    if agreements:
        more, _, name = max(agreements)
        path[name], length = table[name], length + more
    return path, length


def _new_blocks(before: bytes, ids: list[int], keys: Keys) -> Table:
    """Copies of the keys of these ids, which follow the block named `before`."""
    try:
        device = next(iter(keys.values()))[0].device
        check_memory("prompt_cache", _nbytes(keys), device, "this text is not kept")
    except MemoryError as error:  # the call's own result is still good
        warn(str(error))
        return {}
    blocks = {}
    for at in range(0, len(ids), BLOCK):
        part = ids[at : at + BLOCK]
        views = _cut(keys, at, at + len(part))
        block = Block(before, part, {n: (_copy(k), _copy(v)) for n, (k, v) in views.items()})
        blocks[before := _name(before, part)] = block
    return blocks


def _name(before: bytes, ids: list[int]) -> bytes:
    return page_names(ids, len(ids), before)[0]


def _starts(block: Block, other: Block) -> bool:
    """Whether `other` holds all that `block` does."""
    return block.before == other.before and block.ids == other.ids[: len(block.ids)]


def _cut(keys: Keys, start: int, stop: int) -> Keys:
    if start == 0 and stop >= count_tokens(keys):
        return keys
    return {layer: (k[:, start:stop], v[:, start:stop]) for layer, (k, v) in keys.items()}


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _tokens(table: Table) -> int:
    return sum(len(block.ids) for block in table.values())


def _nbytes(keys: Keys) -> int:
    return sum(k.nbytes + v.nbytes for k, v in keys.values())
