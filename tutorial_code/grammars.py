"""llguidance, behind `Constraint.regex`, `grammar` and `json_schema`. Nothing else imports it.

llguidance never raises for a bad grammar or token: it goes into an error state, in which it allows
only EOS. That would pass for a match, so every call here is followed by a look at that state.
"""

import json
import reprlib
from copy import copy
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .tokenising import Tokenizer

MOST_WHITESPACE = 20  # characters in a row. With no bound, a model can write newlines for ever.
_FIXED = {"whitespace_flexible": False, "whitespace_pattern": None}
_FLEXIBLE = rf"[\x20\x0A\x0D\x09]{{1,{MOST_WHITESPACE}}}"
WHITESPACE: dict[str, dict[str, Any]] = {
    "spaced": {"item_separator": ", ", "key_separator": ": ", **_FIXED},
    "compact": {"item_separator": ",", "key_separator": ":", **_FIXED},
    "flexible": {"item_separator": ",", "key_separator": ":", "whitespace_pattern": _FLEXIBLE},
}
_UNUSED_EOS = "<|an EOS for llguidance alone|>"
# Each takes half a second to build. By tokenizer, and then by its size and the model's.
_VOCABULARIES: WeakKeyDictionary[Any, dict[tuple[int, int], Any]] = WeakKeyDictionary()


def from_regex(name: str, pattern: str) -> str:
    return _checked(name, _matcher_class().grammar_from_regex(pattern))


def from_lark(name: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"Constraint.grammar needs the grammar's text, got {reprlib.repr(text)}")
    return _checked(name, _matcher_class().grammar_from_lark(text))


def from_json_schema(schema: Any, whitespace: str) -> str:
    if not isinstance(whitespace, str) or whitespace not in WHITESPACE:
        raise ValueError(f"whitespace must be one of {list(WHITESPACE)}, got {whitespace!r}")
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        text = schema.removeprefix("\ufeff") if isinstance(schema, str) else json.dumps(schema)
        schema = json.loads(text, parse_int=_exact_integer)
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be a JSON object, got {reprlib.repr(schema)}")
        # A schema can itself ask llguidance to pass over what it cannot enforce.
        strict = {"lenient": False, "coerce_one_of": False, **WHITESPACE[whitespace]}
        grammar = _matcher_class().grammar_from_json_schema(json.dumps(schema), overrides=strict)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"Constraint.json_schema: {error}") from None
    return _checked("json_schema", grammar)


def _exact_integer(digits: str) -> int:
    if abs(number := int(digits)) > 2**53:  # llguidance holds numbers as floats
        raise ValueError(f"the integer {digits} is beyond 2**53, and cannot be enforced exactly")
    return number


def _checked(name: str, grammar: str) -> str:
    is_error, messages = _matcher_class().validate_grammar_with_warnings(grammar)
    if is_error:
        raise ValueError(f"Constraint.{name} cannot be enforced: {messages[0].strip()}")
    return grammar


def _matcher_class() -> Any:
    if not find_spec("llguidance"):
        raise ImportError("a regex, grammar or schema needs llguidance: pip install llguidance")
    from llguidance import LLMatcher

    return LLMatcher


@dataclass(frozen=True)
class MatcherReader:
    """A `constraints.Reader`. A matcher changes as it reads, so each token gets a copy."""

    matcher: Any
    vocab_size: int
    unused_eos: int

    def allowed(self) -> Tensor:
        bias = bytearray(self.matcher.compute_logit_bias())  # a byte for each token; 0 bars it
        self.check()
        bias[self.unused_eos] = 0
        return torch.frombuffer(bias, dtype=torch.uint8)[: self.vocab_size] != 0

    def is_match(self) -> bool:
        return bool(self.matcher.is_accepting())

    def after(self, token_id: int) -> "MatcherReader":
        reader = replace(self, matcher=self.matcher.deep_copy())
        reader.matcher.consume_token(token_id)
        reader.check()
        return reader

    def check(self) -> None:
        if self.matcher.is_error():
            reason = self.matcher.get_error().partition("<state>")[0].strip()
            reason = reason.replace("NoExtensionBias", "no token can come next")
            raise ValueError(f"llguidance cannot follow the constraint: {reason}")


def reader(grammar: str, tokenizer: Tokenizer, vocab_size: int) -> MatcherReader:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"llguidance needs a fast tokenizer, not a {type(tokenizer).__name__}")
    built, sizes = _VOCABULARIES.setdefault(tokenizer, {}), (len(tokenizer), vocab_size)
    if sizes not in built:
        built[sizes] = _vocabulary(tokenizer, vocab_size)
    matcher = _matcher_class()(built[sizes], grammar, log_level=0)
    return MatcherReader(matcher, vocab_size, built[sizes].eos_token)


def _vocabulary(tokenizer: Tokenizer, vocab_size: int) -> Any:
    """llguidance's tokenizer. It must have an EOS, but a call's own stop ids are what end a row."""
    from llguidance import LLTokenizer, TokenizerWrapper
    from tokenizers import decoders

    backend = copy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    if isinstance(backend.decoder, decoders.Metaspace):  # llguidance knows it only in this form
        space = decoders.Replace(backend.decoder.replacement, " ")
        backend.decoder = decoders.Sequence([space, decoders.ByteFallback()])
    backend.add_special_tokens([_UNUSED_EOS])
    size = max(vocab_size, max(backend.get_vocab().values()) + 1)
    plain = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=backend.token_to_id(_UNUSED_EOS))
    return LLTokenizer(TokenizerWrapper(_TextOnly(plain)))


class _TextOnly:
    """Spells forced text, such as "</s>", with no special token, which would add no text."""

    def __init__(self, plain: Any) -> None:
        self.plain, self.eos_token_id, self.bos_token_id = plain, plain.eos_token, None
        self.tokens = [plain.decode_bytes([i]) for i in range(plain.vocab_size)]
        self.special_token_ids = [i for i in range(plain.vocab_size) if plain.is_special_token(i)]

    def __call__(self, text: bytes) -> list[int]:
        ids: list[int] = []
        for i in self.plain.tokenize_bytes(text):
            if not self.plain.is_special_token(i):
                ids.append(i)
            elif self.tokens[i] in text:
                ids += self.plain.greedy_tokenize(self.tokens[i].decode())
            else:  # an <unk>: no token spells what comes next
                break
        return ids
