"""Checks and warnings, shared by the whole library. Each error names the argument and its value."""

import inspect
import reprlib
import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch

from . import memory


def check_int(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def check_ids(name: str, ids: Any, vocab_size: int) -> list[int]:
    """A list, tensor or array of token ids, as a new list."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"{name} must be a list of token ids, got {reprlib.repr(ids)}")
    ids = [i if type(i) is int else check_int(f"each id in {name}", i, 0) for i in ids]
    for token_id in ids:
        if not 0 <= token_id < vocab_size:
            raise ValueError(f"{name} has id {token_id}, outside the vocabulary of {vocab_size}")
    return ids


def check_attention(attention: Any) -> None:
    if attention is not None and not callable(attention):
        raise TypeError(f"attention must be a function, got {attention!r}")


def check_context(name: str, prompt_tokens: int, new_tokens: int, context_length: int) -> None:
    if prompt_tokens + new_tokens > context_length:
        raise ValueError(
            f"{name}: {prompt_tokens} prompt tokens and {new_tokens} new tokens do not fit in "
            f"the model's context of {context_length}"
        )


def check_memory(
    what: str, nbytes: int, device: torch.device, advice: str = "ask for fewer rows or fewer tokens"
) -> None:
    if nbytes < 2**26:  # not worth asking
        return
    available = memory.available_memory(device)
    if available is not None and nbytes > available:
        raise MemoryError(
            f"{what} needs {nbytes / 2**30:,.1f} GiB of memory, but {device} has "
            f"{max(available, 0) / 2**30:,.1f} GiB available: {advice}"
        )


def warn(message: str) -> None:
    """Warn from the caller's own line, however deep in this package we are."""
    level, frame = 1, inspect.currentframe()
    while frame and f"{frame.f_globals.get('__package__')}.".startswith(f"{__package__}."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
