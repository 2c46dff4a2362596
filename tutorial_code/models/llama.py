"""One model for Llama, SmolLM2, Mistral, Qwen2 and Qwen3. Shapes are as in `protocol.py`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Attention, attention_mask, fused_attention
from .configs import context_length, head_sizes, require_fields, rope_settings, special_ids
from .packable import Packable
from .protocol import Cache
from .rope import Rope, rotate
from .windowed import windowed


class Block(nn.Module):
    """Attention, then a gated MLP. Each reads the normalised stream and adds its result to it."""

    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        family, C, inner = config.model_type, config.hidden_size, config.intermediate_size
        H, Hkv, D = head_sizes(config)
        self.layer, self.heads, self.kv_heads, self.head_dim = layer, H, Hkv, D
        self.window: int | None = None
        if family == "mistral" or (
            family != "llama" and config.layer_types[layer] == "sliding_attention"
        ):
            self.window = config.sliding_window
        bias = family in ("llama", "qwen3") and config.attention_bias
        mlp_bias = family == "llama" and config.mlp_bias

        # Matrices that read the same input are stacked: one large product beats several small.
        self.attention_norm = nn.RMSNorm(C, config.rms_norm_eps)
        self.qkv = nn.Linear(C, (H + 2 * Hkv) * D, bias=bias or family == "qwen2")
        self.q_norm = nn.RMSNorm(D, config.rms_norm_eps) if family == "qwen3" else None
        self.k_norm = nn.RMSNorm(D, config.rms_norm_eps) if family == "qwen3" else None
        self.out = nn.Linear(H * D, C, bias=bias)
        self.mlp_norm = nn.RMSNorm(C, config.rms_norm_eps)
        self.gate_up = nn.Linear(C, 2 * inner, bias=mlp_bias)
        self.down = nn.Linear(inner, C, bias=mlp_bias)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        rope: tuple[Tensor, Tensor],
        mask: Tensor,
        cache: Cache | None,
        attention: Attention,
    ) -> Tensor:
        B, T, _ = x.shape
        H, Hkv, D = self.heads, self.kv_heads, self.head_dim
        qkv = self.qkv(self.attention_norm(x)).view(B, T, -1, D).transpose(1, 2)
        qk, v = qkv.split_with_sizes([H + Hkv, Hkv], 1)
        if self.q_norm is not None and self.k_norm is not None:
            qk = torch.cat([self.q_norm(qk[:, :H]), self.k_norm(qk[:, H:])], 1)
        q, k = rotate(qk, *rope).split_with_sizes([H, Hkv], 1)
        if cache is not None:
            k, v = cache.update(self.layer, k, v, positions)
        x = x + self.out(attention(q, k, v, mask, D**-0.5).transpose(1, 2).reshape(B, T, -1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate).mul_(up))


class Llama(Packable):
    """Built from a transformers config. Set `attention` to use your own attention function."""

    def __init__(self, config: Any, attention: Attention = fused_attention) -> None:
        super().__init__()
        require_fields(config, hidden_act=("silu", "swish"), rope_interleaved=(False,))
        self.config, self.attention = config, attention
        self.vocab_size, self.context_length = config.vocab_size, context_length(config)
        self.bos_id, self.eos_ids = special_ids(config)
        _, Hkv, D = head_sizes(config)
        self.rope, self._kv_size = Rope(D, rope_settings(config)[0]), 2 * Hkv * D
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        blocks = [Block(config, layer) for layer in range(config.num_hidden_layers)]
        self.blocks, self.windows = nn.ModuleList(blocks), [block.window for block in blocks]
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(
        self, ids: Tensor, positions: Tensor, cache: Cache | None = None, keep: int = 1
    ) -> Tensor:
        x = self.embed(ids)
        if getattr(cache, "key_positions", None) is not None:  # only under `generate(window=...)`
            rope, masks, attention = windowed(cache, self.rope, x.dtype, self.windows)
        else:
            rope, attention = self.rope.tables(positions, x.dtype), self.attention
            masks = {w: attention_mask(positions, cache is not None, w) for w in set(self.windows)}
        for block, window in zip(self.blocks, self.windows, strict=True):
            x = block(x, positions, rope, masks[window], cache, attention)
        return self.head(self.norm(x[:, -keep:]))

    def check_window(self) -> None:
        if self.attention is not fused_attention:
            raise ValueError("window brings its own attention function, so load without attention=")

    @property
    def cache_bytes_per_token(self) -> int:
        return len(self.blocks) * self._kv_size * self.embed.weight.dtype.itemsize

    @staticmethod
    def from_checkpoint(name: str, read: Callable[[str], Tensor]) -> Tensor:
        """Our parameter of this name, put together from the checkpoint's tensors."""
        *path, module, kind = name.split(".")
        layer = f"layers.{path[1]}." if path else ""
        parts = [read(f"{layer}{theirs}.{kind}") for theirs in _THEIR_NAMES[module].split()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


_THEIR_NAMES = {
    "embed": "embed_tokens",
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate_up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
    "norm": "norm",
    "head": "lm_head",
}
