"""All that the loops know about a model, and all that a model knows about a cache.

Shapes: B rows, T tokens in this call, S cache slots, H query heads, Hkv key/value heads,
D head size, C hidden width, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor


class Cache(Protocol):
    """A cache as a model sees it: one of ours, the `Slots` of one, or a reader's own."""

    @property
    def lengths(self) -> list[int]:
        """How many tokens each row holds."""

    def update(self, layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Store k and v [B, Hkv, T, D]. Returns [B, Hkv, S, D], with S = highest position + 1."""


class Model(Protocol):
    """What every model has. `ready.py` also looks for four things that a model may have:

    - `cache_bytes_per_token`, so that too large a cache is refused before it is allocated.
    - `no_cache_reason`, a sentence that says why it cannot use our cache.
    - `forward_unpadded(step) -> logits [B, keep, V]`, which is given each `steps.Step` whole.
    - `sliding_caches(window, sinks) -> Window`, which serves `generate(window=...)`.
    """

    vocab_size: int
    context_length: int
    bos_id: int | None

    @property
    def eos_ids(self) -> Sequence[int]: ...

    def __call__(
        self, ids: Tensor, positions: Tensor, cache: Cache | None = None, keep: int = 1
    ) -> Tensor:
        """Logits [B, keep, V] for the last columns of ids [B, T]. A pad has position -1."""


class Window(Protocol):
    """A call's `window` and `sinks`, which the model has checked."""

    most_keys: int  # the window and the most sinks

    def check_count(self, prompts: int) -> None: ...

    def new_cache(
        self, prompt_numbers: Sequence[int], check_memory: Callable[[int], None], allocate: Any
    ) -> Any:
        """An empty `BaseCache`, with a row for each of these prompts."""


class UnsupportedError(ValueError):
    """A checkpoint asks for something that our own models do not implement."""
