"""GPT-2, which learns a vector for each absolute position. Shapes are as in `protocol.py`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..cache import cache_bytes
from .attention import Attention, attention_mask, fused_attention
from .configs import head_sizes, require_fields, special_ids
from .packable import Packable
from .protocol import Cache

_GELU = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "none"}


class Block(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        C, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        self.layer, self.heads = layer, config.n_head
        self.scale = (C // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= layer + 1
        self.attention_norm = nn.LayerNorm(C, config.layer_norm_epsilon)
        self.qkv = nn.Linear(C, 3 * C)
        self.out = nn.Linear(C, C)
        self.mlp_norm = nn.LayerNorm(C, config.layer_norm_epsilon)
        self.up = nn.Linear(C, inner)
        self.gelu = nn.GELU(_GELU[config.activation_function])
        self.down = nn.Linear(inner, C)

    def forward(
        self, x: Tensor, positions: Tensor, mask: Tensor, cache: Cache | None, attention: Attention
    ) -> Tensor:
        B, T, C = x.shape
        qkv = self.qkv(self.attention_norm(x)).view(B, T, 3 * self.heads, -1)
        q, k, v = qkv.transpose(1, 2).chunk(3, 1)
        if cache is not None:
            k, v = cache.update(self.layer, k, v, positions)
        x = x + self.out(attention(q, k, v, mask, self.scale).transpose(1, 2).reshape(B, T, C))
        return x + self.down(self.gelu(self.up(self.mlp_norm(x))))


class GPT2(Packable):
    """Built from a transformers config. Set `attention` to use your own attention function."""

    def __init__(self, config: Any, attention: Attention = fused_attention) -> None:
        super().__init__()
        require_fields(
            config,
            activation_function=tuple(_GELU),
            add_cross_attention=(False,),
            reorder_and_upcast_attn=(False,),
        )
        self.config, self.attention = config, attention
        self.vocab_size, self.context_length = config.vocab_size, config.n_positions
        self.bos_id, self.eos_ids = special_ids(config)
        self.embed = nn.Embedding(config.vocab_size, config.n_embd)
        self.embed_position = nn.Embedding(config.n_positions, config.n_embd)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.norm = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.head = nn.Linear(config.n_embd, config.vocab_size, bias=False)

    def forward(
        self, ids: Tensor, positions: Tensor, cache: Cache | None = None, keep: int = 1
    ) -> Tensor:
        x = self.embed(ids) + self.embed_position(positions.clamp(min=0))
        mask = attention_mask(positions, cache is not None)
        for block in self.blocks:
            x = block(x, positions, mask, cache, self.attention)
        return self.head(self.norm(x[:, -keep:]))

    @property
    def cache_bytes_per_token(self) -> int:
        _, heads, head_dim = head_sizes(self.config)
        return cache_bytes(len(self.blocks), heads, head_dim, 1, self.embed.weight.dtype)

    @staticmethod
    def from_checkpoint(name: str, read: Callable[[str], Tensor]) -> Tensor:
        """Our parameter of this name. The checkpoint's blocks store their matrices transposed."""
        *path, module, kind = name.split(".")
        if not path:
            return read(f"{_THEIR_NAMES[module]}.{kind}")
        return read(f"h.{path[1]}.{_THEIR_NAMES[module]}.{kind}").t()


_THEIR_NAMES = {
    "embed": "wte",
    "embed_position": "wpe",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "norm": "ln_f",
    "head": "lm_head",
}
