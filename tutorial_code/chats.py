"""Chat templates: from messages to ids, and which token ends the assistant's turn."""

import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from .checks import warn
from .tokenising import Tokenizer, tokenise

Messages = Sequence[Mapping[str, Any]]


def chat_prompt(
    tokenizer: Tokenizer, text_or_messages: str | Messages, **template_options: Any
) -> list[int]:
    """The ids of a chat, ending where the assistant's answer begins. A string is one user turn."""
    if not getattr(tokenizer, "chat_template", None) and "chat_template" not in template_options:
        name = getattr(tokenizer, "name_or_path", tokenizer)
        raise ValueError(f"the tokenizer of {name!r} has no chat template")
    messages = text_or_messages
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not messages or not all(isinstance(message, Mapping) for message in messages):
        raise TypeError(f"expected a string or a list of messages, got {reprlib.repr(messages)}")
    template_options.setdefault(
        "add_generation_prompt", not template_options.get("continue_final_message")
    )
    text = _render(tokenizer, messages, template_options)

    # A template skips what it does not know. So see whether the text is the same without each.
    for name in ("tools", "documents", "tool_calls"):
        if template_options.get(name) or any(message.get(name) for message in messages):
            bare = [_without(name, message) for message in messages]
            if _render_or_none(tokenizer, bare, _without(name, template_options)) == text:
                warn(f"the chat template has no use for {name}, so the model will not see them")
    return tokenise("the chat", text, tokenizer, special=False)  # the template wrote its own BOS


def turn_end_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokenizer's EOS id, and the special token that its template puts after an answer.

    A model that was tuned for chat ends its turn with one of these, which its configs may not list.
    """
    eos_id = getattr(tokenizer, "eos_token_id", None)
    ids = [] if eos_id is None else [eos_id]
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "ANSWER"}]
    if getattr(tokenizer, "chat_template", None):
        after = (_render_or_none(tokenizer, chat, {}) or "").partition("ANSWER")[2].strip()
        first = tokenise("the chat", after, tokenizer, special=False)[:1]
        if tokenizer.decode(first) and not tokenizer.decode(first, skip_special_tokens=True):
            ids += first
    return ids


def _render(tokenizer: Tokenizer, messages: Messages, options: dict[str, Any]) -> str:
    """A message that only calls a tool has no content, which templates want as None or as ""."""
    blanked = [{**m, "content": ""} if m.get("content") is None else m for m in messages]
    text = tokenizer.apply_chat_template(blanked, tokenize=False, **options)
    if blanked != list(messages):
        with suppress(Exception):  # a template is a program, and may raise anything
            as_given = tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
            if as_given.count("None") == text.count("None"):  # or else it printed the None
                return as_given
    return text


def _render_or_none(
    tokenizer: Tokenizer, messages: Messages, options: dict[str, Any]
) -> str | None:
    """For a chat of our own making, which a template is free to refuse."""
    with suppress(Exception):
        return _render(tokenizer, messages, options)
    return None


def _without(name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}
