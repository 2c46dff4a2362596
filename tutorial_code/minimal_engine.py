"""The serving engine that chapter 8 builds and chapter 16 loads. This file needs only torch.

It decodes greedily and takes no shortcut for speed. `scheduler.py` is the library's own.
Shapes are as in `minimal.py`, with P pages in a page table.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

Model = Callable[..., Tensor]  # (ids [B, T], positions [B, T], cache) -> logits [B, 1, V]


class Pool:
    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.users = [0] * pages  # by page: how many page tables list it
        # layer -> its keys and its values, each [pages, page_size, Hkv, D]
        self.stores: dict[int, tuple[Tensor, Tensor]] = {}


def release(pool: Pool, page_table: list[int]) -> None:
    """Give back all of a page table's pages, and leave it empty."""
    while page_table:
        pool.users[page_table.pop()] -= 1


def extend(pool: Pool, page_table: list[int], tokens: int) -> bool:
    """Add pages to a page table until it covers this many tokens. False if there is no room."""
    wanted = (tokens + pool.page_size - 1) // pool.page_size - len(page_table)
    if wanted <= 0:
        return True
    free = [page for page, users in enumerate(pool.users) if users == 0]
    if wanted > len(free):
        return False
    for page in free[:wanted]:
        pool.users[page] = 1
        page_table.append(page)
    return True


class PagedCache:
    def __init__(self, pool: Pool, page_tables: Tensor) -> None:
        self.pool, self.page_tables = pool, page_tables  # [B, P]

    def update(self, layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        pool, (_, Hkv, _, D) = self.pool, k.shape
        if layer not in pool.stores:
            shape = len(pool.users), pool.page_size, Hkv, D
            pool.stores[layer] = k.new_zeros(shape), v.new_zeros(shape)
        pages = self.page_tables.gather(1, positions // pool.page_size)  # [B, T]
        offsets, S = positions % pool.page_size, int(positions.max()) + 1

        def write_and_read(store: Tensor, new: Tensor) -> Tensor:
            store[pages, offsets] = new.transpose(1, 2)  # [B, T, Hkv, D]
            return store[self.page_tables].flatten(1, 2)[:, :S].transpose(1, 2)

        keys, values = pool.stores[layer]
        return write_and_read(keys, k), write_and_read(values, v)


@dataclass(eq=False)  # so that two requests with the same ids are still two
class Request:
    ids: list[int]  # the prompt, and then the new tokens
    max_length: int  # of the two together
    stop_id: int | None = None
    page_table: list[int] = field(default_factory=list)
    held: int = 0  # how many of its tokens have their keys in its pages


@torch.no_grad()
def run(model: Model, pool: Pool, requests: list[Request], T: int) -> Tensor:
    """Give the model the next T tokens of each request. Returns the last logits, [B, V]."""
    ids = torch.tensor([r.ids[r.held : r.held + T] for r in requests])
    positions = torch.tensor([range(r.held, r.held + T) for r in requests])
    P = max(len(r.page_table) for r in requests)
    page_tables = torch.tensor([r.page_table + [0] * (P - len(r.page_table)) for r in requests])
    logits = model(ids, positions, PagedCache(pool, page_tables))
    for request in requests:
        request.held += T
    return logits[:, -1]


def admit(
    model: Model, pool: Pool, running: list[Request], waiting: deque[Request], seats: int
) -> None:
    while waiting and len(running) < seats:
        if not extend(pool, waiting[0].page_table, len(waiting[0].ids)):
            return  # nobody jumps the queue
        running.append(request := waiting.popleft())
        if len(request.ids) > 1:
            run(model, pool, [request], len(request.ids) - 1)


def decode(model: Model, pool: Pool, requests: list[Request]) -> list[Request]:
    finished = []
    tokens = run(model, pool, requests, 1).argmax(-1).tolist()
    for request, token in zip(requests, tokens, strict=True):
        request.ids.append(token)
        if token == request.stop_id or len(request.ids) == request.max_length:
            release(pool, request.page_table)
            finished.append(request)
    return finished


def grow(pool: Pool, running: list[Request]) -> None:
    """Give each request a slot for its newest token."""
    for request in running:
        if not extend(pool, request.page_table, len(request.ids)):
            raise MemoryError("a running request needs a page, and none is free")


def step(
    model: Model, pool: Pool, running: list[Request], waiting: deque[Request], seats: int
) -> None:
    grow(pool, running)  # first, so that no newcomer takes a page that they need
    admit(model, pool, running, waiting, seats)
    if not running:
        raise MemoryError("the next prompt does not fit, even in the empty pool")
    for request in decode(model, pool, running):
        running.remove(request)


def admit_in_chunks(
    model: Model,
    pool: Pool,
    running: list[Request],
    waiting: deque[Request],
    seats: int,
    budget: int,
) -> None:
    while waiting and len(running) < seats:
        if not extend(pool, waiting[0].page_table, len(waiting[0].ids)):
            break
        running.append(waiting.popleft())
    for request in running:
        count = min(budget, len(request.ids) - 1 - request.held)
        if count > 0:
            run(model, pool, [request], count)
            budget -= count


def make_room(pool: Pool, running: list[Request], waiting: deque[Request]) -> None:
    for request in list(running):
        while request in running and not extend(pool, request.page_table, len(request.ids)):
            newest = running.pop()  # which may be this very request
            release(pool, newest.page_table)
            newest.held = 0
            waiting.appendleft(newest)
