"""Any model that the loops accept, made ready to call. What it can do is found out here, once."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..steps import Step
from .adapter import Adapter, without_lora_wrapper
from .fingerprint import Fingerprint, take_fingerprint
from .packable import Packable
from .protocol import Cache


def on_protocol(model: Any) -> "ReadyModel":
    """Take a model that follows `protocol.py` as it is, and a transformers model in an adapter."""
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
    return ReadyModel(Adapter(without_lora_wrapper(model)))


class ReadyModel:
    """A model on the protocol, with a value for each thing that the protocol leaves optional."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._module = model if isinstance(model, nn.Module) else nn.Module()
        self._parts = list(self._module.modules())
        self._packed_weights = model.packed_weights if isinstance(model, Packable) else 0
        # The caller's own object. An adapter around it may be made anew for each call.
        self.owner = model.hf_model if isinstance(model, Adapter) else model

        self.vocab_size: int = model.vocab_size
        self.context_length: int = model.context_length
        self.bos_id: int | None = model.bos_id
        self.eos_ids: list[int] = list(model.eos_ids)
        self.device = next((tensor.device for tensor in self._tensors()), torch.device("cpu"))
        self.takes_steps = hasattr(model, "run_step")
        self.no_cache_reason: str | None = getattr(model, "no_cache_reason", None)
        self.cache_bytes_per_token: int = (
            0 if self.no_cache_reason else getattr(model, "cache_bytes_per_token", 0)
        )
        # A call reads every weight, however few its tokens. On a CPU, that takes about as long as
        # the arithmetic for 16 more tokens. The figure for a GPU is an estimate, not measured.
        self._speed_up = 1 if self.device.type == "cpu" else 32
        self.tokens_per_call = 16 * self._speed_up

    @cached_property
    def keys_per_call(self) -> int:
        """How many cached tokens take about as long to read as one more call of the model takes."""
        weights = self._packed_weights + sum(tensor.numel() for tensor in self._tensors())
        tokens = weights // self.cache_bytes_per_token if self.cache_bytes_per_token else 0
        return max(tokens, 4096) * self._speed_up  # for a small model, Python sets the least cost

    def forward(self, step: Step) -> Tensor:
        """One forward pass. Returns logits [B, keep, V]."""
        if self.takes_steps:
            with self._for_inference():
                return self._checked(self._model.run_step(step), len(step.rows), step.keep)
        ids, positions = step.padded(self.device)
        slots = None if step.cache is None else step.cache.plan(step.rows, positions)
        return self.call(ids, positions, slots, step.keep)

    def call(self, ids: Tensor, positions: Tensor, cache: Cache | None, keep: int) -> Tensor:
        """The model itself, on ids and positions [B, T]."""
        with self._for_inference():
            logits = self._model(ids, positions, cache=cache, keep=keep)
        return self._checked(logits, len(ids), keep)

    def fingerprint(self) -> Fingerprint:
        """All that decides the model's keys at this moment, to tell later if they are stale."""
        autocast = None
        kind = self.device.type
        can_autocast = torch.amp.is_autocast_available(kind) and not self._packed_weights
        if can_autocast and torch.is_autocast_enabled(kind):
            autocast = torch.get_autocast_dtype(kind)
        return take_fingerprint(self._model, self.owner, autocast)

    @contextmanager
    def _for_inference(self) -> Iterator[None]:
        # Around each call, not around the loop: a stream's reader runs in between, and may train.
        with ExitStack() as modes:
            for part in self._parts:
                if part.training:
                    modes.callback(setattr, part, "training", True)
                    part.training = False
            modes.enter_context(torch.no_grad())
            # Inference mode is faster, but a table that a model builds in it can never be used in
            # training. A packed model cannot be trained anyway, and its kernels take one dtype.
            if self._packed_weights:
                modes.enter_context(torch.inference_mode())
                modes.enter_context(torch.autocast("cpu", enabled=False))
            yield

    def _checked(self, logits: Any, rows: int, keep: int) -> Tensor:
        expected = (rows, keep, self.vocab_size)
        if (got := logits.shape if isinstance(logits, Tensor) else type(logits)) != expected:
            raise ValueError(f"the model must return logits [B, keep, V] = {expected}, got {got}")
        return logits

    def _tensors(self) -> Iterator[Tensor]:
        return itertools.chain(self._module.parameters(), self._module.buffers())
