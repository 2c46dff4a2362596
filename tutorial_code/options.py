"""A call's options: checked once, and then handed out as one frozen record for each row."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .chats import turn_end_ids
from .checks import check_context, check_ids, check_int
from .models.configs import warn_of_ignored_rules
from .models.ready import ReadyModel
from .processors import LogitsProcessor, RowProcessor, as_row_processor
from .prompts import Tokenizer
from .sampling import Sampling, noise_key

Samplings = Sampling | Sequence[Sampling | None] | None
GREEDY = Sampling(temperature=0)


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    """All that one row needs to know. Nothing in it refers to the call or to another row."""

    max_new_tokens: int
    min_new_tokens: int
    sampling: Sampling
    seed: int  # where the row's random numbers start
    processors: tuple[RowProcessor, ...]
    stop_ids: Mapping[int, int | str]  # an id that ends the row -> the `stop_reason` to report
    stop_strings: tuple[str, ...]
    decode: Callable[[list[int]], str] | None  # None if there is no tokenizer


class Options:
    """The arguments that every loop takes, which `generate` describes.

    `count` is the number of prompts, or None if they come from an iterator.
    """

    def __init__(
        self,
        model: ReadyModel,
        count: int | None,
        *,
        tokenizer: Tokenizer = None,
        max_new_tokens: int | Sequence[int] = 64,
        min_new_tokens: int | Sequence[int] = 0,
        sampling: Samplings = None,
        stop_ids: Iterable[int] = (),
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        skip_special_tokens: bool = True,
        logits_processors: Sequence[LogitsProcessor] = (),
        **unknown: object,
    ) -> None:
        if unknown:
            raise TypeError(f"this loop takes no argument {min(unknown)!r}")
        self.tokenizer, self._context_length = tokenizer, model.context_length
        self._max_new_tokens = _PerPrompt("max_new_tokens", max_new_tokens, _check_length)
        self._min_new_tokens = _PerPrompt("min_new_tokens", min_new_tokens, _check_length)
        self._sampling = _PerPrompt("sampling", sampling, _check_sampling)
        if count is not None:
            self.check_count(count)

        if not isinstance(logits_processors, Iterable):
            got = reprlib.repr(logits_processors)
            raise TypeError(f"logits_processors must be a list, got {got}")
        self._processors = tuple(map(as_row_processor, logits_processors))

        self._stop_strings = _check_stop_strings(stop, tokenizer)
        eos_ids = model.eos_ids
        if model.is_plain_transformers:  # `load` has done these two things for its own models
            eos_ids = eos_ids + turn_end_ids(tokenizer)
            warn_of_ignored_rules(getattr(model.owner.generation_config, "__dict__", {}))
        eos_ids = [] if ignore_eos else [i for i in eos_ids if 0 <= i < model.vocab_size]
        ends = eos_ids + check_ids("stop_ids", stop_ids, model.vocab_size)
        self._stop_ids: dict[int, int | str] = {token_id: token_id for token_id in ends}
        if self._stop_strings and skip_special_tokens:
            self._stop_ids = {**_special_stops(self._stop_strings, tokenizer), **self._stop_ids}

        self._decode = None
        if tokenizer is not None:
            self._decode = partial(
                tokenizer.decode,
                skip_special_tokens=skip_special_tokens,
                clean_up_tokenization_spaces=False,  # it would rewrite text that is already out
            )

    def check_count(self, count: int) -> None:
        for option in (self._max_new_tokens, self._min_new_tokens, self._sampling):
            if option.is_list and len(option.values) != count:
                raise ValueError(
                    f"{option.name} has {len(option.values)} values for {count} prompts"
                )

    def of_prompt(self, index: int, prompt_ids: Sequence[int]) -> RowOptions:
        """The record for one prompt. Ask in order, as an unseeded row draws its seed here."""
        most, least = self._max_new_tokens.of_prompt(index), self._min_new_tokens.of_prompt(index)
        if least > most:
            raise ValueError(f"min_new_tokens={least} is above max_new_tokens={most}")
        check_context(f"prompt {index}", len(prompt_ids), most, self._context_length)
        sampling = self._sampling.of_prompt(index) or GREEDY
        if sampling.temperature <= 0:
            seed = 0
        elif sampling.seed is None:
            seed = int(torch.randint(2**62, ()))  # so torch.manual_seed repeats an unseeded run
        else:  # rows that share one `Sampling` must not draw alike
            seed = noise_key(sampling.seed, 0 if self._sampling.is_list else index)
        return RowOptions(
            max_new_tokens=most,
            min_new_tokens=least,
            sampling=sampling,
            seed=seed,
            processors=self._processors,
            stop_ids=self._stop_ids,
            stop_strings=self._stop_strings,
            decode=self._decode,
        )


class _PerPrompt:
    """An option that is one value for all prompts, or a list with a value for each."""

    def __init__(self, name: str, given: Any, check: Callable[[str, Any], Any]) -> None:
        given = given.tolist() if hasattr(given, "tolist") else given
        self.name, self.is_list = name, isinstance(given, list | tuple | range)
        self.values = [check(name, value) for value in (given if self.is_list else [given])]

    def of_prompt(self, index: int) -> Any:
        if self.is_list and index >= len(self.values):
            count = len(self.values)
            raise ValueError(f"{self.name} has {count} values, but there are more prompts")
        return self.values[index if self.is_list else 0]


_check_length = partial(check_int, minimum=0)


def _check_sampling(name: str, value: Any) -> Sampling | None:
    if not isinstance(value, Sampling | None):
        raise TypeError(f"{name} must be a Sampling or None, got {value!r}")
    return value


def _check_stop_strings(stop: Any, tokenizer: Tokenizer) -> tuple[str, ...]:
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if any(type(each) is not str for each in stops):
        raise TypeError(f"stop must be a list of strings, got {reprlib.repr(stop)}")
    if "" in stops:
        raise ValueError(f"stop cannot hold an empty string, got {stop!r}")
    if stops and tokenizer is None:
        raise ValueError(f"stop={stop!r} needs a tokenizer")
    return stops


def _special_stops(stops: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    """A skipped special token never reaches the text, so it has to be caught by its id."""
    found = {}
    for token_id, token in tokenizer.added_tokens_decoder.items():
        for stop in stops if token.special else ():
            if stop == token.content:
                found[token_id] = stop
            elif token.content in stop:
                raise ValueError(
                    f"stop={stop!r} holds the special token {token.content!r}, so it needs "
                    "skip_special_tokens=False"
                )
    return found
