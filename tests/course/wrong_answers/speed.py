"""Typical wrong answers to chapter 7, each named `exercise__slip`."""

import torch
from torch import nn


def least_seconds__adds_all_three(weights, bytes_each, tokens, bandwidth, rate, overhead):
    return weights * bytes_each / bandwidth + 2 * weights * tokens / rate + overhead


def least_seconds__one_flop_a_weight(weights, bytes_each, tokens, bandwidth, rate, overhead):
    return max(weights * bytes_each / bandwidth, weights * tokens / rate) + overhead


def least_seconds__hides_the_overhead(weights, bytes_each, tokens, bandwidth, rate, overhead):
    return max(weights * bytes_each / bandwidth, 2 * weights * tokens / rate, overhead)


def product_in_parts__has_no_parts(x, weight, parts):
    return x @ weight.T


def product_in_parts__views_in_place_of_a_transpose(x, weight, parts):
    stack = weight.view(parts, -1, x.shape[1])
    return torch.bmm(stack, x.T.expand(parts, -1, -1)).view(len(x), -1)


def product_in_parts__copies_the_weight(x, weight, parts):
    return torch.bmm(torch.stack(weight.chunk(parts)), x.T.expand(parts, -1, -1)).flatten(0, 1).T


def best_speed__rows_share_one_cache(weight_bytes, token_bytes, context, rows, bandwidth):
    return rows * bandwidth / (weight_bytes + context * token_bytes)


def best_speed__counts_steps(weight_bytes, token_bytes, context, rows, bandwidth):
    return bandwidth / (weight_bytes + rows * context * token_bytes)


def stack_linears__drops_the_biases(layers):
    weight = torch.cat([layer.weight for layer in layers])
    result = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    result.weight = nn.Parameter(weight)
    return result


def product_in_parts__gives_each_part_everything(x, weight, parts):
    return torch.bmm(weight.expand(parts, -1, -1), x.T.expand(parts, -1, -1))[0].T


def best_speed__rounds_down(weight_bytes, token_bytes, context, rows, bandwidth):
    return rows * bandwidth // (weight_bytes + rows * context * token_bytes)
