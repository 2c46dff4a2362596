"""The cache of `generate`: one `KVCache` for each group of rows that are about as long.

In a single `KVCache` every row has as many slots as the longest one, so one long prompt would
cost each short row its memory. Most batches make one group. A group also grows as it fills up,
so memory follows the tokens that are made, and not the most that could be.

A row number here is a place in the whole batch. An index is a place within one group.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy

from torch import Tensor

from .cache import Allocate, BaseCache, Keys, KVCache, Slots, count_tokens, fill_gaps

Home = tuple[KVCache, int]  # the group that holds a row, and the row's index in that group


class GroupedCache(BaseCache):
    """`Runner.new_cache` makes one.

    Args:
        groups: which rows share a `KVCache`.
        lengths: by row, how many tokens to make room for at the start.
        limit: no row will be longer than this.
        check_memory: raises if a cache of so many more tokens would not fit.
        allocate: makes the tensors.
    """

    def __init__(
        self,
        groups: list[list[int]],
        lengths: Sequence[int],
        limit: int,
        check_memory: Callable[[int], None],
        allocate: Allocate,
    ) -> None:
        self._limit, self._check_memory = limit, check_memory
        homes: dict[int, Home] = {}
        for rows in groups:
            capacity = self._with_spare(max(lengths[row] for row in rows))
            group = KVCache(len(rows), capacity, allocate=allocate)
            homes |= {row: (group, index) for index, row in enumerate(rows)}
        self._homes = [homes[row] for row in range(len(lengths))]
        check_memory(sum(group.capacity for group, _ in self._homes))

    @property
    def lengths(self) -> list[int]:
        return [group.lengths[index] for group, index in self._homes]

    @lengths.setter
    def lengths(self, lengths: list[int]) -> None:
        for (group, index), length in zip(self._homes, lengths, strict=True):
            group.lengths[index] = length

    def groups(self) -> list[list[int]]:
        return list(self._members().values())

    def slots_for(self, rows: Sequence[int], positions: Tensor) -> Slots:
        groups, indices = zip(*(self._homes[row] for row in rows), strict=True)
        if len(set(groups)) > 1:
            raise ValueError(f"rows {list(rows)} are not all in one of the groups {self.groups()}")
        group, _ = self.make_room(rows[0], int(positions.max()) + 1)
        return group.slots_for(indices, positions)

    def make_room(self, row: int, tokens: int) -> Home:
        """Grow a row's group, if it has too few slots for so many tokens, as far as the limit."""
        group, index = self._homes[row]
        if tokens > group.capacity:
            capacity = self._with_spare(tokens)
            self._check_memory(len(group.lengths) * (capacity - group.capacity))
            group.grow(capacity)
        return group, index

    def select(self, rows: Iterable[int]) -> "GroupedCache":
        homes, taken = self._rehouse(self.check_rows(rows))
        copies = {group: group.select(indices) for group, indices in taken.items()}
        result = copy(self)
        result._homes = [(copies[group], index) for group, index in homes]
        return result

    def _reorder(self, rows: list[int]) -> None:
        if len(rows) > len(self._homes):
            self._check_memory(sum(self._homes[row][0].capacity for row in rows))
        self._homes, taken = self._rehouse(rows)
        for group, indices in taken.items():
            group.reorder(indices)

    def drop(self, rows: Iterable[int]) -> list[int]:
        # Not by way of `reorder`: a group moves fewest rows if it fills its own gaps.
        dropped = set(self.check_rows(rows))
        for group, members in self._members().items():
            kept = group.drop(index for index, row in enumerate(members) if row in dropped)
            for new, old in enumerate(kept):
                self._homes[members[old]] = group, new
        order = fill_gaps([row not in dropped for row in range(len(self._homes))])
        self._homes = [self._homes[row] for row in order]
        return order

    def copy_from(self, source: "GroupedCache", rows: Sequence[int]) -> None:
        """Make each row i a copy of row `rows[i]` of another cache."""
        for (group, index), row in zip(self._homes, rows, strict=True):
            source_group, source_index = source._homes[row]
            group.grow(source_group.lengths[source_index])  # the caller may rewind it afterwards
            group.copy_row(index, source_group, source_index)

    def read(self, row: int, start: int) -> Keys:
        group, index = self._homes[row]
        return group.read(index, start)

    def extend(self, row: int, pieces: Sequence[Keys]) -> None:
        group, index = self._homes[row]
        group.grow(group.lengths[index] + sum(map(count_tokens, pieces)))
        group.extend(index, pieces)

    def _with_spare(self, tokens: int) -> int:
        """Growing copies all that a group holds, so take enough room to make it rare."""
        return min(tokens + max(tokens // 2, 64), self._limit)

    def _members(self) -> dict[KVCache, list[int]]:
        """Each group's rows, in the order in which it holds them."""
        members: dict[KVCache, list[int]] = {}
        for row, (group, _) in sorted(enumerate(self._homes), key=lambda pair: pair[1][1]):
            members.setdefault(group, []).append(row)
        return members

    def _rehouse(self, rows: list[int]) -> tuple[list[Home], dict[KVCache, list[int]]]:
        """The homes of a batch of these rows, and for each group the old indices that it takes."""
        homes: list[Home] = []
        taken: dict[KVCache, list[int]] = {}
        for row in rows:
            group, index = self._homes[row]
            indices = taken.setdefault(group, [])
            homes.append((group, len(indices)))
            indices.append(index)
        return homes, taken
