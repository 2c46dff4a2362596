"""Checks for chapter 8."""

from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tutorial_code import minimal_engine
from tutorial_code.minimal_engine import Pool

from . import briefly
from .checking import Attempt, Checks
from .engines import Engine, compare

check = Checks()


@check.exercise
def extend(attempt: Attempt) -> None:
    for users, old, tokens, size, hint in (
        ([0, 1, 0, 0], [], 5, 2, "Five tokens need two pages of 4, so round up."),
        ([0, 1, 0, 0], [], 8, 2, "Eight tokens fill two pages of 4 exactly."),
        ([1, 1, 0, 0], [1], 9, 3, "`tokens` counts those that the page table covers already."),
        ([1, 1, 1, 1], [2, 0], 8, 2, "It has enough pages, so none needs to be free."),
        ([1, 0, 1, 0], [2, 0], 3, 2, "It has more pages than it needs, so leave it as it is."),
        ([2, 0, 1, 0], [2], 13, None, "It needs 3 more pages, and 2 are free. Take none of them."),
    ):
        pool, table = Pool(len(users), 4), list(old)
        pool.users = list(users)
        try:
            result = attempt(pool, table, tokens)
        finally:
            shown = f"a pool with page_size=4 and users={users}, page_table={old}, tokens={tokens}"
            attempt.last_call = f"{attempt.name}({shown})"
        attempt.expect(result, size is not None, hint=hint)
        if size and size > len(old) == len(table):
            hint = "Add the pages to the list that you were given, with `append`."
        attempt.expect(len(table), size or len(old), what="the page table's length", hint=hint)
        new = table[len(old) :]
        attempt.expect(table[: len(old)], old, what="its start", hint="Add new pages at the end.")
        attempt.require(
            len(set(new)) == len(new) and all(users[page] == 0 for page in new),
            f"it adds the pages {new}. Each must be a free one, and be added only once.",
        )
        attempt.expect(
            pool.users,
            [count + (page in new) for page, count in enumerate(users)],
            what="afterwards pool.users",
            hint="A page that you take has one user, and no other count changes.",
        )


@check.exercise
def PagedCache(attempt: Attempt) -> None:
    pool, twin = Pool(6, 4), Pool(6, 4)
    for page_tables, positions in (
        ([[3, 0]], [[0, 1, 2, 3, 4]]),
        ([[1]], [[0, 1, 2]]),
        ([[3, 0], [1, 5]], [[5, 6], [3, 4]]),
        ([[1, 5], [3, 0]], [[5], [7]]),
    ):
        at, tables = torch.tensor(positions), torch.tensor(page_tables)
        for layer in range(2):
            k, v = torch.randn(2, len(at), 3, at.shape[1], 5)
            cache = attempt(pool, tables.clone())
            attempt.last_call = (
                f"{attempt.name}(a pool with page_size=4, {page_tables})"
                f".update({layer}, k, v, {positions}), where k is {list(k.shape)}"
            )
            got = cache.update(layer, k.clone(), v.clone(), at.clone())
            want = minimal_engine.PagedCache(twin, tables).update(layer, k, v, at)
            attempt.require(
                isinstance(got, tuple | list) and len(got) == 2,
                "it should return a pair: the keys and the values.",
            )
            attempt.require(layer in pool.stores, "keep the keys in pool.stores[layer].")
            attempt.require(
                pool.stores[layer][0] is not pool.stores[layer][1],
                "the keys and the values need a tensor each.",
            )
            for n, word in enumerate(("keys", "values")):
                briefly.expect(
                    attempt,
                    pool.stores[layer][n],
                    twin.stores[layer][n],
                    what=f"the pool's {word}",
                    hint="Make a layer's two tensors only once, and of zeros. Swap T and Hkv with "
                    "`transpose`, not `reshape`. A "
                    "token's page is entry `position // page_size` of its row's page table.",
                )
                briefly.expect(
                    attempt,
                    got[n],
                    want[n],
                    what=f"the returned {word}",
                    hint="Lay each row's pages end to end, cut them to S slots, and transpose.",
                )


