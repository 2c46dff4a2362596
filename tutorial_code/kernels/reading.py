"""From a checkpoint's tensors to the kernels' `Weights`, one matrix at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.llama import Llama
from .forward import Weights
from .weights import Array, Matrices, as_array, empty_matrices, fill_up, filled_up, fits_in_16_bits, put

Fetch = Callable[[str], Tensor]  # a parameter of `Llama`, by its name, in float32
BITS = {"int8": 8, "int4": 4}  # by the value of `load(quantize=)`
# Each linear layer of a block, and the norm that comes just before it.
_NORM_BEFORE = {"qkv": "attention_norm", "out": None, "gate_up": "mlp_norm", "down": None}


def read_weights(empty: Llama, fetch: Fetch, quantize: str | None) -> Weights:
    """`empty` gives the names and shapes. Unless it is quantised, no weight is rounded."""
    blocks = [f"blocks.{layer}" for layer in range(len(empty.blocks))]
    embed = fill_up(fetch("embed.weight"))
    embed = embed.bfloat16() if fits_in_16_bits(embed) else embed
    if quantize:
        bits = BITS[quantize]
    else:
        names = [f"{block}.{kind}" for block in blocks for kind in _NORM_BEFORE] + ["head"]
        bits = 16 if all(fits_in_16_bits(fetch(f"{name}.weight")) for name in names) else 32
    # In 4 bits, the head would do more harm than its share of the bytes is worth.
    head = _matrices(empty, fetch, [("head", None)], max(bits, 8))
    linears = {
        kind: _matrices(empty, fetch, [(f"{b}.{kind}", norm and f"{b}.{norm}") for b in blocks], bits)
        for kind, norm in _NORM_BEFORE.items()
    }

    def gains(names: list[str]) -> Tensor:
        return torch.stack([fetch(f"{name}.weight") for name in names])

    norms = gains([f"{b}.{norm}" for b in blocks for norm in ("attention_norm", "mlp_norm")] + ["norm"])
    D = len(empty.rope.frequency)
    head_norms: Array = np.zeros((0, 2, D), np.float32)
    if empty.blocks[0].q_norm is not None:
        head_norms = gains([f"{b}.{q_or_k}_norm" for b in blocks for q_or_k in "qk"]).view(-1, 2, D).numpy()
    return Weights(
        embed=as_array(embed),
        head=head,
        norms=norms.numpy(),
        head_norms=head_norms,
        frequency=empty.rope.frequency[D // 2 :].numpy(),
        windows=np.array([window or 2**62 for window in empty.windows], np.int64),
        **linears,
    )


def _matrices(empty: Llama, fetch: Fetch, layers: list[tuple[str, Any]], bits: int) -> Matrices:
    """`layers` names one linear layer of each block, and the norm before it if there is one."""
    like = empty.get_submodule(layers[0][0])
    outputs, inputs = like.get_parameter("weight").shape
    is_gate_up = layers[0][0].endswith("gate_up")

    def arranged(rows: Tensor) -> Tensor:
        """The gate is filled up by itself, so that `up` starts at a multiple of 16 too."""
        if not is_gate_up:
            return rows
        gap = rows.new_zeros(filled_up(outputs // 2) - outputs // 2, *rows.shape[1:])
        return torch.cat([rows[: outputs // 2], gap, rows[outputs // 2 :]])

    matrices = empty_matrices(len(layers), 2 * filled_up(outputs // 2) if is_gate_up else outputs, inputs, bits)
    for layer, (name, norm) in enumerate(layers):
        gain = fetch(f"{norm}.weight") if norm else torch.ones(inputs, dtype=torch.float32, device="cpu")
        put(matrices, layer, arranged(fetch(f"{name}.weight")), bits, gain)
        if like.bias is not None:
            bias = arranged(fetch(f"{name}.bias"))
            matrices.bias[layer, : len(bias)] = bias.numpy()
    return matrices
