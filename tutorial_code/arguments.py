"""Checks a call's arguments, and hands them out as one `RequestOptions` for each prompt."""

import reprlib
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from .checks import check_context, check_ids, check_int, check_memory
from .decoding.processors import (
    AnyConstraint,
    BoundConstraint,
    LogitsProcessor,
    RowProcessor,
    as_row_processor,
)
from .decoding.rules import read_rules, rule_processors
from .engine.options import GREEDY, RequestOptions
from .engine.runner import ModelRunner
from .reuse.prefix import Prefix
from .sampling import Sampling, noise_key
from .text.chats import turn_end_ids
from .text.tokenising import Prompt, Tokenizer, encode

Samplings = Sampling | Sequence[Sampling | None] | None
Limits = int | Sequence[int | None] | None
Stops = str | Sequence[str] | Sequence[Sequence[str]]
Processors = Sequence[LogitsProcessor] | Sequence[Sequence[LogitsProcessor]]
Constraints = AnyConstraint | Sequence[AnyConstraint | None] | None
_ROW_BYTES = 1000  # the least that a row and its completion take


class Arguments:
    """The arguments of `generate` that belong to its prompts, and not to the engine.

    `count` is the number of prompts, or None if they come from an iterator.
    """

    def __init__(
        self,
        model: ModelRunner,
        count: int | None,
        *,
        tokenizer: Tokenizer = None,
        max_new_tokens: Limits = 64,
        min_new_tokens: int | Sequence[int] = 0,
        sampling: Samplings = None,
        n: int = 1,
        top_logprobs: int = 0,
        stop_ids: Iterable[int] = (),
        stop: Stops = (),
        ignore_eos: bool = False,
        skip_special_tokens: bool = True,
        prefix: Prefix | None = None,
        logits_processors: Processors = (),
        constraint: Constraints = None,
        window: int | None = None,
        sinks: int | Sequence[int] = 4,
        use_cache: bool = True,
        **unknown: object,
    ) -> None:
        if unknown:
            raise TypeError(f"this call takes no argument {min(unknown)!r}")
        self.model, self.tokenizer, self.prefix = model, tokenizer, prefix
        self._use_cache = use_cache
        self._sinks = _PerPrompt("sinks", sinks, _check_length)
        self._window = _check_window(model, window, self._sinks, use_cache, prefix)
        # With a window, no query sees further than that, so the context sets no limit.
        self.context_length = sys.maxsize if self._window else model.context_length
        self._max_new_tokens = _PerPrompt("max_new_tokens", max_new_tokens, _check_limit)
        self._min_new_tokens = _PerPrompt("min_new_tokens", min_new_tokens, _check_length)
        self._sampling = _PerPrompt(
            "sampling", sampling, partial(_check_sampling, model.vocab_size)
        )
        self._processors = _ListPerPrompt("logits_processors", logits_processors, _check_processors)
        check_stops = partial(_check_stops, tokenizer, skip_special_tokens)
        self._stops = _ListPerPrompt("stop", stop, check_stops)

        self.n = check_int("n", n, 1)
        check_memory(f"n={n}", self.n * (count or 1) * _ROW_BYTES, torch.device("cpu"))
        self._top_logprobs = check_int("top_logprobs", top_logprobs, 0)
        if top_logprobs > model.vocab_size:
            raise ValueError(
                f"top_logprobs={top_logprobs} is more than the vocabulary of {model.vocab_size}"
            )

        eos_ids = [] if model.model.eos_ids is None else list(model.model.eos_ids)
        self._rules = getattr(model.model, "generation_rules", {})
        is_plain_transformers = model.owner is not model.model
        if is_plain_transformers and not hasattr(model.model, "generation_rules"):
            # `load` has done these two things for its own models.
            eos_ids = eos_ids + turn_end_ids(tokenizer)
            self._rules = read_rules(getattr(model.owner.generation_config, "__dict__", {}))
        eos_ids = [] if ignore_eos else [i for i in eos_ids if 0 <= i < model.vocab_size]
        self._eos_ids, self._device = eos_ids, model.device
        ends = eos_ids + check_ids("stop_ids", stop_ids, model.vocab_size)
        self._stop_ids: dict[int, int | str] = {token_id: token_id for token_id in ends}

        bind = partial(_bind, tokenizer, model.vocab_size, ends, {})
        self._constraints = _PerPrompt("constraint", constraint, bind)
        if count is not None:
            self.check_count(count)

        self._decode = None
        if tokenizer is not None:
            self._decode = partial(
                tokenizer.decode,
                skip_special_tokens=skip_special_tokens,
                clean_up_tokenization_spaces=False,  # it would rewrite text that is already out
            )

    def check_count(self, count: int) -> None:
        if self.prefix is not None:
            self.prefix.check_count(count)
        lengths = self._max_new_tokens, self._min_new_tokens, self._sinks
        for option in (*lengths, self._sampling, self._processors, self._stops, self._constraints):
            if option.is_list and len(option.values) != count:
                raise ValueError(
                    f"{option.name} has {len(option.values)} values for {count} prompts"
                )

    def encode(self, index: int, prompt: Prompt) -> list[int]:
        """A prompt's ids, with its row of the prefix in front if there is a prefix."""
        if self.prefix is not None:
            return self.prefix.continued(index, prompt, self.model, self.tokenizer)
        return encode(f"prompt {index}", prompt, self.model, self.tokenizer, self.context_length)

    def of_prompt(self, index: int, prompt_ids: Sequence[int]) -> RequestOptions:
        """The record for one prompt. Ask in order, as an unseeded row draws its seed here."""
        most, least = self._max_new_tokens.of_prompt(index), self._min_new_tokens.of_prompt(index)
        stop_strings, special_stops = self._stops.of_prompt(index)
        constraint = self._constraints.of_prompt(index)
        if constraint and (least or stop_strings):
            name = "min_new_tokens" if least else "stop"
            raise ValueError(
                f"prompt {index}: {name} cannot be used with a constraint, which alone decides "
                "where the text may end"
            )
        if open_ended := most is None:
            can_stop = self._stop_ids or stop_strings or constraint
            if self.context_length >= sys.maxsize and not can_stop:
                raise ValueError(
                    f"prompt {index}: with max_new_tokens=None nothing would end it, as there is "
                    "no stop id or stop string, and the model's context has no limit"
                )
            most = max(self.context_length - len(prompt_ids), least)
        if least > most:
            raise ValueError(f"min_new_tokens={least} is above max_new_tokens={most}")
        check_context(f"prompt {index}", len(prompt_ids), most, self.context_length)
        sampling = self._sampling.of_prompt(index) or GREEDY
        if sampling.temperature <= 0:
            seed = 0
        elif sampling.seed is None:
            seed = int(torch.randint(2**62, ()))  # so torch.manual_seed repeats an unseeded run
        else:  # rows that share one `Sampling` must not draw alike
            seed = noise_key(sampling.seed, 0 if self._sampling.is_list else index)
        processors = self._processors.of_prompt(index)
        if self._rules:  # after the caller's, which therefore cannot bring a banned token back
            eos_ids = [] if constraint else self._eos_ids
            rules = rule_processors(self._rules, list(prompt_ids), most, eos_ids, self._device)
            processors += tuple(map(as_row_processor, rules))
        return RequestOptions(
            max_new_tokens=most,
            open_ended=open_ended,
            min_new_tokens=least,
            sampling=sampling,
            seed=seed,
            top_logprobs=self._top_logprobs,
            processors=processors + ((constraint,) if constraint else ()),
            constraint=constraint,
            stop_ids={**special_stops, **self._stop_ids} if special_stops else self._stop_ids,
            stop_strings=stop_strings,
            decode=self._decode,
            n=self.n,
            vocab_size=self.model.vocab_size,
            prefix=self.prefix and self.prefix.row(index),
            use_cache=self._use_cache,
            window=self._window,
            sinks=self._sinks.of_prompt(index) if self._window else 0,
        )


