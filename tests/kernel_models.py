"""Tiny checkpoints for `backend="numba"`, with sizes that leave a rest in each of its loops."""

import tiny
import torch

from tutorial_code import load

SHAPES = {
    # name: a family, and its hidden size, MLP size, heads, key/value heads and head size
    "odd": ("llama-biases", 54, 75, 6, 2, 10),
    "long-heads": ("qwen3", 96, 130, 3, 1, 86),  # 64 + 16 + 6
    "round": ("llama-yarn", 128, 192, 2, 2, 64),
}
_FIELDS = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"


def hf_model(shape, bits=16):
    """With fewer than 32 bits, it is like a checkpoint that was published in bfloat16."""
    family, *sizes = SHAPES[shape]
    model = tiny.hf_model(family, **dict(zip((*_FIELDS, "head_dim"), sizes, strict=True))).cpu()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.mul_(0.5)  # or models this wide would magnify every rounding error
            if bits < 32:
                weight.copy_(weight.bfloat16())
    return model


def on_kernels(folder, shape, bits=16):
    hf_model(shape, bits).save_pretrained(folder)
    return load(folder, backend="numba", quantize={8: "int8", 4: "int4"}.get(bits))[0]


def all_logits(model, ids, cache=None, start=0):
    """Logits [T, V] for one row."""
    positions = torch.arange(start, start + len(ids))
    return model(torch.tensor([ids]), positions[None], cache, keep=len(ids))[0]
