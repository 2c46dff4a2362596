"""What generation returns."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from .checks import check_int
from .padding import pad_left

FinishReason = Literal["stop", "length", "cancelled", "invalid", "error"]


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One finished row."""

    prompt_ids: list[int]  # with a prefix's ids in front, if there was one
    token_ids: list[int]  # the new ones, with the stop token that ended them
    logprobs: list[float]  # the model's own, before any processing
    sampled_logprobs: list[float]  # under the distribution that was drawn from; 0 when greedy
    text: str | None  # without the stop token or stop string; None with no tokenizer
    finish_reason: FinishReason
    stop_reason: int | str | None  # the stop id or stop string, if one ended it
    top_logprobs: list[dict[int, float]] | None = None  # by token: the model's best ids, if asked
    score: float | None = None  # what `generate_beams` ranked it by
    error: Exception | None = None  # what ended it, if its `finish_reason` is "error"


@dataclass(frozen=True, kw_only=True)
class Event:
    """One new token of one row. A row's texts join to its completion's."""

    request: int = 0  # the number of its prompt, or what `Engine.add_request` returned
    row: int  # its completion's place in the list that `generate` would return
    token_id: int | None  # None only if the row asked for no tokens, was cancelled or failed
    text: str | None  # often empty while text is held back; None with no tokenizer
    completion: Completion | None  # set on the row's last event
    logprob: float | None = None  # the model's own, for this token
    top_logprobs: dict[int, float] | None = None
    time: float = field(default_factory=time.perf_counter, compare=False, repr=False)


def to_tensors(completions: Sequence[Completion], pad_id: int) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, a mask of the real tokens and a mask of the new ones, each [B, T].

    As in transformers, prompts are padded on the left and new tokens on the right.
    """
    check_int("pad_id", pad_id, -(2**63))
    prompt_ids, prompt_mask = pad_left([c.prompt_ids for c in completions], pad_id)
    backwards = pad_left([c.token_ids[::-1] for c in completions], pad_id)
    new_ids, new_mask = (tensor.flip(-1) for tensor in backwards)
    return (
        torch.cat([prompt_ids, new_ids], -1),
        torch.cat([prompt_mask, new_mask], -1),
        torch.cat([torch.zeros_like(prompt_mask), new_mask], -1),
    )


def logprob_tensor(completions: Sequence[Completion], *, sampled: bool = False) -> Tensor:
    """Each new token's log-probability, [B, T], where `to_tensors` has its id, and 0 elsewhere.

    `sampled` gives `sampled_logprobs`, which count the temperature and the filters.
    """
    is_new = to_tensors(completions, pad_id=0)[2]
    values = [x for c in completions for x in (c.sampled_logprobs if sampled else c.logprobs)]
    result = torch.zeros_like(is_new, dtype=torch.float32)
    return result.masked_scatter(is_new, result.new_tensor(values))