class _PerPrompt:
    """An option that is one value for all prompts, or a list with a value for each."""

    def __init__(self, name: str, given: Any, check: Callable[[str, Any], Any]) -> None:
        given = given.tolist() if hasattr(given, "tolist") else given
        self.name, self.is_list = name, self._has_one_each(given)
        self.values = [check(name, value) for value in (given if self.is_list else [given])]

    def _has_one_each(self, given: Any) -> bool:
        return isinstance(given, list | tuple | range)

    def of_prompt(self, index: int) -> Any:
        if self.is_list and index >= len(self.values):
            count = len(self.values)
            raise ValueError(f"{self.name} has {count} values, but there are more prompts")
        return self.values[index if self.is_list else 0]


class _ListPerPrompt(_PerPrompt):
    """An option that is one list for all prompts, or a list of lists."""

    def _has_one_each(self, given: Any) -> bool:
        items = given if isinstance(given, list | tuple) else []
        # A list that can be called, such as transformers' LogitsProcessorList, is one processor.
        return bool(items) and all(isinstance(x, list | tuple) and not callable(x) for x in items)


_check_length = partial(check_int, minimum=0)


def _check_limit(name: str, value: Any) -> int | None:
    return None if value is None else _check_length(name, value)


def _check_window(
    model: ModelRunner, window: Any, sinks: _PerPrompt, use_cache: bool, prefix: Prefix | None
) -> int | None:
    if window is None:
        if sinks.is_list or sinks.values != [4]:
            given = sinks.values if sinks.is_list else sinks.values[0]
            raise ValueError(f"sinks={given!r} needs a window")
        return None
    if not hasattr(model.model, "check_window"):
        raise ValueError(
            "window needs our own model of the Llama family, as `load` gives for Llama, "
            f"SmolLM2, Mistral, Qwen2 and Qwen3, but got a {type(model.owner).__name__}"
        )
    model.model.check_window()
    if check_int("window", window, 1) + max(sinks.values, default=0) > model.context_length:
        raise ValueError(
            f"window={window} and sinks={max(sinks.values, default=0)} together do not fit in the "
            f"model's context of {model.context_length}"
        )
    if prefix is not None or not use_cache:
        other = "use_cache=False" if prefix is None else "prefix"
        raise ValueError(f"window cannot be used with {other}")
    return int(window)


