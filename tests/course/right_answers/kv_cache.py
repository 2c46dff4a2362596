"""Right answers to chapter 1 in another style than the course's. Each stands by itself."""

import torch


class MyCache:
    def __init__(self, capacity):
        self.capacity = capacity
        self.keys = {}
        self.values = {}

    def update(self, layer, k, v, positions):
        slots, results = positions[0], []
        for store, new in ((self.keys, k), (self.values, v)):
            if store.get(layer) is None:
                store[layer] = torch.zeros(*new.shape[:2], self.capacity, new.size(3))
            store[layer].index_copy_(2, slots, new)
            results.append(store[layer].narrow(2, 0, slots[-1].item() + 1))
        return tuple(results)


@torch.no_grad()
def my_generate_cached(model, prompt_ids, max_new_tokens, cache):
    text, read = list(prompt_ids), 0
    while len(text) - len(prompt_ids) < max_new_tokens:
        unread = torch.tensor(text[read:]).unsqueeze(0)
        logits = model(unread, torch.arange(read, len(text)).unsqueeze(0), cache=cache)
        read = len(text)
        text.append(torch.argmax(logits).item())
    return text[len(prompt_ids) :]


@torch.no_grad()
def my_prefill_in_chunks(model, ids, cache, chunk):
    table = torch.tensor([ids, list(range(len(ids)))])
    for piece in table.split(chunk, dim=1):
        logits = model(piece[:1], piece[1:], cache)
    return logits.flatten()