@check.exercise
def admit(attempt: Attempt) -> None:
    def case(engine: partial[Engine], seats: int, hint: str) -> None:
        compare(
            attempt, minimal_engine.admit, engine, "model pool running waiting", hint, seats=seats
        )

    case(partial(Engine, 6, [], [5]), 2, "Take pages for all its ids, and read all but the last.")
    case(
        partial(Engine, 9, [(3, 2, 3)], [4, 2, 3]),
        3,
        "Fill every free seat, in the queue's order. Prefill only the newcomers, each by itself.",
    )
    case(partial(Engine, 6, [], [1, 3]), 2, "A prompt of one token needs a page, and no prefill.")
    case(partial(Engine, 6, [(3, 2, 3)], [2]), 1, "No seat is free, so nothing happens.")
    case(
        partial(Engine, 4, [(3, 2, 3)], [5, 2]),
        3,
        "The head of the queue does not fit. It stays there, and nobody passes it.",
    )


@check.exercise
def decode(attempt: Attempt) -> None:
    class Decoding(Engine):
        """Some of its four requests are about to reach their limit, or to write their stop id."""

        def __init__(self, at_limit: tuple[int, ...], at_stop: tuple[int, ...]) -> None:
            super().__init__(12, [(3, 2, 3), (6, 5, 6), (1, 0, 1), (4, 3, 4)])
            for n, request in enumerate(self.running):
                ids = torch.tensor([request.ids])
                token = int(self.model(ids, torch.arange(ids.shape[1])[None]).argmax())
                in_prompt = next((i for i in request.ids if i != token), None)
                request.stop_id = token if n in at_stop else in_prompt
                request.max_length = len(request.ids) + (1 if n in at_limit else 2)
            self.model.calls.clear()

        def __str__(self) -> str:
            ends = [(r.max_length, r.stop_id) for r in self.running]
            return f"{super().__str__()}\n  and their (max_length, stop_id) are {ends}"

    for at_limit, at_stop, hint in (
        ((), (), "Feed each request's last token, all in one call. Only a new token can stop it."),
        ((1, 2), (), "A request is finished once its ids, with the new token, reach max_length."),
        ((3,), (0, 3), "Each request has its own stop id, which is appended too."),
        ((), (1,), "Each request has its own stop id, which is appended too."),
    ):
        engine = partial(Decoding, at_limit, at_stop)
        hint += " Release a finished request's pages and return it, but leave the list as it is."
        compare(attempt, minimal_engine.decode, engine, "model pool running", hint)


class SmallPool:
    """A `Pool` with two layers of random keys and one row in it."""

    def __init__(self, table: list[int]) -> None:
        self.page_size = 4
        self.users = [int(page in table) for page in range(5)]
        self.stores = {n: (torch.randn(5, 4, 1, 2), torch.randn(5, 4, 1, 2)) for n in range(2)}

    def __repr__(self) -> str:
        return f"Pool(page_size={self.page_size}, users={self.users})"

    def extend(self, table: list[int], tokens: int) -> bool:
        """An answer to the first release's `fork` calls this as a method, and is still right."""
        while len(table) * self.page_size < tokens:
            table.append(self.users.index(0))
            self.users[table[-1]] = 1
        return True

    def read(self, table: list[int], tokens: int) -> torch.Tensor:
        """A copy of a row's keys and values, from every layer."""
        stores = [store for pair in self.stores.values() for store in pair]
        return torch.stack([store[table].flatten(0, 1)[:tokens] for store in stores])