def _check_sampling(vocab_size: int, name: str, value: Any) -> Sampling | None:
    if not isinstance(value, Sampling | None):
        raise TypeError(f"{name} must be a Sampling or None, got {value!r}")
    if value is not None and value.logit_bias:
        check_ids("logit_bias", [max(value.logit_bias)], vocab_size)
    return value


def _check_processors(name: str, value: Any) -> tuple[RowProcessor, ...]:
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, got {reprlib.repr(value)}")
    return tuple(map(as_row_processor, value))


def _bind(
    tokenizer: Tokenizer,
    vocab_size: int,
    stop_ids: list[int],
    bound: dict[int, BoundConstraint],
    name: str,
    value: Any,
) -> BoundConstraint | None:
    """`bound` holds those done so far, since a list may name one constraint for many prompts."""
    if value is None:
        return None
    if isinstance(value, type) or not isinstance(value, AnyConstraint):
        raise TypeError(f"{name} must be a Constraint or None, got {reprlib.repr(value)}")
    if id(value) not in bound:
        bound[id(value)] = value.bind(tokenizer, vocab_size, stop_ids)
    return bound[id(value)]


def _check_stops(
    tokenizer: Tokenizer, skip_special_tokens: bool, name: str, stop: Any
) -> tuple[tuple[str, ...], dict[int, str]]:
    """The stop strings, and by id those of them that are special tokens."""
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if any(type(each) is not str for each in stops):
        raise TypeError(
            f"{name} must be a list of strings, or a list of such lists, got {reprlib.repr(stop)}"
        )
    if "" in stops:
        raise ValueError(f"stop cannot hold an empty string, got {stop!r}")
    if stops and tokenizer is None:
        raise ValueError(f"stop={stop!r} needs a tokenizer")
    return stops, _special_stops(stops, tokenizer) if stops and skip_special_tokens else {}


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
