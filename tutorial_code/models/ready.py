"""Any model that the loops accept, made ready to call. What it can do is found out here, once.

To follow a call of `generate`, read `forward` and `call`. The rest can wait.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..hf.adapter import Adapter
from ..hf.wrappers import unwrap
from ..steps import Step
from .fingerprint import Fingerprint, take_fingerprint
from .overrides import call_with, without_dropout
from .packable import Packable
from .protocol import Cache, Window


def on_protocol(model: Any) -> "ReadyModel":
    """Take a model that fits `protocol.py` as it is. Wrap one of transformers' so that it does."""
    model = unwrap(model)
    needed = ("vocab_size", "context_length", "bos_id", "eos_ids")
    missing = [name for name in needed if not hasattr(model, name)]
    if not missing and callable(model):
        return ReadyModel(model)
    if not hasattr(getattr(model, "config", None), "model_type") or not hasattr(model, "generate"):
        raise TypeError(
            f"model must be a transformers causal LM or follow the model protocol, but this "
            f"{type(model).__name__} has no {', '.join(missing) or '__call__'}"
        )
    if model.config.is_encoder_decoder:
        raise TypeError(f"model must be a causal LM, but {model.config.model_type} has an encoder")
    return ReadyModel(Adapter(model), is_plain_transformers=True)


