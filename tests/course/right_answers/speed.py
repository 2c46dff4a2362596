"""Right answers to chapter 7, in another style than the course's."""

import torch


def my_least_seconds(weights, bytes_each, tokens, bandwidth, rate, overhead):
    return overhead + weights * max(bytes_each / bandwidth, 2 * tokens / rate)


def my_product_in_parts(x, weight, parts):
    outputs = x[None].repeat(parts, 1, 1) @ weight.unflatten(0, (parts, -1)).mT
    return torch.cat(list(outputs), dim=1)


def my_best_speed(weight_bytes, token_bytes, context, rows, bandwidth):
    return bandwidth / (weight_bytes / rows + context * token_bytes)


def my_stack_linears(layers):
    result = torch.nn.Linear(layers[0].in_features, sum(each.out_features for each in layers))
    zero = torch.zeros(result.in_features)
    result.weight.data = torch.vstack([each.weight.data for each in layers])
    result.bias.data = torch.cat([each(zero).detach() for each in layers])
    return result
