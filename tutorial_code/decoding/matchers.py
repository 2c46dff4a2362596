"""A matcher follows a row's tokens through a constraint, and says which may come next."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor


class Matcher(Protocol):
    """Has read a row's new tokens so far. It never changes, so rows that fork can share it."""

    def allowed(self) -> Tensor:
        """A new mask [V] of the tokens after which the text can still come to match."""

    def is_match(self) -> bool:
        """Whether the text so far matches in full."""

    def after(self, token_id: int) -> "Matcher": ...


@dataclass(eq=False)
class Trie:
    """A tree of token ids. Each path from the root is a choice, or leads to another matcher."""

    vocab_size: int
    children: dict[int, Matcher] = field(default_factory=dict)
    ends_here: bool = False

    def allowed(self) -> Tensor:
        allowed = torch.zeros(self.vocab_size, dtype=torch.bool, device="cpu")
        allowed[list(self.children)] = True
        return allowed

    def is_match(self) -> bool:
        return self.ends_here

    def after(self, token_id: int) -> Matcher:
        return self.children[token_id]