@check.exercise
def fork(attempt: Attempt) -> None:
    for pages, held in (([3, 1], 6), ([3, 1], 8), ([2], 3)):
        pool, table, full = SmallPool(pages), list(pages), held // 4
        before = pool.read(table, held)
        new = attempt(pool, table, held=held)
        attempt.require(isinstance(new, list), f"it should return a list of pages, not {new!r}")
        attempt.require(new is not table, "the rows will grow apart, so each needs its own list")
        attempt.expect(table, pages, what="afterwards the old table")
        attempt.expect(len(new), len(pages), what="the number of pages in the new table")
        attempt.expect(
            new[:full], pages[:full], what="the start of the new table", hint="Share full pages."
        )
        attempt.require(
            not set(new[full:]) & set(pages),
            f"page {new[-1]} is partly filled and in both tables, so both rows would write to it",
        )
        attempt.expect(
            pool.users,
            [(page in pages) + (page in new) for page in range(5)],
            what="afterwards pool.users",
            hint="Count each table that holds a page, or it will be freed while still in use.",
        )
        for name, row in (("old", table), ("new", new)):
            attempt.require(
                torch.equal(pool.read(row, held), before),
                f"the {name} row's keys or values are wrong: copy both from the old last page "
                "to the new one, in every layer",
            )
    pool = SmallPool([3, 1])
    pool.users[3] = 2
    attempt(pool, [3, 1], held=6)
    attempt.expect(pool.users[3], 3, what="afterwards pool.users[3]", hint="It was shared already.")


class LargestCopy(TorchFunctionMode):
    """Notes the size of the largest tensor that is made, apart from views of the `stores`."""

    def __init__(self, *stores: torch.Tensor) -> None:
        self.stores = {store.untyped_storage().data_ptr() for store in stores}
        self.size = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.untyped_storage().data_ptr() not in self.stores:
            self.size = max(self.size, result.numel())
        return result


@check.exercise
def attend_in_place(attempt: Attempt) -> None:
    keys, values, q = torch.randn(3, 2, 2), torch.randn(3, 2, 2), torch.tensor([1.0, -2.0])

    def attend(q: torch.Tensor, table: list[int], length: int) -> torch.Tensor:
        k, v = (store[table].flatten(0, 1)[:length] for store in (keys, values))
        return (k @ q / 2**0.5).softmax(-1) @ v

    attempt.expect(
        attempt(q, keys, values, table=[1], length=2),
        attend(q, [1], 2),
        slips={"Divide the scores by the square root of D.": attend(q * 2**0.5, [1], 2)},
    )
    by_page = attend(q, [2], 2) + attend(q, [0], 2)
    one_softmax = "One softmax covers all the pages: divide by the sum of the weights at the end."
    attempt.expect(
        attempt(q, keys, values, table=[2, 0], length=4),
        attend(q, [2, 0], 4),
        hint="Rescale both sums when the largest score rises. Here the last page is full.",
        slips={one_softmax: by_page, f"Pages do not count equally. {one_softmax}": by_page / 2},
    )
    attempt.expect(
        attempt(q, keys, values, table=[2, 0], length=3),
        attend(q, [2, 0], 3),
        slips={"The last page is not full. Skip its unused slots.": attend(q, [2, 0], 4)},
    )
    for table in ([0, 1, 2], [2, 1, 0]):
        attempt.expect(
            attempt(q * 500, keys, values, table=table, length=6),
            attend(q * 500, table, 6),
            hint="Subtract the largest score so far before exp, and rescale when it rises.",
        )
    keys, q = keys.abs() + 1, torch.full((2,), -500.0)
    attempt.expect(
        attempt(q, keys, values, table=[1, 0], length=4),
        attend(q, [1, 0], 4),
        hint="Here every score is far below 0. Start the largest score at minus infinity.",
    )
    keys, values, q = torch.randn(3, 4, 8), torch.randn(3, 4, 8), torch.randn(8)
    with LargestCopy(keys, values) as largest:
        attempt(q, keys, values, table=[2, 0, 1], length=12)
    attempt.require(
        largest.size <= keys[0].numel(),
        "That copies several pages into one tensor. Read one page at a time, where it lies.",
    )
