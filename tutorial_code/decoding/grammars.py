"""llguidance, behind `Constraint.regex`, `grammar` and `json_schema`. Nothing else imports it.

llguidance never raises for a bad grammar or token: it goes into an error state, in which it allows
only EOS. That would pass for a match, so every call here is followed by a look at that state.
"""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..text.tokenising import Tokenizer

_UNUSED_EOS = "<|an EOS for llguidance alone|>"
_STACK_BYTES, _STACK_LOCK = 200 * 2**20, threading.Lock()
# Each takes a second to build. By tokenizer, and then by all else that it was built from.
_VOCABULARIES: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def require(*packages: str) -> None:
    for name in packages:
        if not find_spec(name):
            raise ImportError(f"this constraint needs {name}: pip install {' '.join(packages)}")


def _llguidance() -> Any:
    require("llguidance")
    import llguidance

    return llguidance


def _limits() -> Any:
    """Far above llguidance's own, since a step that gave up would end its whole batch."""
    return _llguidance().LLParserLimits(
        max_items_in_row=10**6,
        step_max_items=10**8,
        initial_lexer_fuel=10**7,
        step_lexer_fuel=10**7,
        verbose_errors=False,
    )


def _compiled(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """llguidance recurses into each rule, and 3,000 in a chain would overflow a usual stack."""

    def on_a_large_stack() -> Any:
        with ThreadPoolExecutor(1) as thread:
            with _STACK_LOCK:  # the size of a new thread's stack is one setting for the process
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    result = thread.submit(function, *arguments, **options, limits=_limits())
                finally:
                    threading.stack_size(usual)
            return result.result()

    # Ctrl-C is raised only in the main thread. In another, it cannot leave the lock or size set.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_a_large_stack).result()


def from_regex(name: str, pattern: str) -> str:
    return _checked(name, _llguidance().LLMatcher.grammar_from_regex(pattern))


def from_lark(name: str, text: str) -> str:
    return _checked(name, _llguidance().LLMatcher.grammar_from_lark(text))


def _checked(name: str, grammar: str) -> str:
    validate = _llguidance().LLMatcher.validate_grammar_with_warnings
    is_error, messages = _compiled(validate, grammar)
    if is_error:
        raise ValueError(f"Constraint.{name} cannot be enforced: {messages[0].strip()}")
    return grammar


def is_empty(definition: str) -> bool:
    """Whether no text fits a rule with this definition."""
    matcher = _llguidance().LLMatcher(
        _bytes(), f"start: {definition}", log_level=0, limits=_limits()
    )
    matcher.compute_bitmask()
    error = matcher.get_error()
    if error and not re.search("Unsatisfiable|NoExtension", error):
        raise ValueError(re.sub(r"^at \S+: |(?s:\n +\d+ \|.*)", "", error))  # it quotes our Lark
    return bool(error)


@cache
def _bytes() -> Any:
    return _llguidance().LLTokenizer("byte")


def outside_text(lark: str, pattern: str) -> list[re.Match[str]]:
    """Where a pattern occurs in a grammar, but for its strings, regexes and comments."""
    text = r'"(?:\\.|[^"\\\n])*"|(?://|#).*|/(?:\\.|[^/\\\n])+/'
    return [found for found in re.finditer(f"({pattern})|{text}", lark) if found[1]]


@dataclass(frozen=True)
class GrammarMatcher:
    """A `Matcher` on llguidance's. That one changes as it reads, so each token gets a copy."""

    native: Any
    vocab_size: int
    unused_eos: int
    # By id, the tokens that end in the start of an added token, each with the bytes that it lacks.
    fragments: dict[int, tuple[bytes, ...]]

    def allowed(self) -> Tensor:
        bias = bytearray(self.native.compute_logit_bias())  # a byte for each token; 0 bars it
        self.check()
        bias[self.unused_eos] = 0
        if fragments := [i for i in self.fragments if bias[i]]:
            trial = self.native.deep_copy()
            for token_id in fragments:  # `<` must not be chosen if only `think>` could follow
                trial.consume_token(token_id)
                if trial.compute_ff_bytes().startswith(self.fragments[token_id]):
                    bias[token_id] = 0
                trial.rollback(1)
        return torch.frombuffer(bias, dtype=torch.uint8)[: self.vocab_size] != 0

    def is_match(self) -> bool:
        return bool(self.native.is_accepting())

    def after(self, token_id: int) -> "GrammarMatcher":
        following = replace(self, native=self.native.deep_copy())
        following.native.consume_token(token_id)
        following.check()
        return following

    def check(self) -> None:
        if self.native.is_error():
            reason = self.native.get_error().splitlines()[0]
            if re.search("NoExtensionBias|forced bytes", reason):  # also if only <unk> spells it
                reason = "no token can come next"
            raise ValueError(f"llguidance cannot follow the constraint: {reason}")


def new_matcher(
    grammar: str, tokenizer: Tokenizer, vocab_size: int, *, lark: str = "", source: str = ""
) -> GrammarMatcher:
    """`source` is the constraint as the user wrote it, and so is `lark` if it is a grammar.

    An added token that is not special is text like any other. But if the grammar names it, as in
    `start: /.*/ </think>`, it is only that name, or the regex would take it in and never end.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"llguidance needs a fast tokenizer, not a {type(tokenizer).__name__}")
    named = {found[0] for found in outside_text(lark, r"<[^<>\s]+>")}
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    control = frozenset(
        i for i, token in added.items() if token.special or named & {token.content, f"<[{i}]>"}
    )
    built, key = _VOCABULARIES.setdefault(tokenizer, {}), (len(tokenizer), vocab_size, control)
    if key not in built:
        built[key] = _vocabulary(tokenizer, vocab_size, control)
    vocabulary, tokens = built[key]
    source = source.replace("\\", "")
    texts = (token.content for i, token in added.items() if i not in control and i < vocab_size)
    mentioned = [text.encode() for text in texts if text.strip() and text in source]
    matcher = _compiled(_llguidance().LLMatcher, vocabulary, grammar, log_level=0)
    return GrammarMatcher(matcher, vocab_size, vocabulary.eos_token, _fragments(mentioned, tokens))


def _fragments(texts: list[bytes], tokens: list[bytes]) -> dict[int, tuple[bytes, ...]]:
    cuts = [(text[:n], text[n:]) for text in texts for n in range(1, len(text))]
    starts = tuple(start for start, _ in cuts)
    return {
        i: tuple(rest for start, rest in cuts if token.endswith(start))
        for i, token in enumerate(tokens if cuts else ())
        if token.endswith(starts) and token not in texts
    }


def _vocabulary(
    tokenizer: Tokenizer, vocab_size: int, control: frozenset[int]
) -> tuple[Any, list[bytes]]:
    """llguidance's tokenizer, and each token's bytes. Only the `control` ids are not text.

    Left alone, llguidance takes every added token in angle brackets for a special one. It must
    have an EOS, but a call's own stop ids are what end a row.
    """
    from tokenizers import Tokenizer as Backend

    llguidance = _llguidance()
    backend = Backend.from_str(tokenizer.backend_tokenizer.to_str())
    backend.add_special_tokens([_UNUSED_EOS])
    eos, added = backend.token_to_id(_UNUSED_EOS), backend.get_added_tokens_decoder()
    size = max(vocab_size, max(backend.get_vocab().values()) + 1)
    saved = _as_speller(json.loads(backend.to_str()), control)
    speller = llguidance.LLTokenizer(json.dumps(saved), n_vocab=size, eos_token=eos, slices=[])
    pieces = [speller.decode_bytes([i]) for i in range(size)]
    for i, token in added.items():
        pieces[i] = token.content.encode()

    class Vocabulary(llguidance.TokenizerWrapper):  # type: ignore[name-defined]
        # llguidance calls this to spell forced text. It must not be Python code, in which a
        # Ctrl-C would be raised, and turned into an error of the matcher.
        __call__ = speller.tokenize_str

        def __init__(self) -> None:
            self.is_tokenizer_wrapper, self.eos_token_id, self.bos_token_id = True, eos, None
            unused = [i for i in range(size) if speller.is_special_token(i) and i not in added]
            self.tokens, self.special_token_ids = pieces, [eos, *control, *unused]

    return llguidance.LLTokenizer(Vocabulary()), pieces


def _as_speller(saved: dict[str, Any], control: frozenset[int]) -> dict[str, Any]:
    """Change a saved tokenizer so that its tokens spell exactly the text, with no control token."""
    saved["padding"] = saved["truncation"] = None
    if (decoder := saved["decoder"] or {}).get("type") == "Metaspace":  # which llguidance lacks
        space = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        saved["decoder"] = {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}]}
    if (saved["normalizer"] or {}).get("type") in ("NFC", "NFKC"):
        saved["normalizer"] = None
    hidden = {}  # names that no text holds. To remove the tokens would renumber the others.
    for token in saved["added_tokens"]:
        token["lstrip"] = token["rstrip"] = False
        if token["id"] in control:
            hidden[token["content"]] = token["content"] = f"<\U0010ffff{token['id']}>"
    model = saved["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(name, name): i for name, i in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(name, name), score] for name, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [m for m in model["merges"] if not hidden.keys() & {*m, "".join(m)}]
    if model.get("unk_token"):
        model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
    return saved
