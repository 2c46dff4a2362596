"""Right answers to primer 3 in another style than the course's. Each stands by itself."""

import torch


def my_rms_norm(x, weight, eps):
    mean_square = torch.einsum("...c,...c->...", x, x) / x.size(-1)
    return weight * x * torch.rsqrt(mean_square + eps).unsqueeze(-1)


def my_mlp(x, gate, up, down):
    from torch.nn.functional import linear

    opening = linear(x, gate)
    return linear(opening * torch.sigmoid(opening) * linear(x, up), down)


def my_block(x, weights, config, positions):
    from torch.nn import functional

    from tutorial_code.minimal import rope

    B, T, C = x.shape

    def norm(x, name):
        return functional.rms_norm(x, [C], weights[f"{name}_layernorm"], config.eps)

    def linear(x, name):
        return functional.linear(x, weights[f"{name}_proj"])

    h = norm(x, "input")
    q, k, v = (linear(h, n).view(B, T, -1, config.head_size).permute(0, 2, 1, 3) for n in "qkv")
    q, k = (rope(heads, positions, config.theta) for heads in (q, k))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    out = x + linear(mixed.permute(0, 2, 1, 3).reshape(B, T, -1), "o")
    h = norm(out, "post_attention")
    out += linear(functional.silu(linear(h, "gate")) * linear(h, "up"), "down")
    return out


def my_layer_weights(weights, layer):
    found = {}
    for name in weights:
        match name.split("."):
            case ["model", "layers", number, *_, short, "weight"] if int(number) == layer:
                found[short] = weights[name]
    return found


def my_run_model(ids, weights, config):
    from torch.nn import functional

    from tutorial_code import minimal

    table = weights["model.embed_tokens.weight"]
    positions = torch.ones_like(ids).cumsum(1) - 1
    x = functional.embedding(ids, table)
    for i in range(config.layers):
        x = minimal.block(x, minimal.layer_weights(weights, i), config, positions, None, i)
    x = functional.rms_norm(x, x.shape[-1:], weights["model.norm.weight"], config.eps)
    return functional.linear(x, table if config.tied else weights["lm_head.weight"])
