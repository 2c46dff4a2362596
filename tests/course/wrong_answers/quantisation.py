"""Typical wrong answers to chapter 15, each named `exercise__slip`."""

import torch

from tutorial_code.kernels.lanes import fma, load, load_nibbles, splat, store


def _quantise(groups, gaps, floor=1e-30, rounding=torch.round, dim=-1):
    minimum, maximum = groups.aminmax(dim=dim, keepdim=True)
    scale = ((maximum - minimum) / gaps).clamp(min=floor)
    return rounding((groups - minimum) / scale), scale, minimum


def quantise__one_level_too_many(groups, bits):
    return _quantise(groups, 2**bits)


def quantise__squares_the_bits(groups, bits):
    return _quantise(groups, bits**2 - 1)


def quantise__rounds_down(groups, bits):
    return _quantise(groups, 2**bits - 1, rounding=torch.floor)


def quantise__divides_by_zero(groups, bits):
    return _quantise(groups, 2**bits - 1, floor=0)


def quantise__has_a_floor_above_real_scales(groups, bits):
    return _quantise(groups, 2**bits - 1, floor=1e-5)


def quantise__assumes_two_dimensions(groups, bits):
    return _quantise(groups, 2**bits - 1, dim=1)


def pair_up__stays_in_floats(codes):
    return codes[:, 0::2] + 16 * codes[:, 1::2]


def pair_up__puts_the_even_input_above(codes):
    return (16 * codes[:, 0::2] + codes[:, 1::2]).byte()


def pair_up__pairs_the_two_halves(codes):
    first, second = codes.chunk(2, 1)
    return (first + 16 * second).byte()


def quantised_product__adds_the_minimum_once(x, codes, scales, minimums, y):
    for p in range(len(codes)):
        result = splat(0)
        for g in range(len(x) // 32):
            sums = splat(0)
            for k in range(32 * g, 32 * g + 32):
                sums = fma(load_nibbles(codes, (p, k // 2, 0), k % 2), splat(x[k]), sums)
            result += fma(load(scales, (p, g, 0)), sums, load(minimums, (p, g, 0)))
        store(y, 16 * p, result)


def quantised_product__carries_a_sum_into_the_next_group(x, codes, scales, minimums, y):
    for p in range(len(codes)):
        result, sums = splat(0), splat(0)
        for g in range(len(x) // 32):
            for k in range(32 * g, 32 * g + 32):
                sums = fma(load_nibbles(codes, (p, k // 2, 0), k % 2), splat(x[k]), sums)
            result += load(scales, (p, g, 0)) * sums
            result += load(minimums, (p, g, 0)) * splat(x[32 * g : 32 * g + 32].sum())
        store(y, 16 * p, result)


def quantised_product__reads_a_byte_for_each_input(x, codes, scales, minimums, y):
    for p in range(len(codes)):
        for k in range(len(x)):
            store(y, 16 * p, load_nibbles(codes, (p, k, 0), 0))


def quantise__overwrites_the_weights(groups, bits):
    codes, scale, minimum = _quantise(groups, 2**bits - 1)
    return groups.copy_(codes), scale, minimum


def pair_up__shifts_floats(codes):
    return (codes[:, 0::2] + (codes[:, 1::2] << 4)).byte()


def pair_up__changes_the_codes(codes):
    codes[:, 1::2] *= 16
    return (codes[:, 0::2] + codes[:, 1::2]).to(torch.uint8)
