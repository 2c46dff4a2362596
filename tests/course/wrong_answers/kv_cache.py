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


def decode_attention__forgets_the_scale(q, keys, values):
    grouped = q.view(len(keys), -1, q.shape[1])
    return ((grouped @ keys.mT).softmax(-1) @ values).view(q.shape)


def decode_attention__deals_the_heads_in_turn(q, keys, values):
    keys, values = (x.repeat(len(q) // len(x), 1, 1) for x in (keys, values))
    return ((q[:, None] @ keys.mT / q.shape[1] ** 0.5).softmax(-1) @ values)[:, 0]


def decode_attention__uses_is_causal(q, keys, values):
    return torch.nn.functional.scaled_dot_product_attention(
        q[:, None], keys, values, is_causal=True, enable_gqa=True
    )[:, 0]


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


def write(store, length, k, capacity, dtype=None):
    if capacity != store.shape[2]:
        larger = store.new_zeros(*store.shape[:2], capacity, store.shape[3], dtype=dtype)
        larger[:, :, :length] = store[:, :, :length]
        store = larger
    store[:, :, length : length + k.shape[2]] = k
    return store


def doubled(store, end):
    return store.shape[2] if end <= store.shape[2] else max(2 * store.shape[2], end)


def append_doubling__grows_just_enough(store, length, k):
    return write(store, length, k, max(store.shape[2], length + k.shape[2]))


def append_doubling__grows_when_exactly_full(store, length, k):
    return write(store, length, k, doubled(store, length + k.shape[2] + 1))


def append_doubling__always_copies(store, length, k):
    return write(store.clone(), length, k, doubled(store, length + k.shape[2]))


def append_doubling__loses_the_dtype(store, length, k):
    return write(store, length, k, doubled(store, length + k.shape[2]), torch.float32)


class Cache__counts_for_itself(Cache):
    def update(self, layer, k, v, positions):
        held = self.__dict__.setdefault("held", {})
        start = held.get(layer, 0)
        held[layer] = start + k.shape[2]
        return super().update(layer, k, v, positions - positions[0, 0] + start)
