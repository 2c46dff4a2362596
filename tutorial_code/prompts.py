"""Every accepted form of prompt, turned into lists of token ids."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from .checks import check_ids
from .models.ready import ReadyModel
from .padding import unpad

Tokenizer = Any  # a transformers tokenizer; naming its class would import transformers
Prompt = str | Sequence[int] | Tensor
Prompts = Prompt | Sequence[Prompt]


def chat_prompt(
    tokenizer: Tokenizer,
    text_or_messages: str | Sequence[Mapping[str, Any]],
    **template_options: Any,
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
    text = tokenizer.apply_chat_template(list(messages), tokenize=False, **template_options)
    return _tokenise("the chat", text, tokenizer, special=False)  # the template wrote its own BOS


def encode_prompts(
    model: ReadyModel,
    prompts: Prompts,
    tokenizer: Tokenizer,
    attention_mask: Tensor | None = None,
    *,
    add_bos: bool = True,
) -> list[list[int]]:
    """Each prompt's ids. `add_bos` is false for prompts that continue a prefix."""
    return [
        encode(f"prompt {index}", prompt, model, tokenizer, add_bos=add_bos)
        for index, prompt in enumerate(split_prompts(prompts, attention_mask))
    ]


def split_prompts(prompts: Prompts, attention_mask: Tensor | None = None) -> list[Prompt]:
    """One entry per row, with the pads taken out."""
    given: Any = prompts
    if isinstance(given, Mapping):
        raise TypeError(f"prompts is a mapping of {list(given)}: pass its input_ids")
    if hasattr(given, "tolist") and attention_mask is None and getattr(given, "ndim", 1) == 1:
        given = given.tolist() or [[]]  # ids, or a column of strings
    if hasattr(given, "ndim") or attention_mask is not None:
        try:
            ids = torch.as_tensor(given)
        except (TypeError, ValueError):
            raise TypeError("attention_mask needs prompts that are a tensor of ids") from None
        if ids.ndim not in (1, 2):
            raise ValueError(f"prompts must be 1-D or 2-D, got shape {list(ids.shape)}")
        mask = torch.as_tensor(torch.ones_like(ids) if attention_mask is None else attention_mask)
        if mask.shape != ids.shape:
            shapes = f"{list(mask.shape)}, but prompts has {list(ids.shape)}"
            raise ValueError(f"attention_mask has shape {shapes}")
        if ((mask != 0) & (mask != 1)).any():
            raise ValueError(f"attention_mask must hold 0 and 1, got {mask.unique().tolist()}")
        return [*unpad(torch.atleast_2d(ids).cpu(), torch.atleast_2d(mask).cpu())]
    if isinstance(given, str):
        return [given]
    if isinstance(given, bytes | set) or not isinstance(given, Iterable):
        raise TypeError(f"prompts must be text, token ids or a list, got {reprlib.repr(given)}")
    given = list(given)
    return [given] if given and isinstance(given[0], Number) else given


def encode(
    name: str, prompt: Prompt, model: ReadyModel, tokenizer: Tokenizer, *, add_bos: bool = True
) -> list[int]:
    """One prompt's ids. With `add_bos`, text gets its special tokens and no prompt is empty."""
    if isinstance(prompt, Mapping):
        raise TypeError(
            f"{name} is {reprlib.repr(prompt)}: turn messages into ids with chat_prompt"
        )
    if isinstance(prompt, str):
        prompt = _tokenise(name, prompt, tokenizer, special=add_bos)
    ids = check_ids(name, prompt, model.vocab_size)
    if add_bos and not ids:
        if model.bos_id is None:
            raise ValueError(f"{name} is empty, and the model has no BOS token to start from")
        return [model.bos_id]
    return ids


def _tokenise(name: str, text: str, tokenizer: Tokenizer, *, special: bool) -> list[int]:
    if tokenizer is None:
        raise ValueError(f"{name} is text ({reprlib.repr(text)}), which needs a tokenizer")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from None
    return list(tokenizer.encode(text, add_special_tokens=special, verbose=False))
