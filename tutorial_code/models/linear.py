"""Faster linear layers for a CPU. The default backend's machine-specific code is all here.

A decode step reads every weight once, so its speed is set by how many bytes the weights take and
how well the matrix library streams them. torch ships better kernels for that than `F.linear`, but
as private operators that a build may lack. So each is tried on a small matrix before we trust it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .int8 import GROUP, Int8Linear

Product = Callable[[Tensor], Tensor]  # x [..., in] -> [..., out]
Kernel = Callable[[Tensor, Tensor | None], Product]  # lays out a weight and a bias, once


def half_kernel(weight: Tensor, bias: Tensor | None) -> Product:
    """FBGEMM: weights stored in 16 bits, and all arithmetic in float32. Half the bytes to read."""
    ops = torch.ops.quantized
    packed = ops.linear_prepack_fp16(weight.float(), None if bias is None else bias.float())
    multiply = _direct(ops.linear_dynamic_fp16)
    return _in_float32(lambda x: multiply(x, packed), weight.dtype)


def onednn_kernel(weight: Tensor, bias: Tensor | None) -> Product:
    """oneDNN: the weights as they are, rearranged into the order in which they will be read."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x.contiguous(), packed, bias, "none", [], "")


def int8_kernel(weight: Tensor, bias: Tensor | None) -> Product:
    """FBGEMM's weighted sum over lines of an 8-bit table, which is a matrix-vector product."""
    layer = Int8Linear(weight, bias)
    (blocks, inputs, _), outputs = layer.table.shape, layer.out_features
    table, ops = layer.table.flatten(0, 1), torch.ops.quantized
    weighted_sum = _direct(ops.embedding_bag_byte_rowwise_offsets)

    def product(x: Tensor) -> Tensor:
        rows = x.numel() // inputs
        flat = x.reshape(rows, 1, inputs)
        if rows <= 12:  # it decodes the table again for each row, which pays only for a few
            lines, starts = _table_lines(blocks, inputs, rows)
            factors = flat.expand(rows, blocks, inputs).reshape(-1)
            y = weighted_sum(table, lines, starts, False, 0, False, factors, None, True)
        else:
            groups = ops.embedding_bag_byte_unpack(table).view(blocks, inputs, GROUP)
            y = torch.bmm(flat.view(1, rows, inputs).expand(blocks, -1, -1), groups).transpose(0, 1)
        y = y.reshape(*x.shape[:-1], -1)
        if outputs % GROUP:
            y = y[..., :outputs].contiguous()
        return y if bias is None else y + bias

    return _in_float32(product, weight.dtype)


@dataclass(frozen=True)
class Format:
    """One way to store quantised weights."""

    layer: Callable[[Tensor, Tensor | None], nn.Module]  # in plain PyTorch, for any device
    kernel: Kernel  # the same product, faster on a CPU


FORMATS = {"int8": Format(Int8Linear, int8_kernel)}  # by the value of `load(quantize=)`


def _direct(operator: Any) -> Callable[..., Tensor]:
    """Call an operator without its Python wrapper, which saves about a tenth of a decode step.

    The wrapper asks each argument whether it has a `__torch_function__`. A packed weight has none,
    and says so by raising a C++ exception, which is slow.
    """
    return partial(torch._C._dispatch_call_boxed, operator.default._handle)


def _in_float32(product: Product, dtype: torch.dtype) -> Product:
    return product if dtype == torch.float32 else lambda x: product(x.float()).to(dtype)


@lru_cache(maxsize=16)
def _table_lines(blocks: int, inputs: int, rows: int) -> tuple[Tensor, Tensor]:
    lines = torch.arange(blocks * inputs, dtype=torch.int32).repeat(rows)
    return lines, torch.arange(0, len(lines) + 1, inputs, dtype=torch.int32)


def works(kernel: Kernel, dtype: torch.dtype) -> bool:
    """Whether this build of torch has the kernel, and it gives right answers on this CPU."""
    return _try_kernel(kernel, dtype, torch.backends.quantized.engine)


@cache  # by engine too, which is a setting that anyone may change
def _try_kernel(kernel: Kernel, dtype: torch.dtype, engine: str) -> bool:
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (
        torch.randn(shape, generator=generator).bfloat16().to(dtype)
        for shape in ((70, 40), (70,), (2, 20, 40))
    )
    layers = [each.layer(weight, bias) for each in FORMATS.values() if each.kernel is kernel]
    plain = layers[0] if layers else partial(F.linear, weight=weight, bias=bias)
    tolerance = 1e-4 if dtype == torch.float32 else 0.3
    try:
        product = kernel(weight, bias)
        return all(
            torch.allclose(product(rows), plain(rows), rtol=0, atol=tolerance)
            for rows in (x, x[:, -1:], x[:1, :1])
        )
    except (AttributeError, RuntimeError, TypeError):
        return False


def fits_in_half(weight: Tensor) -> bool:
    """Whether float16 holds these weights as well as float32 holds the largest of them.

    True of a checkpoint published in 16 bits, as most are; not of one published in float32.
    """
    largest = max(float(rows.abs().max()) for rows in weight.split(1024))
    allowed = largest * torch.finfo(torch.float32).eps
    return all(
        float((rows.half().float() - rows).abs().max()) <= allowed for rows in weight.split(1024)
    )


def choose_kernel(weight: Tensor, quantize: str | None = None) -> Kernel | None:
    """The best kernel that works for this weight, or None for plain PyTorch."""
    if weight.device.type != "cpu":
        return None
    if quantize is not None:
        kernel = FORMATS[quantize].kernel
        return kernel if works(kernel, weight.dtype) else None
    # Without bfloat16 instructions oneDNN imitates them, at half the speed for a batch.
    native = weight.dtype == torch.bfloat16 and cpu_has_bfloat16()
    if native and works(onednn_kernel, weight.dtype):
        return onednn_kernel
    if works(half_kernel, weight.dtype) and fits_in_half(weight):
        return half_kernel
    return onednn_kernel if works(onednn_kernel, weight.dtype) else None


def cpu_has_bfloat16() -> bool:
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


class PackedNorm(nn.Module):
    """`nn.RMSNorm`, rearranged to take four PyTorch operations.

    For a single token, starting an operation takes longer than its arithmetic, so fewer is faster.
    With width C, x / sqrt(mean(x²) + eps) equals x * sqrt(C) / hypot(|x|, sqrt(C * eps)).
    """

    def __init__(self, norm: nn.RMSNorm) -> None:
        super().__init__()
        width = len(norm.weight)
        self.gain = norm.weight.detach().float() * width**0.5
        self.floor = torch.tensor((width * (norm.eps or 0)) ** 0.5, dtype=torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        y = (x * self.gain).div_(length.hypot(self.floor))
        return y if y.dtype == x.dtype else y.to(x.dtype)
