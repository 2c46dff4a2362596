"""Right answers to chapter 3 in another style than the course's. Each stands by itself."""

import torch


def my_pad_left(rows, pad_id=0):
    lengths = torch.tensor([len(row) for row in rows])
    mask = torch.arange(int(lengths.max()), 0, -1) <= lengths.unsqueeze(1)
    ids = torch.full(mask.shape, pad_id)
    ids[mask] = torch.tensor([token for row in rows for token in row])
    return ids, mask


def my_positions_from_mask(mask):
    positions = torch.full(mask.shape, -1)
    for row, real in enumerate(mask):
        positions[row, real] = torch.arange(int(real.sum()))
    return positions


def my_attention_mask(positions, key_positions):
    distance = positions.unsqueeze(2) - key_positions.unsqueeze(1)
    sees = (distance >= 0) & (distance <= positions.unsqueeze(2))
    sees[:, :, 0] |= positions == -1  # a pad sees the first key alone
    return sees.unsqueeze(1)


class MyCache:
    def __init__(self, capacity):
        self.capacity = capacity
        self.keys = {}
        self.values = {}

    def update(self, layer, k, v, positions):
        result = []
        for store, new in ((self.keys, k), (self.values, v)):
            if layer not in store:
                store[layer] = new.new_zeros(*new.shape[:2], self.capacity, new.shape[3])
            for row, slots in enumerate(positions):
                real = slots != -1
                store[layer][row].index_copy_(1, slots[real], new[row][:, real])
            result.append(store[layer].narrow(2, 0, positions.max().item() + 1))
        return tuple(result)


def my_generate_batch(model, prompts, max_new_tokens):
    from torch.nn.utils.rnn import pad_sequence

    from tutorial_code.minimal import Cache

    rows = [torch.tensor(prompt) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    lengths = torch.tensor([[len(prompt)] for prompt in prompts])
    positions = (torch.arange(-ids.shape[1], 0) + lengths).clamp(min=-1)
    cache = Cache(ids.shape[1] + max_new_tokens)
    new = torch.zeros(len(prompts), max_new_tokens, dtype=torch.long)
    logits = model(ids, positions, cache)
    for step in range(max_new_tokens):  # the last call is needless, which is allowed
        new[:, step] = logits[:, -1].argmax(dim=1)
        logits = model(new[:, [step]], lengths + step, cache)
    return new.tolist()


def my_continue_batch(prefix_mask, suffix_mask):
    mask = torch.hstack([prefix_mask, suffix_mask]).long()
    positions = (mask.cumsum(dim=1) - 1) * mask
    return mask, positions[:, prefix_mask.shape[1] :]
