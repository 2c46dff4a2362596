"""transformers' own models, on our protocol.

transformers lets us supply the attention function, and hands it each layer's new keys and values.
That is all that we need: ours stores them in our cache and applies our mask. So the model runs as
if it had no cache, and we depend on none of transformers' cache classes, which change often.
"""

import copy
import inspect
import math
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..cache import cache_bytes
from ..models.attention import Attention, attention_mask, fused_attention
from ..models.configs import (
    context_length,
    head_sizes,
    require_fields,
    require_transformers,
    rope_settings,
    special_ids,
)
from ..models.overrides import Override, call_with
from ..models.packable import Packable
from ..models.protocol import Cache, UnsupportedError
from ..models.rope import KINDS
from .wrappers import decoder_layers, unwrap

# Each is tested against transformers. Others may run without error and still be wrong.
MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
    *("gemma3", "ministral", "phi3", "gpt2", "gpt_neox", "opt"),
)


def wrap_model(model: Any) -> Any:
    """Take a model that fits `protocol.py` as it is. Wrap one of transformers' so that it does."""
    model = unwrap(model)
    needed = ("vocab_size", "context_length", "bos_id", "eos_ids")
    missing = [name for name in needed if not hasattr(model, name)]
    if not missing and callable(model):
        return model
    if not hasattr(getattr(model, "config", None), "model_type") or not hasattr(model, "generate"):
        raise TypeError(
            f"model must be a transformers causal LM or follow the model protocol, but this "
            f"{type(model).__name__} has no {', '.join(missing) or '__call__'}"
        )
    if model.config.is_encoder_decoder:
        raise TypeError(f"model must be a causal LM, but {model.config.model_type} has an encoder")
    return Adapter(model)


class Adapter(Packable):
    """A transformers causal LM. If `no_cache_reason` is set, it runs row by row and uncached."""

    def __init__(self, hf_model: Any, attention: Attention | None = None) -> None:
        super().__init__()
        require_transformers("running a transformers model")
        from transformers import AttentionInterface

        AttentionInterface.register(__name__, _attend)
        self.training = False  # not eval(), which would change the caller's model
        self.hf_model, self.attention = hf_model, attention or fused_attention
        self.config = config = hf_model.config.get_text_config()
        self.vocab_size, self.context_length = config.vocab_size, context_length(config)
        self.bos_id, self.eos_ids = special_ids(
            getattr(hf_model, "generation_config", None), hf_model.config, config
        )
        self.no_cache_reason = _why_no_cache(hf_model)
        self._ropes = ropes = {rope["rope_type"]: rope for rope in rope_settings(config)}
        # Past its trained length, longrope changes to other frequencies, for the old keys too.
        self.cached_length = sys.maxsize
        if "longrope" in ropes:
            self.cached_length = ropes["longrope"]["original_max_position_embeddings"]
        if attention is not None:
            if self.no_cache_reason:
                raise ValueError(f"attention= cannot be used: {self.no_cache_reason}")
            if cap := getattr(config, "attn_logit_softcapping", None):
                raise ValueError(
                    f"attention= cannot apply the model's attn_logit_softcapping={cap}"
                )

    @property
    def cache_bytes_per_token(self) -> int:
        _, kv_heads, head_dim = head_sizes(self.config)
        return cache_bytes(
            self.config.num_hidden_layers, kv_heads, head_dim, 1, self.hf_model.dtype
        )

    def forward(
        self, ids: Tensor, positions: Tensor, cache: Cache | None = None, keep: int = 1
    ) -> Tensor:
        if self.no_cache_reason or int(positions.max()) >= self.cached_length:
            if cache is not None:
                reason = self.no_cache_reason or f"the text has over {self.cached_length} tokens"
                raise ValueError(f"cache must be None: {reason}")
            run = self._as_it_is if self.no_cache_reason else self._with_our_attention
            return self._row_by_row(run, ids, positions, keep)
        return self._with_our_attention(ids, positions, keep, cache)

    def _with_our_attention(
        self, ids: Tensor, positions: Tensor, keep: int, cache: Cache | None = None
    ) -> Tensor:
        call = _Call(positions, cache, self.attention)

        def run() -> Tensor:
            _CALL.set(call)
            return self.hf_model(
                input_ids=ids,
                position_ids=positions.clamp(min=0),
                use_cache=False,
                logits_to_keep=keep,
                return_dict=True,
            ).logits

        ours = self.config, "_attn_implementation_internal", __name__
        logits = call_with([ours, *self._own_ropes()], run)
        layers = min(len(decoder_layers(self.hf_model)), self.config.num_hidden_layers)
        if call.layers < layers:
            raise RuntimeError(
                f"only {call.layers} of {layers} layers used our attention function: has this "
                "model's attention been patched?"
            )
        return logits[:, -keep:]

    def _as_it_is(self, ids: Tensor, positions: Tensor, keep: int) -> Tensor:
        """With no pads, no cache and no positions given, a model has nothing to misread."""
        options: dict[str, Any] = {"use_cache": False, "logits_to_keep": keep, "return_dict": True}
        options["attention_mask"] = torch.ones_like(ids)
        accepted = inspect.signature(self.hf_model.forward).parameters
        options = {name: value for name, value in options.items() if name in accepted}

        def run() -> Tensor:
            if "dynamic" in self._ropes:  # a short text resets what a longer row left behind
                self.hf_model(input_ids=ids[:, :1])
            return self.hf_model(input_ids=ids, **options).logits

        return call_with(self._own_ropes(), run)

    def _own_ropes(self) -> list[Override]:
        """Copies of the RoPE modules, if they rewrite their frequencies for a text's length."""
        if not self._ropes.keys() & {"dynamic", "longrope"}:
            return []
        return [
            (parent, name, _with_own_buffers(part))
            for parent in self.hf_model.modules()
            for name, part in parent.named_children()
            if "rope_type" in vars(part)
        ]

    def _row_by_row(
        self, run: Callable[..., Tensor], ids: Tensor, positions: Tensor, keep: int
    ) -> Tensor:
        result = torch.zeros(len(ids), keep, self.vocab_size, device=ids.device)
        for row, real in enumerate(positions >= 0):
            if count := int(real[-keep:].sum()):
                logits = run(ids[row, real][None], positions[row, real][None], keep)
                result[row, real[-keep:]] = logits[0, -count:, : self.vocab_size].to(result)
        return result


