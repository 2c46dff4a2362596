"""Typical wrong answers to primer 1, each named `exercise__slip`."""

import math

import torch


def one_head__forgets_the_scale(x, w_q, w_k, w_v):
    return ((x @ w_q.T) @ (x @ w_k.T).T).softmax(-1) @ (x @ w_v.T)


def one_head__scales_by_the_hidden_size(x, w_q, w_k, w_v):
    return ((x @ w_q.T) @ (x @ w_k.T).T / x.shape[1] ** 0.5).softmax(-1) @ (x @ w_v.T)


def one_head__scales_by_the_length(x, w_q, w_k, w_v):
    return ((x @ w_q.T) @ (x @ w_k.T).T / len(x) ** 0.5).softmax(-1) @ (x @ w_v.T)


def one_head__normalises_the_columns(x, w_q, w_k, w_v):
    return ((x @ w_q.T) @ (x @ w_k.T).T / len(w_q) ** 0.5).softmax(0) @ (x @ w_v.T)


def one_head__swaps_queries_and_keys(x, w_q, w_k, w_v):
    return ((x @ w_k.T) @ (x @ w_q.T).T / len(w_q) ** 0.5).softmax(-1) @ (x @ w_v.T)


def one_head__calls_torch(x, w_q, w_k, w_v):
    return torch.nn.functional.scaled_dot_product_attention(x @ w_q.T, x @ w_k.T, x @ w_v.T)


def causal_mask__hides_the_token_itself(T):
    return torch.arange(T)[:, None] > torch.arange(T)


def causal_mask__is_transposed(T):
    return torch.ones(T, T, dtype=torch.bool).triu()


def causal_mask__holds_floats(T):
    return torch.ones(T, T).tril()


def split_heads__only_reshapes(x, head_size):
    return x.reshape(len(x), -1, x.shape[1], head_size)


def split_heads__forgets_to_transpose(x, head_size):
    return x.unflatten(2, (-1, head_size))


def split_heads__takes_the_size_for_the_count(x, head_size):
    return x.unflatten(2, (head_size, -1)).transpose(1, 2)


def shared(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def scores(q, k):
    return q @ shared(k, q).mT / math.sqrt(q.shape[-1])


def attend__hides_with_zero(q, k, v, mask):
    return scores(q, k).masked_fill(~mask, 0).softmax(-1) @ shared(v, q)


def attend__inverts_the_mask(q, k, v, mask):
    return scores(q, k).masked_fill(mask, -math.inf).softmax(-1) @ shared(v, q)


def attend__masks_after_the_softmax(q, k, v, mask):
    return (scores(q, k).softmax(-1) * mask) @ shared(v, q)


def attend__deals_the_heads_in_turn(q, k, v, mask):
    k, v = (x.repeat(1, q.shape[1] // x.shape[1], 1, 1) for x in (k, v))
    return scores(q, k).masked_fill(~mask, -math.inf).softmax(-1) @ v


def attend__uses_the_first_rows_mask(q, k, v, mask):
    mask = mask[0] if mask.ndim == 4 else mask
    return scores(q, k).masked_fill(~mask, -math.inf).softmax(-1) @ shared(v, q)


def attend__scales_q_in_place(q, k, v, mask):
    q /= math.sqrt(q.shape[-1])
    return (q @ shared(k, q).mT).masked_fill(~mask, -math.inf).softmax(-1) @ shared(v, q)


def attend__calls_torch(q, k, v, mask):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
