"""Constrained decoding: bar every token after which the text could no longer match (chapter 12).

A `Constraint` only describes the texts. For a call, `bind` ties it to a tokenizer and makes a
logits processor. That asks a `Reader`, which knows the tokens that may come next: a `Trie` here for
a choice, or llguidance in `grammars.py` for the rest.
"""

import math
import reprlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from . import grammars
from .regexes import portable
from .tokenising import Tokenizer, tokenise


class Reader(Protocol):
    """Has read a row's new tokens so far. It never changes, so rows that fork can share it."""

    def allowed(self) -> Tensor:
        """A new mask [V] of the tokens after which the text can still come to match."""

    def is_match(self) -> bool:
        """Whether the text so far matches in full."""

    def after(self, token_id: int) -> "Reader": ...


@dataclass(frozen=True, eq=False, repr=False)
class Constraint:
    """Pass one as `constraint=`. A row that then ends with "stop" has text that matches in full.

    Make one with `choice`, `regex`, `grammar` or `json_schema`. It can serve any number of rows,
    calls and models.
    """

    _name: str
    _new_reader: Callable[[Tokenizer, int], Reader]

    @classmethod
    def choice(cls, strings: Iterable[str]) -> "Constraint":
        """Exactly one of these strings, spelt in the tokenizer's usual tokens."""
        is_list = isinstance(strings, Iterable) and not isinstance(strings, str)
        given = list(strings) if is_list else []
        if not is_list or not all(isinstance(each, str) for each in given):
            shown = reprlib.repr(given if is_list else strings)
            raise TypeError(f"Constraint.choice needs a list of strings, got {shown}")
        if not given:
            raise ValueError("Constraint.choice needs at least one string")
        return cls(f"choice({reprlib.repr(given)})", partial(_trie_of, given))

    @classmethod
    def regex(cls, pattern: str) -> "Constraint":
        """Text that Python's `re.fullmatch(pattern, text)` accepts."""
        name = f"regex({reprlib.repr(pattern)})"
        return cls(name, partial(grammars.reader, grammars.from_regex(name, portable(pattern))))

    @classmethod
    def grammar(cls, lark_text: str) -> "Constraint":
        """Text that the rule `start` derives, in llguidance's dialect of Lark."""
        name = f"grammar({reprlib.repr(lark_text)})"
        return cls(name, partial(grammars.reader, grammars.from_lark(name, lark_text)))

    @classmethod
    def json_schema(cls, schema: Any, *, whitespace: str = "spaced") -> "Constraint":
        """JSON that is valid under the schema.

        Args:
            schema: a dict, JSON text, or a class with `model_json_schema`, such as pydantic's.
            whitespace: "spaced" writes `{"a": 1, "b": 2}`, and "compact" leaves out those spaces.
                "flexible" lets the model choose, up to a bound.
        """
        grammar = grammars.from_json_schema(schema, whitespace)
        return cls(f"json_schema({reprlib.repr(schema)})", partial(grammars.reader, grammar))

    def __repr__(self) -> str:
        return f"Constraint.{self._name}"

    def bind(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: Collection[int]) -> "Masker":
        """The loops call this, before any model call."""
        if tokenizer is None:
            raise ValueError(f"constraint={self!r} needs a tokenizer")
        try:
            first = State(self._new_reader(tokenizer, vocab_size), list(stop_ids))
            if not first.allowed.any():
                raise ValueError("it allows no first token that this model has")
        except ValueError as error:
            raise ValueError(f"{self!r}: {error}") from None
        return Masker(first, _a_word(tokenizer))


@dataclass(eq=False)
class State:
    """A row's place in its constraint. It remembers its answers, as a step asks more than once."""

    reader: Reader
    stop_ids: list[int]

    @cached_property
    def allowed(self) -> Tensor:
        allowed = self.reader.allowed()
        allowed[self.stop_ids] = self.reader.is_match()  # so a row stops only at a full match
        return allowed

    @cached_property
    def forced(self) -> "tuple[int, State] | None":
        """The only token that can come next and the state after it, unless that is a stop."""
        if self.allowed.count_nonzero() != 1:
            return None
        token_id = int(self.allowed.nonzero())
        if token_id in self.stop_ids:
            return None
        return token_id, State(self.reader.after(token_id), self.stop_ids)


@dataclass(frozen=True)
class Masker:
    """The processor of a bound constraint. `processors.BoundConstraint` describes its methods."""

    first: State
    text_start: list[int]

    def start(self, prompt_ids: list[int]) -> State:
        return self.first

    def apply(self, state: State, logits: Tensor) -> Tensor:
        return logits.where(state.allowed.to(logits.device), -math.inf)

    def advance(self, state: State, token_id: int) -> State:
        if state.forced:
            return state.forced[1]
        return State(state.reader.after(token_id), state.stop_ids)

    def is_last(self, state: State, token_id: int) -> bool:
        if state.stop_ids:  # the row will end at one of those, as any other row does
            return False
        after = self.advance(state, token_id)
        return not after.allowed.any() and after.reader.is_match()

    def forced_ids(self, state: State, limit: int) -> list[int]:
        ids: list[int] = []
        while len(ids) < limit and state.forced:
            token_id, state = state.forced
            ids.append(token_id)
        return ids


@dataclass(eq=False)
class Trie:
    """A tree of token ids, in which each choice is a path from the root."""

    vocab_size: int
    children: dict[int, "Trie"] = field(default_factory=dict)
    ends_here: bool = False

    def allowed(self) -> Tensor:
        allowed = torch.zeros(self.vocab_size, dtype=torch.bool, device="cpu")
        allowed[list(self.children)] = True
        return allowed

    def is_match(self) -> bool:
        return self.ends_here

    def after(self, token_id: int) -> "Trie":
        return self.children[token_id]


def _trie_of(strings: list[str], tokenizer: Tokenizer, vocab_size: int) -> Trie:
    root = Trie(vocab_size)
    for string in strings:
        node = root
        for token_id in _spelling(string, tokenizer, vocab_size):
            node = node.children.setdefault(token_id, Trie(vocab_size))
        node.ends_here = True
    return root


def _spelling(string: str, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    """Ids that add exactly this string to a text. SentencePiece puts a space before a text."""
    tokenise("a choice", string, tokenizer, special=False)  # refuses what is not Unicode
    encode = partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
    decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    word = _a_word(tokenizer)
    for before, text in (("", string), ("", string.removeprefix(" ")), ("\n", string)):
        ids = encode(before + text)[len(encode(before)) :]
        if decode(word + ids) == decode(word) + string and max(ids, default=0) < vocab_size:
            return ids
    raise ValueError(f"the model's tokens cannot spell {reprlib.repr(string)}")


def _a_word(tokenizer: Tokenizer) -> list[int]:
    """Ids to decode others after, since some tokenizers drop a space at the start of a text."""
    return list(tokenizer.encode("a", add_special_tokens=False))
