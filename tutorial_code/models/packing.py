"""The layers of a packed model: faster on a CPU, and for inference only."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from .linear import FORMATS, Kernel, PackedNorm, choose_kernel
from .packable import Packable, refuse_packed

MakeLinear = Callable[[Tensor, Tensor | None], nn.Module]  # from a weight and a bias


class PackedLinear(nn.Module):
    """A linear layer whose weight now lives inside a kernel, for inference only."""

    # torch cannot see that weight, so a copy or a saved file would lack it without a word.
    __getstate__ = _save_to_state_dict = _load_from_state_dict = refuse_packed

    def __init__(self, kernel: Kernel, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.kernel = kernel
        self.out_features, self.in_features = weight.shape
        self.forward = kernel(weight, bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.kernel.__name__}"


def replace_layers(
    model: nn.Module, kinds: tuple[type, ...], make: Callable[[str, Any], nn.Module]
) -> None:
    """Put `make(path, layer)` in the place of each layer of these kinds.

    Packing a layer keeps one core busy and is most of a load, so several are packed at once. The
    last layer is the largest: it goes first, while there is most room for its copies.
    """

    @torch.no_grad()
    def replace(path: str) -> None:
        model.set_submodule(path, make(path, model.get_submodule(path)))

    paths = [path for path, module in model.named_modules() if type(module) in kinds]
    # Only the CPU packs, and Apple's GPU crashes or hangs if threads copy to it at once.
    on_cpu = {weight.device.type for weight in model.parameters()} - {"meta"} == {"cpu"}
    with ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool:
        list((pool.map if on_cpu else map)(replace, reversed(paths)))


def finish_packing(model: Packable, dtype: torch.dtype) -> None:
    """If any layer was packed, the model is for inference only: mark it so, and make use of it."""
    packed = [module for module in model.modules() if isinstance(module, PackedLinear)]
    if packed:
        for path, module in list(model.named_modules()):
            if type(module) is nn.RMSNorm and module.elementwise_affine and module.eps:
                model.set_submodule(path, PackedNorm(module))
        model.packed_weights = sum(layer.in_features * layer.out_features for layer in packed)
        model.packed_dtype = dtype


def fast_linear(weight: Tensor, bias: Tensor | None, pack: bool, quantize: str | None) -> nn.Module:
    """A layer for these weights: packed if that is wanted and possible, else plain PyTorch."""
    if pack and (kernel := choose_kernel(weight, quantize)):
        return PackedLinear(kernel, weight, bias)
    if quantize is not None:
        return FORMATS[quantize].layer(weight, bias)
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer
