"""Right answers to primer 1 in another style than the course's. Each stands by itself."""

import math

import torch


def my_one_head(x, w_q, w_k, w_v):
    q, k, v = (torch.nn.functional.linear(x, w) for w in (w_q, w_k, w_v))
    scores = torch.einsum("td,sd->ts", q * len(w_q) ** -0.5, k)
    weights = (scores - scores.logsumexp(1, keepdim=True)).exp()
    return torch.einsum("ts,sd->td", weights, v)


def my_causal_mask(T):
    mask = torch.zeros(T, T, dtype=torch.bool)
    for query in range(T):
        mask[query, : query + 1] = True
    return mask


def my_split_heads(x, head_size):
    return torch.stack(x.split(head_size, dim=-1), dim=1)


def my_attend(q, k, v, mask):
    B, H, T, D = q.shape
    _, Hkv, S, _ = k.shape
    scores = torch.einsum("bkgtd,bksd->bkgts", q.reshape(B, Hkv, -1, T, D), k) / math.sqrt(D)
    scores = torch.where(mask, scores.reshape(B, H, T, S), torch.finfo(q.dtype).min)
    weights = torch.softmax(scores, dim=3).reshape(B, Hkv, -1, T, S)
    return torch.einsum("bkgts,bksd->bkgtd", weights, v).reshape(B, H, T, D)