class ReadyModel:
    """A model that fits `protocol.py`, with a value for each thing that is optional there."""

    def __init__(self, model: Any, *, is_plain_transformers: bool = False) -> None:
        self._model = model
        self.is_plain_transformers = is_plain_transformers  # so `load` has never seen it
        self._module = model if isinstance(model, nn.Module) else nn.Module()
        self._parts = list(self._module.modules())
        self._packed_weights: int = getattr(model, "packed_weights", 0)  # see packable.py
        # The caller's own object. An `Adapter` around it may be made anew for each call.
        self.owner = model.hf_model if isinstance(model, Adapter) else model

        self.vocab_size: int = model.vocab_size
        self.context_length: int = model.context_length
        self.bos_id: int | None = model.bos_id
        self.eos_ids: list[int] = [] if model.eos_ids is None else list(model.eos_ids)
        self.generation_rules: dict[str, Any] = getattr(model, "generation_rules", {})  # rules.py
        self.device = next((tensor.device for tensor in self._tensors()), torch.device("cpu"))
        self._in_float16 = any(
            tensor.dtype == torch.float16 for tensor in itertools.islice(self._tensors(), 1)
        )
        self.is_ours = isinstance(model, Packable)  # so it is known to leave pads out
        self.runs_unpadded = hasattr(model, "forward_unpadded")
        self.no_cache_reason: str | None = getattr(model, "no_cache_reason", None)
        self._cached_length: int = getattr(model, "cached_length", sys.maxsize)
        self.cache_bytes_per_token: int = (
            0 if self.no_cache_reason else getattr(model, "cache_bytes_per_token", 0)
        )
        # The price of one more call, for `steps.py`. A call reads every weight, however few its
        # tokens, and on a CPU that takes about as long as the arithmetic for 16 tokens. A GPU gets
        # through far more in the time of a call. Its factor is an estimate, and was not measured.
        self._device_factor = 1 if self.device.type == "cpu" else 32
        self.call_cost_in_tokens = 16 * self._device_factor
        # Larger batches and passes than these gain no speed, and only take memory.
        self.most_rows = min(max(2**24 // self.vocab_size, 64), 1024) * self._device_factor
        self.most_tokens = 8192 * self._device_factor

    def why_no_cache(self, tokens: int) -> str | None:
        """Why the model cannot use our cache to read a text of this many tokens, if it cannot."""
        if self.no_cache_reason is None and tokens > self._cached_length:
            return f"longrope turns a text's old keys anew past {self._cached_length} tokens"
        return self.no_cache_reason

    def with_window(self, window: int, sinks: Any) -> Window:
        """From now on the context sets no limit, since no query will see further than this."""
        if not hasattr(self._model, "sliding_caches"):
            raise ValueError(
                "window needs our own model of the Llama family, as `load` gives for Llama, "
                f"SmolLM2, Mistral, Qwen2 and Qwen3, but got a {type(self.owner).__name__}"
            )
        caches: Window = self._model.sliding_caches(window, sinks)
        self.context_length = sys.maxsize
        return caches

    @cached_property
    def call_cost_in_keys(self) -> int:
        """How many cached tokens take about as long to read as one more call of the model takes."""
        sizes = [tensor.numel() for tensor in self._tensors() if not nn.parameter.is_lazy(tensor)]
        weights = self._packed_weights + sum(sizes)
        # A call reads every weight, and a weight takes at least a byte.
        tokens = weights // self.cache_bytes_per_token if self.cache_bytes_per_token else 0
        # However small the model, a call costs the time of its Python code.
        return max(tokens, 4096) * self._device_factor

    def forward(self, step: Step) -> Tensor:
        """One forward pass. Returns logits [B, keep, V]."""
        if self.runs_unpadded:  # rare: see `protocol.py`. The usual way is below.
            logits = self._infer(lambda: self._model.forward_unpadded(step))
            return self._checked(logits, len(step.rows), step.keep)
        ids, positions = step.padded(self.device)
        slots = None if step.cache is None else step.cache.slots_for(step.rows, positions)
        return self.call(ids, positions, slots, step.keep)

    def call(self, ids: Tensor, positions: Tensor, cache: Cache | None, keep: int) -> Tensor:
        """The model itself, on ids and positions [B, T]."""
        logits = self._infer(lambda: self._model(ids, positions, cache=cache, keep=keep))
        return self._checked(logits, len(ids), keep)

    def fingerprint(self) -> Fingerprint:
        """All that decides the model's keys at this moment, to tell later if they are stale."""
        autocast = None
        kind = self.device.type
        can_autocast = torch.amp.is_autocast_available(kind) and not self._packed_weights
        if can_autocast and torch.is_autocast_enabled(kind):
            autocast = torch.get_autocast_dtype(kind)
        return take_fingerprint(self._model, self.owner, autocast)

    def _infer(self, forward: Callable[[], Any]) -> Any:
        """In short, `torch.no_grad()` and `eval()` for this one call."""
        # Around each call, not around the loop: a stream's reader runs in between, and may train.
        # `inference_mode` is a faster `no_grad`, but a tensor that a model makes under it can
        # never be used in training. A packed model cannot be trained anyway.
        is_packed = self._packed_weights > 0
        # This guard puts back the modes of autograd and autocast. It is the C++ inside
        # `torch.inference_mode`, whose Python a Ctrl-C could stop half way.
        with torch._C._InferenceMode(is_packed or torch.is_inference_mode_enabled()):
            torch.set_grad_enabled(False)
            if is_packed:  # its kernels take one dtype, and autocast would give them another
                torch.set_autocast_enabled("cpu", False)
            return call_with(without_dropout(self._parts), forward)

    def _checked(self, logits: Any, rows: int, keep: int) -> Tensor:
        expected = (rows, keep, self.vocab_size)
        if (got := logits.shape if isinstance(logits, Tensor) else type(logits)) != expected:
            raise ValueError(f"the model must return logits [B, keep, V] = {expected}, got {got}")
        in_float16 = self._in_float16 or logits.dtype == torch.float16
        if in_float16 and not (logits[:, -1].amax(-1) < torch.inf).all():
            raise ValueError(
                "the model's logits contain NaN or infinity. Its numbers may overflow float16, "
                'which ends at 65,504: use dtype="bfloat16" or "float32"'
            )
        return logits

    def _tensors(self) -> Iterator[Tensor]:
        return itertools.chain(self._module.parameters(), self._module.buffers())
