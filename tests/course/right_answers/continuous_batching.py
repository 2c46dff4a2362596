"""Right answers to chapter 8, in another style than the course's."""

import math

import torch

from tutorial_code import minimal_engine


def my_extend(pool, page_table, tokens):
    missing = math.ceil(tokens / pool.page_size) - len(page_table)
    if missing > pool.users.count(0):
        return False
    while len(page_table) * pool.page_size < tokens:
        page = max(n for n, users in enumerate(pool.users) if not users)  # from the other end
        pool.users[page] += 1
        page_table += [page]
    return True


class MyPagedCache:
    def __init__(self, pool, page_tables):
        self.pool, self.page_tables = pool, page_tables

    def update(self, layer, k, v, positions):
        size = self.pool.page_size
        if layer not in self.pool.stores:
            shape = (len(self.pool.users), size, k.shape[1], k.shape[3])
            self.pool.stores[layer] = [torch.zeros(shape), torch.zeros(shape)]
        result = []
        for store, new in zip(self.pool.stores[layer], (k, v), strict=True):
            for b, row in enumerate(positions.tolist()):
                for t, position in enumerate(row):
                    store[self.page_tables[b, position // size], position % size] = new[b, :, t]
            rows = [torch.cat([store[page] for page in pages]) for pages in self.page_tables]
            result.append(torch.stack(rows).permute(0, 2, 1, 3)[:, :, : positions.max() + 1])
        return result


def my_admit(model, pool, running, waiting, seats):
    for _ in range(min(len(waiting), seats - len(running))):
        request = waiting.popleft()
        if not minimal_engine.extend(pool, request.page_table, len(request.ids)):
            waiting.appendleft(request)
            break
        if request.ids[:-1]:
            minimal_engine.run(model, pool, [request], T=len(request.ids[:-1]))
        running += [request]


def my_decode(model, pool, requests):
    for request, logits in zip(requests, minimal_engine.run(model, pool, requests, 1), strict=True):
        request.ids = [*request.ids, logits.argmax().item()]
    done = [r for r in requests[::-1] if r.ids[-1] == r.stop_id or len(r.ids) >= r.max_length]
    for request in done:
        minimal_engine.release(pool, request.page_table)
        request.held = 0
    return done


def my_fork(pool, table, held):
    twin = list(table)
    if held % pool.page_size:
        twin[-1] = pool.users.index(0)
        for pair in pool.stores.values():
            for store in pair:
                store[twin[-1]].copy_(store[table[-1]])
    for page in twin:
        pool.users[page] += 1
    return twin


def my_attend_in_place(q, keys, values, table, length):
    size = keys.shape[1]
    slots = [(table[s // size], s % size) for s in range(length)]
    weights = torch.stack([keys[slot] @ q / math.sqrt(len(q)) for slot in slots]).softmax(0)
    return sum(weight * values[slot] for weight, slot in zip(weights, slots, strict=True))
