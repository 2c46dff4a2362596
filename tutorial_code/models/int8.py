"""Weights in 8 bits. The activations stay in floating point."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GROUP = 64  # this many weights share a step and a lowest value


def quantize_int8(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round each group [..., G] to 256 evenly spaced values, from its lowest to its highest."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / 255).clamp(min=1e-30)  # a group may be all one value
    return ((groups - low) / step).round().to(torch.uint8), step, low


def dequantize_int8(codes: Tensor, step: Tensor, low: Tensor) -> Tensor:
    return codes * step + low


class Int8Linear(nn.Module):
    """A linear layer in plain PyTorch that stores 72 bytes for every 64 weights.

    A group is the weights from one input to 64 neighbouring outputs. Each line of `table` is a
    group's codes, then its step and its lowest value as float32: the form that `linear.py`'s
    kernel reads. As bytes, they are also safe from `model.to(bfloat16)`.
    """

    table: Tensor  # [out / 64, in, 72]
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        lines = []
        for rows in weight.split(GROUP * 64):  # in slabs, so that the float32 copies stay small
            rows = torch.cat([rows, rows[-1:].expand(-len(rows) % GROUP, -1)]).float()
            groups = rows.view(-1, GROUP, self.in_features).transpose(1, 2).contiguous()
            lines.append(torch.cat([part.view(torch.uint8) for part in quantize_int8(groups)], -1))
        self.register_buffer("table", torch.cat(lines))
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        step, low = self.table[..., GROUP:].view(torch.float32).split(1, -1)
        groups = dequantize_int8(self.table[..., :GROUP], step, low)
        weight = groups.transpose(1, 2).reshape(-1, self.in_features)[: self.out_features]
        return F.linear(x, weight.to(x.dtype), self.bias)
