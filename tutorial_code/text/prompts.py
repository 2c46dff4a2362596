"""Every accepted form of prompt, turned into lists of token ids."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from ..checks import check_ids
from ..models.protocol import Vocabulary
from ..padding import unpad
from .tokenising import Tokenizer as Tokenizer
from .tokenising import join, tokenise

Prompt = str | Sequence[int] | Tensor
Prompts = Prompt | Sequence[Prompt] | Mapping[str, Any]  # the last is a tokenizer's output
# What a tokenizer may return beside the ids and the mask, and a causal model does not need.
_UNUSED = {"token_type_ids", "special_tokens_mask", "offset_mapping", "length"}


def split_prompts(
    prompts: Any, attention_mask: Tensor | None = None, prefix: object = None
) -> list[Prompt]:
    """One entry per row, with the pads taken out. A bare string continues each row of a prefix."""
    given: Any = prompts
    if isinstance(given, Mapping):
        return _from_tokenizer(given, attention_mask)
    if isinstance(given, str) and attention_mask is None:
        return [str(given)] * (len(prefix) if isinstance(prefix, Sized) else 1)
    if hasattr(given, "tolist") and attention_mask is None and getattr(given, "ndim", 1) == 1:
        holds_ids = isinstance(given, Tensor) or "int" in str(getattr(given, "dtype", "int"))
        given = [given.tolist()] if holds_ids else given.tolist()  # or else, a column of strings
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
    if isinstance(given, bytes | set) or not isinstance(given, Iterable):
        raise TypeError(f"prompts must be text, token ids or a list, got {reprlib.repr(given)}")
    given = list(given)
    return [given] if given and isinstance(given[0], Number) else given


def _from_tokenizer(output: Mapping[str, Any], attention_mask: Tensor | None) -> list[Prompt]:
    if "input_ids" not in output or output.keys() - _UNUSED - {"input_ids", "attention_mask"}:
        raise TypeError(
            f"prompts is a mapping of {list(output)}, but may hold only input_ids and "
            "attention_mask; turn messages into ids with chat_prompt"
        )
    ids, mask = output["input_ids"], output.get("attention_mask")
    if attention_mask is not None or mask is None:
        return split_prompts(ids, attention_mask)
    # Row by row, since a tokenizer that does not pad returns lists of unequal lengths.
    rows = zip(split_prompts(ids), split_prompts(mask), strict=True)
    return [split_prompts(row, torch.tensor(real))[0] for row, real in rows]


def encode(
    name: str,
    prompt: Prompt,
    model: Vocabulary,
    tokenizer: Tokenizer,
    context_length: int | None = None,
    *,
    add_bos: bool = True,
) -> list[int]:
    """One prompt's ids. With `add_bos`, text gets its special tokens and no prompt is empty."""
    if isinstance(prompt, Mapping):
        raise TypeError(
            f"{name} is {reprlib.repr(prompt)}: turn messages into ids with chat_prompt"
        )
    if isinstance(prompt, str):
        limit = context_length or model.context_length
        prompt = tokenise(name, prompt, tokenizer, special=add_bos, context_length=limit)
    ids = check_ids(name, prompt, model.vocab_size)
    if add_bos and not ids:
        if model.bos_id is None:
            raise ValueError(f"{name} is empty, and the model has no BOS token to start from")
        source = "bos_token_id, from generation_config.json or config.json"
        return check_ids(f"{name} is empty, and its {source},", [model.bos_id], model.vocab_size)
    return ids


def encode_after(
    name: str,
    before: list[int],
    prompt: Prompt,
    model: Vocabulary,
    tokenizer: Tokenizer,
    *,
    may_retokenise: bool = False,
) -> tuple[list[int], list[int]]:
    """What stays of `before`, and the ids of a prompt that continues it. See `join`."""
    if isinstance(prompt, str):
        limit = model.context_length
        kept, prompt = join(name, before, prompt, tokenizer, limit, may_retokenise=may_retokenise)
        before = before if kept == len(before) else before[:kept]
    return before, encode(name, prompt, model, tokenizer, add_bos=False)
