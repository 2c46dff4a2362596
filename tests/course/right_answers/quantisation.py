"""Right answers to chapter 15, in another style than the course's."""

import torch

from tutorial_code.kernels.lanes import load, load_nibbles, splat, store


def my_quantise(groups, bits):
    minimum = groups.amin(-1).unsqueeze(-1)
    span = groups.amax(-1).unsqueeze(-1) - minimum
    scale = torch.where(span > 0, span / ((1 << bits) - 1), 1.0)
    return ((groups - minimum) / scale + 0.5).to(torch.uint8), scale, minimum


def my_pair_up(codes):
    even, odd = codes.byte().unflatten(1, (-1, 2)).unbind(-1)
    return odd << 4 | even


def my_quantised_product(x, codes, scales, minimums, y):
    for p in range(len(y) // 16):
        result = splat(0)
        for k in range(len(x)):
            scale, minimum = load(scales[p, k // 32], 0), load(minimums[p, k // 32], 0)
            result += (load_nibbles(codes[p, k // 2], 0, k % 2) * scale + minimum) * splat(x[k])
        store(y, 16 * p, result)
