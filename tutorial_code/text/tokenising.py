"""Text to token ids, also where the text continues some ids that are already there."""

import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

from ..checks import warn

Tokenizer = Any  # a transformers tokenizer; naming its class would import transformers

# A tokenizer takes hundreds of bytes of memory for each character. Real text has about four
# characters to a token, so these limits refuse only what could never fit a context.
MAX_CHARACTERS = 10_000_000
MAX_CHARACTERS_PER_TOKEN = 100
_TAIL = 32  # a word of up to this many tokens can be split anew at a join


def longest_text(context_length: int | None) -> int:
    """The most characters that we give to a tokenizer at once."""
    return min(MAX_CHARACTERS_PER_TOKEN * (context_length or MAX_CHARACTERS), MAX_CHARACTERS)


def tokenise(
    name: str, text: str, tokenizer: Tokenizer, *, special: bool, context_length: int | None = None
) -> list[int]:
    """With `special`, the tokenizer adds its BOS and the like, unless the text begins with it."""
    if tokenizer is None:
        raise ValueError(f"{name} is text ({reprlib.repr(text)}), which needs a tokenizer")
    limit = longest_text(context_length)
    if len(text) > limit:
        context = f" for the model's context of {context_length}" if context_length else ""
        raise ValueError(
            f"{name} has {len(text):,} characters, but the limit{context} is {limit:,}"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from None

    ids = _encode(tokenizer, text, special=special)
    added = _encode(tokenizer, "", special=True) if special else []
    lead = common_length(added, ids)  # how many ids the tokenizer put in front
    # A chat template's text begins with its own BOS, at most after a space.
    if lead and ids[0] in ids[lead : lead + 1 + text[:1].isspace()]:
        ids, added = _encode(tokenizer, text, special=False), []
    if len(ids) <= len(added) and text.strip():
        raise ValueError(
            f"{name} ({reprlib.repr(text)}) gives no tokens: does the tokenizer have a vocabulary?"
        )
    return ids


def join(
    name: str,
    before: list[int],
    text: str,
    tokenizer: Tokenizer,
    context_length: int,
    *,
    may_retokenise: bool,
) -> tuple[int, list[int]]:
    """The whole text's tokens, as how many ids of `before` stay, and the ids that follow them.

    Tokenised alone, "." may gain a space in front. And a token may span the join: after "Hello ",
    "world" gives the one token " world". It takes the space's place only with `may_retokenise`.
    """
    alone = tokenise(name, text, tokenizer, special=False, context_length=context_length)
    at_start = before == [getattr(tokenizer, "bos_token_id", None)]
    if not text or at_start or not hasattr(tokenizer, "decode"):
        return len(before), alone

    start = tokenizer.decode(before[-_TAIL:], clean_up_tokenization_spaces=False)
    lost, gained = _after(start, text, tokenizer)
    if not lost or (may_retokenise and before[-len(lost) :] == lost):
        return len(before) - len(lost), gained
    warn(
        "a token of the whole text would span the join with the ids before it, so the model reads "
        "other tokens than for the whole text: split the text before a space, or after a newline"
    )
    return len(before), tokenise_rest(text, tokenizer)


def tokenise_rest(text: str, tokenizer: Tokenizer) -> list[int]:
    """The ids of a text that starts a new token, without the space that a first word may get."""
    lost, gained = _after("\n", text, tokenizer)  # few tokens span the end of a line
    return _encode(tokenizer, text, special=False) if lost else gained


def _after(start: str, text: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that `start` loses when the text follows it, and those that it gains."""
    old, new = (_encode(tokenizer, each, special=False) for each in (start, start + text))
    same = common_length(old, new)
    return old[same:], new[same:]


def added_text(tokenizer: Tokenizer, special: bool = True) -> Callable[[list[int]], str]:
    """A function for the text that some ids add, with or without their special tokens."""
    decode = partial(
        tokenizer.decode, skip_special_tokens=not special, clean_up_tokenization_spaces=False
    )
    word = a_word(tokenizer)
    start = len(decode(word))
    return lambda ids: str(decode(word + ids))[start:]


def a_word(tokenizer: Tokenizer) -> list[int]:
    """Ids to decode others after, since some tokenizers drop a space at the start of a text."""
    return list(tokenizer.encode("a", add_special_tokens=False))


def common_length(one: list[int], other: list[int]) -> int:
    """How many ids at the start of two lists are the same."""
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _encode(tokenizer: Tokenizer, text: str, *, special: bool) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=special, verbose=False))
