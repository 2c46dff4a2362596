"""All that the engine knows about a model, and all that a model knows about a cache.

Shapes: B rows, T tokens in this call, S cache slots, H query heads, Hkv key/value heads,
D head size, C hidden width, V vocabulary.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor


class Cache(Protocol):
    """A cache as a model sees it: the engine's `Slots`, a `KVCache`, or a reader's own."""

    @property
    def lengths(self) -> list[int]:
        """How many tokens each row holds."""

    def update(self, layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Store k and v [B, Hkv, T, D]. Returns [B, Hkv, S, D], with S = highest position + 1."""


# Keys and values in our pages; those and a recurrent state; the model's own cache; or no cache.
CacheKind = Literal["paged", "hybrid", "own", "none"]


@dataclass(frozen=True)
class CachePlan:
    """What a model keeps between two tokens. Only the paged kind can be rewound."""

    kind: CacheKind = "paged"
    reason: str = ""  # why it is not paged
    takes_pads: bool = False  # on its own cache, so that rows can run together
    takes_chunks: bool = True  # if not, a hybrid can go on from a state by only one token a pass
    max_length: int = sys.maxsize  # a longer text is computed again, and follows `beyond`
    beyond: "CachePlan | None" = None


class Vocabulary(Protocol):
    """What is needed to turn a prompt into ids."""

    vocab_size: int
    context_length: int
    bos_id: int | None


class Model(Vocabulary, Protocol):
    """What every model has. It may also declare these:

    - `cache_bytes_per_token`, so that too large a cache is refused before it is allocated.
    - `cache_plan`, a `CachePlan`, if it is not paged at every length.
    - `forward_unpadded(step) -> logits [B, keep, V]`, which takes a `ModelInput`, with no pads.
    - `check_window()`, if it can attend over sinks and a window, as `windowed.py` does.
    """

    @property
    def eos_ids(self) -> Sequence[int]: ...

    def __call__(
        self, ids: Tensor, positions: Tensor, cache: Cache | None = None, keep: int = 1
    ) -> Tensor:
        """Logits [B, keep, V] for the last columns of ids [B, T]. A pad has position -1."""


class UnsupportedError(ValueError):
    """A checkpoint asks for something that our own models do not implement."""