def _with_own_buffers(part: nn.Module) -> nn.Module:
    own = copy.copy(part)
    own._buffers = {name: buffer.clone() for name, buffer in part.named_buffers(recurse=False)}
    return own


def _why_no_cache(hf_model: Any) -> str | None:
    config, kind = hf_model.config.get_text_config(), type(hf_model)
    try:
        require_fields(hf_model.config, model_type=MODEL_TYPES)
        require_fields(
            config,
            is_causal=(True,),
            use_bidirectional_attention=(False,),
            add_cross_attention=(False,),
            reorder_and_upcast_attn=(False,),
            # 4.57 does not tell an attention function of these two.
            scale_attn_weights=(True,),
            scale_attn_by_inverse_layer_idx=(False,),
        )
        for rope in rope_settings(config):
            if rope["rope_type"] not in (*KINDS, "longrope"):  # other kinds change old keys
                raise UnsupportedError(f"rope_type={rope['rope_type']!r}")
        if not kind.__module__.startswith("transformers.models."):
            raise UnsupportedError("code from outside transformers")
    except UnsupportedError as error:
        return f"{kind.__name__} ({error}) is not among the models that are tested with our cache"
    return None


@dataclass
class _Call:
    """What our attention function needs to know about the forward pass that is under way."""

    positions: Tensor
    cache: Cache | None
    attention: Attention
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by window
    layers: int = 0


_CALL: ContextVar[_Call] = ContextVar("call")  # each `call_with` has its own


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    call = _CALL.get()
    call.layers += 1
    positions, window = call.positions.to(q.device), options.get("sliding_window")
    if call.cache is not None:
        k, v = call.cache.update(call.layers - 1, k, v, positions)
    if window not in call.masks:
        call.masks[window] = attention_mask(positions, call.cache is not None, window)
    mask, scale = call.masks[window].to(q.device), options.get("scaling") or q.shape[-1] ** -0.5
    if cap := options.get("softcap"):  # Gemma 2 squashes its scores, which no fused kernel does
        grouped = q.unflatten(1, (k.shape[1], -1)).flatten(2, 3)  # [B, Hkv, group * T, D]
        scores = (grouped @ k.transpose(-1, -2) * scale).view(*q.shape[:3], -1)
        weights = (cap * torch.tanh(scores / cap)).masked_fill(~mask, -math.inf).float().softmax(-1)
        out = (weights.to(v.dtype).view(*grouped.shape[:3], -1) @ v).view(q.shape)
    else:
        out = call.attention(q, k, v, mask, scale)
    return out.transpose(1, 2).contiguous(), None
