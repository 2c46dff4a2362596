"""Keeps a message's text as text, also where it spells a control token such as `<|im_end|>`.

A template gives one string, in which a tokenizer finds every control token, whoever wrote it. So
before the template runs, we put a mark inside each one that a message spells. Afterwards we cut the
string at the marks and tokenise the pieces, none of which holds that token.

transformers 5 has an option for this. It also takes the `<think>` out of the model's own replies.
"""

import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .tokenising import Tokenizer, tokenise, tokenise_rest

# Nobody can guess it, and digits pass through a template's `tojson` and `trim` unchanged.
_MARK = str(uuid.uuid4().int)


def control_tokens(tokenizer: Tokenizer, template: str) -> dict[str, bool]:
    """The special tokens, and the added ones that the template writes: whether each is special."""
    listed = getattr(tokenizer, "chat_control_tokens", None) or ()
    return {
        token.content: token.special
        for token in tokenizer.added_tokens_decoder.values()
        if token.special or token.content in listed or _is_written(token.content, template)
    }


def _is_written(token: str, template: str) -> bool:
    """A word or a space may be an added token too, and is found in the template's code."""
    return token in template and len(token.strip()) > 1 and not token.strip().isalnum()


def strings(value: Any) -> Iterator[str]:
    """Every string in nested lists and dicts, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from strings(item)


def marked(value: Any, tokens: Collection[str]) -> Any:
    """A copy of a string, or of nested lists and dicts, with marks around and in these tokens."""
    if isinstance(value, Mapping):
        return {marked(key, tokens): marked(item, tokens) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [marked(item, tokens) for item in value]
    if isinstance(value, str):
        for token in sorted((token for token in tokens if token in value), key=len, reverse=True):
            if len(token) == 1:
                raise ValueError(f"the chat holds {token!r}, which can only be a control token")
            value = value.replace(token, f"{_MARK}{token[0]}{_MARK}{token[1:]}{_MARK}")
    return value


def tokenise_marked(text: str, tokenizer: Tokenizer) -> list[int]:
    """The ids of a template's text, which has its own BOS."""
    first, *pieces = text.split(_MARK)
    ids = tokenise("the chat", "".join([first, *pieces]), tokenizer, special=False)  # checks it
    if pieces:
        ids = tokenise("the chat", first, tokenizer, special=False)
        for piece in filter(None, pieces):
            ids += tokenise_rest(piece, tokenizer) if ids else tokenise_marked(piece, tokenizer)
    return ids
