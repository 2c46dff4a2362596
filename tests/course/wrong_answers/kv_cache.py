"""Typical wrong answers to chapter 1, each named `exercise__slip`."""

import torch

from tutorial_code.minimal import Cache


class Cache__concatenates(Cache):
    def update(self, layer, k, v, positions):
        if layer in self.keys:
            k, v = torch.cat([self.keys[layer], k], 2), torch.cat([self.values[layer], v], 2)
        self.keys[layer], self.values[layer] = k, v
        return k, v


class Cache__returns_every_slot(Cache):
    def update(self, layer, k, v, positions):
        super().update(layer, k, v, positions)
        return self.keys[layer], self.values[layer]


class Cache__returns_only_the_new(Cache):
    def update(self, layer, k, v, positions):
        super().update(layer, k, v, positions)
        return k, v


class Cache__shares_one_tensor(Cache):
    def update(self, layer, k, v, positions):
        if layer not in self.keys:
            B, Hkv, _, D = k.shape
            self.keys[layer] = self.values[layer] = torch.zeros(B, Hkv, self.capacity, D)
        return super().update(layer, k, v, positions)


class Cache__starts_afresh(Cache):
    def update(self, layer, k, v, positions):
        return Cache(self.capacity).update(layer, k, v, positions)


class Cache__ignores_the_layer(Cache):
    def update(self, layer, k, v, positions):
        return super().update(0, k, v, positions)


class Cache__takes_one_token_after_the_prefill(Cache):
    def update(self, layer, k, v, positions):
        if layer in self.keys:
            k, v, positions = k[:, :, -1:], v[:, :, -1:], positions[:, -1:]
        return super().update(layer, k, v, positions)


class Cache__is_one_slot_short(Cache):
    def __init__(self, capacity):
        super().__init__(capacity - 1)


def run(model, ids, start, cache):
    return model(torch.tensor([ids]), torch.arange(start, start + len(ids))[None], cache)[0, -1]


def decode(model, prompt_ids, count, cache, position):
    """A cached loop that feeds the last of the ids so far at `position(ids)`."""
    ids = [*prompt_ids, int(run(model, prompt_ids, 0, cache).argmax())]
    for _ in range(count - 1):
        ids.append(int(run(model, ids[-1:], position(ids), cache).argmax()))
    return ids[len(prompt_ids) :]


def before(ids):
    return len(ids) - 1


def generate_cached__forgets_the_cache(model, prompt_ids, max_new_tokens, cache):
    return decode(model, prompt_ids, max_new_tokens, None, before)


def generate_cached__stays_at_position_zero(model, prompt_ids, max_new_tokens, cache):
    return decode(model, prompt_ids, max_new_tokens, cache, lambda ids: 0)


def generate_cached__skips_a_position(model, prompt_ids, max_new_tokens, cache):
    return decode(model, prompt_ids, max_new_tokens, cache, len)


def generate_cached__repeats_a_position(model, prompt_ids, max_new_tokens, cache):
    return decode(model, prompt_ids, max_new_tokens, cache, lambda ids: len(ids) - 2)


def generate_cached__returns_the_prompt_too(model, prompt_ids, max_new_tokens, cache):
    return prompt_ids + decode(model, prompt_ids, max_new_tokens, cache, before)


def generate_cached__does_not_count_the_first_token(model, prompt_ids, max_new_tokens, cache):
    return decode(model, prompt_ids, max_new_tokens + 1, cache, before)


def generate_cached__feeds_the_whole_text(model, prompt_ids, max_new_tokens, cache):
    new = []
    for _ in range(max_new_tokens):
        new.append(int(run(model, prompt_ids + new, 0, cache).argmax()))
    return new


def prefill_in_chunks__counts_from_zero(model, ids, cache, chunk):
    return [run(model, ids[i : i + chunk], 0, cache) for i in range(0, len(ids), chunk)][-1]


def prefill_in_chunks__loses_the_short_chunk(model, ids, cache, chunk):
    starts = range(0, len(ids) - chunk + 1, chunk)
    return [run(model, ids[i : i + chunk], i, cache) for i in starts][-1]


def prefill_in_chunks__forgets_the_cache(model, ids, cache, chunk):
    return [run(model, ids[i : i + chunk], i, None) for i in range(0, len(ids), chunk)][-1]


class Cache__counts_for_itself(Cache):
    def update(self, layer, k, v, positions):
        held = self.__dict__.setdefault("held", {})
        start = held.get(layer, 0)
        held[layer] = start + k.shape[2]
        return super().update(layer, k, v, positions - positions[0, 0] + start)
