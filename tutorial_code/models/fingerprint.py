"""A record of all that decides a model's keys, so that keys which were kept are never used stale.

torch has no public way to list a module's hooks or to see that a tensor was written to, so this
file reads its private fields. docs/api.md says which changes a fingerprint can miss.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

SAMPLES = 2048  # about how many values are read from each tensor
_LORA_SWITCHES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


@dataclass(frozen=True, eq=False)
class Fingerprint:
    owner: Any
    autocast: torch.dtype | None
    layers: list[object]  # the modules, and what has been attached to them or switched in them
    versions: list[tuple[int, int]]  # by tensor: its address, and torch's count of writes to it
    samples: Tensor  # the bytes of some of the tensors' values

    def __deepcopy__(self, memo: object) -> "Fingerprint":
        return self  # it describes one model, and must not come to describe a copy

    def difference(self, now: "Fingerprint") -> str | None:
        """Words that complete "it was made ...", or None if the keys would be the same now."""
        if self.owner is not now.owner:
            return "by another model"
        if self.autocast != now.autocast:
            return f"with autocast to {self.autocast}, and it is now to {now.autocast}"
        if self.layers != now.layers or self.versions != now.versions:
            return "before the model's layers, hooks, adapters, attention or weights changed"
        if not torch.equal(self.samples, now.samples):
            return "before the model's weights changed"
        return None


def take_fingerprint(model: Any, owner: Any, autocast: torch.dtype | None) -> Fingerprint:
    """`owner` is the model itself, or the transformers model inside an adapter."""
    parts = list(model.modules()) if isinstance(model, nn.Module) else []
    layers: list[object] = [getattr(model, "attention", None), *parts[1:]]
    layers += _user_hooks(torch_module._global_forward_pre_hooks)
    layers += _user_hooks(torch_module._global_forward_hooks)
    for part in parts:
        # A hook after the whole model runs when the keys are stored, and so cannot change them.
        after = {} if part is model or part is owner else part._forward_hooks
        hooks = _user_hooks(part._forward_pre_hooks), _user_hooks(after)
        layers.append((hooks, _forward_function(part)))
        if type(part).__module__.startswith("peft."):
            layers.append(repr([getattr(part, name, None) for name in _LORA_SWITCHES]))

    # Not the buffers, among which are tables that a model refills as it runs.
    weights = [weight for part in parts for weight in part.parameters(recurse=False)]
    versions = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]
    # torch does not count a write through `.data` or by a fused optimiser, so read values too.
    samples = [_sample(weight) for weight in weights]
    joined = torch.cat([torch.empty(0, dtype=torch.uint8, device="cpu"), *samples])
    return Fingerprint(owner, autocast, layers, versions, joined)


def _user_hooks(hooks: dict[int, Any]) -> list[object]:
    """Not those that torch and transformers attach by themselves, which only watch."""
    return [
        hook
        for hook in hooks.values()
        if not str(getattr(hook, "__module__", "")).startswith(("torch.", "transformers."))
    ]


def _forward_function(part: nn.Module) -> object:
    """What runs when a module is called: its class's function, a packed kernel, or a patch."""
    forward = vars(part).get("forward", getattr(type(part), "forward", None))
    return getattr(forward, "__func__", forward)


def _sample(weight: Tensor) -> Tensor:
    """Evenly spaced values, as bytes. Nothing for a tensor that is not a plain array in memory."""
    values = weight.detach()
    plain = type(values) is Tensor and values.layout == torch.strided
    if not plain or values.is_meta or values.is_quantized:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    stride = values.numel() // SAMPLES | 1  # odd, so that it does not keep to a few columns
    sample = values.flatten()[::stride].clone(memory_format=torch.contiguous_format)
    return sample.cpu().view(torch.uint8)
