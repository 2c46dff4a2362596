"""Name a mistake in the model, by making it in minimal.py and getting the reader's logits."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tutorial_code import minimal
from tutorial_code.minimal import attend, mlp, read_config, rope

from .failure import ATTENTION, MODEL, POSITIONS
from .reference import right_logits, were_computed


def rope_on_neighbours(x: Tensor, positions: Tensor, theta: float) -> Tensor:
    # Queries and keys are reordered alike, so their products need no reordering back.
    return rope(torch.cat([x[..., 0::2], x[..., 1::2]], -1), positions, theta)


def attend_with_repeat(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    group = q.shape[1] // k.shape[1]
    return attend(q, k.repeat(1, group, 1, 1), v.repeat(1, group, 1, 1), mask)


def config_with(**fields: Any) -> Callable[[Path], minimal.Config]:
    return lambda folder: read_config(folder)._replace(**fields)


# The function to replace, its wrong version, the end of "Your logits are what comes out if", and
# the chapter.
SLIPS: list[tuple[str, Callable[..., object], str, str]] = [
    (
        "rope",
        rope_on_neighbours,
        "RoPE pairs each number with its neighbour. Here number i pairs with number i + D / 2, "
        "where D is the head size.",
        POSITIONS,
    ),
    ("rope", lambda x, *_: x, "RoPE does not turn the queries and keys at all.", POSITIONS),
    (
        "rope",
        lambda x, positions, theta: rope(x, -positions, theta),
        "RoPE turns the wrong way. Check the signs of the sines.",
        POSITIONS,
    ),
    (
        "attend",
        attend_with_repeat,
        "the key/value heads are repeated as 0, 1, 0, 1. Neighbouring query heads share one, "
        "so the order is 0, 0, 1, 1, as repeat_interleave gives it.",
        ATTENTION,
    ),
    (
        "attend",
        lambda q, k, v, mask: attend(q * q.shape[-1] ** 0.5, k, v, mask),
        "the attention scores are not divided by the square root of the head size.",
        ATTENTION,
    ),
    (
        "attend",
        lambda q, k, v, mask: attend(q, k, v, torch.ones_like(mask)),
        "there is no causal mask, so that a token sees the tokens after it.",
        ATTENTION,
    ),
    (
        "mlp",
        lambda x, gate, up, down: mlp(x, up, gate, down),
        "gate_proj and up_proj are swapped. silu belongs on the gate.",
        MODEL,
    ),
    (
        "read_config",
        config_with(tied=True),
        "the embedding is the last linear layer, although tie_word_embeddings is false.",
        MODEL,
    ),
    *(
        ("read_config", config_with(**{field: value}), f"{name} is not read from config.json.", at)
        for field, name, values, at in [
            ("theta", "rope_theta", (10_000, 100_000), POSITIONS),
            ("eps", "rms_norm_eps", (1e-5, 1e-6), MODEL),
        ]
        for value in values
    ),
]


def known_slip(folder: Path, prompt: list[int], seen: list[Tensor]) -> tuple[str, str] | None:
    """A sentence and a chapter, if one slip explains the logits seen after this prompt."""
    for name, wrong, sentence, chapter in SLIPS:
        with patch.object(minimal, name, wrong):
            if were_computed(right_logits(folder, prompt, [0])[0], seen):
                return f"Your logits are what comes out if {sentence}", chapter
    return None
