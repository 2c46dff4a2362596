"""Attention, and the rule for who sees whom (chapter 1).

An attention function is `(q, k, v, mask, scale) -> [B, H, T, D]`, with q [B, H, T, D], k and v
[B, Hkv, S, D], and a mask [B, 1, T, S] that is true where a query may look.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Attention = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


def attention_mask(positions: Tensor, cached: bool, window: int | None = None) -> Tensor:
    """Which keys each query sees, [B, 1, T, S]: real ones, not after it and not too far back."""
    if cached:  # a key's slot is its position
        key_positions = torch.arange(max(int(positions.max()), 0) + 1, device=positions.device)
    else:  # the only keys are this call's own tokens
        key_positions = positions[:, None, :]
    distance = positions[:, :, None] - key_positions
    sees = (key_positions >= 0) & (distance >= 0)
    if window is not None:
        sees &= distance < window
    # Nobody reads a pad's output, but a softmax over no keys is NaN. So let pads see them all.
    return (sees | (positions[:, :, None] < 0))[:, None]


def reference_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attention, written out: each query takes a weighted average of the values that it sees."""
    group = q.shape[1] // k.shape[1]  # this many query heads share one key/value head
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = (q @ k.transpose(-1, -2) * scale).masked_fill(~mask, -math.inf)
    weights = scores.float().softmax(-1).masked_fill(~mask, 0)  # no NaN if a query sees nothing
    return weights.to(v.dtype) @ v


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The same result from torch's kernel, which never stores all the scores."""
    B, H, T, D = q.shape
    if T == 1 and mask.shape[1] == 1:
        # The heads of a group read the same keys, so pass them as queries of a single head.
        q = q.reshape(B, k.shape[1], -1, D)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).reshape(B, H, 1, -1)
    if q.device.type != "cpu":  # CUDA's fused kernels take a mask or groups of heads, but not both
        k, v = k.repeat_interleave(H // k.shape[1], 1), v.repeat_interleave(H // v.shape[1], 1)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=k.shape[1] != H)
