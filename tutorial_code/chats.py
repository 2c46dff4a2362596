"""Chat templates: from messages to ids, and which token ends the assistant's turn."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from .checks import check_int, warn
from .tokenising import Tokenizer, tokenise

Messages = Sequence[Mapping[str, Any]]
_SANITISE = "sanitize_control_tokens"


def chat_prompt(
    tokenizer: Tokenizer,
    text_or_messages: str | Messages,
    *,
    max_tokens: int | None = None,
    **template_options: Any,
) -> list[int]:
    """The ids of a chat, ending where the assistant's answer begins. A string is one user turn.

    If there would be more than `max_tokens` ids, the oldest turns are left out.
    """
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
    # With this option of transformers, a special token that a message spells out stays text.
    sanitise = template_options.pop(_SANITISE, getattr(tokenizer, _SANITISE, False))
    if sanitise and not hasattr(tokenizer, _SANITISE):
        raise ValueError(f"{_SANITISE} needs a newer transformers")

    def ids_of(some: Messages) -> list[int]:
        if sanitise:  # only transformers knows which parts of the text came from the template
            options = template_options | {_SANITISE: True, "return_dict": False}
            return tokenizer.apply_chat_template(_blanked(some), **options)
        text = _render(tokenizer, some, template_options)
        return tokenise("the chat", text, tokenizer, special=False)  # the template wrote its BOS

    def size(some: Messages) -> int:
        return len(ids_of(some))

    if max_tokens is not None and size(messages) > check_int("max_tokens", max_tokens, 1):
        messages = _drop_old_turns(list(messages), size, max_tokens)

    # A template skips what it does not know. So see whether the text is the same without each.
    for name in ("tools", "documents", "tool_calls"):
        if template_options.get(name) or any(message.get(name) for message in messages):
            text = _render(tokenizer, messages, template_options)
            bare = [_without(name, message) for message in messages]
            if _render_or_none(tokenizer, bare, _without(name, template_options)) == text:
                warn(f"the chat template has no use for {name}, so the model will not see them")
    return ids_of(messages)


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


def _drop_old_turns(
    messages: list[Mapping[str, Any]], size: Callable[[Messages], int], max_tokens: int
) -> Messages:
    """The system prompt, and the latest turns of a chat that is too long (chapter 10).

    Whenever the cut moves, a kept cache loses all that follows the system prompt. So we cut only at
    marks, which lie half the room apart and stay where they are as the chat grows.
    """
    starts = _turn_starts(messages)
    system = messages[: starts[0]]
    if (least := size(system + messages[starts[-1] :])) > max_tokens:
        raise ValueError(
            f"the last turn of the chat, with the system prompt, takes {least} tokens, "
            f"which is more than max_tokens={max_tokens}"
        )
    spacing = max(1, (max_tokens - size([*system, {"role": "user", "content": ""}])) // 2)
    marks, total = [starts[0]], 0
    for start, end in pairwise(starts):
        # With the next message after it, since a template may write an old turn differently.
        tokens = size(messages[start : end + 1]) - size(messages[end : end + 1])
        if (total + tokens) // spacing > total // spacing:
            marks.append(start)
        total += tokens

    cut = starts[-1]
    # If even the last mark is too early, as before a long message, any turn after it will do.
    for start in reversed([*marks, *(start for start in starts if start > marks[-1])]):
        if size(system + messages[start:]) > max_tokens:
            break
        cut = start
    return system + messages[cut:]


def _turn_starts(messages: Messages) -> list[int]:
    """After the system prompt, each user message starts a turn, unless a tool call is open."""
    roles = [*(message.get("role") for message in messages), None]
    first = next(i for i, role in enumerate(roles) if role not in ("system", "developer"))
    return [first] + [
        i
        for i in range(first + 1, len(messages))
        if roles[i] == "user" and roles[i + 1] != "tool" and not messages[i - 1].get("tool_calls")
    ]


def _render(tokenizer: Tokenizer, messages: Messages, options: dict[str, Any]) -> str:
    """A message that only calls a tool has no content, which templates want as None or as ""."""
    blanked = _blanked(messages)
    text = tokenizer.apply_chat_template(blanked, tokenize=False, **options)
    if blanked != list(messages):
        with suppress(Exception):  # a template is a program, and may raise anything
            as_given = tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
            if as_given.count("None") == text.count("None"):  # or else it printed the None
                return as_given
    return text


def _blanked(messages: Messages) -> list[Mapping[str, Any]]:
    return [{**m, "content": ""} if m.get("content") is None else m for m in messages]


def _render_or_none(
    tokenizer: Tokenizer, messages: Messages, options: dict[str, Any]
) -> str | None:
    """For a chat of our own making, which a template is free to refuse."""
    with suppress(Exception):
        return _render(tokenizer, messages, options)
    return None


def _without(name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}
