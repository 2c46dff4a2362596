"""One row of a generation: the tokens that it has so far, and the rules that end it.

Every loop uses it. A row never sees another, which is why its result cannot depend on its batch.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from ..sampling import noise_key
from ..stopping import RowText
from .options import Options, RowOptions
from .results import Completion, Event


@dataclass(frozen=True)
class Choice:
    """A row's next token, as `choosing.py` chose it."""

    token_id: int
    logprob: float  # under the model's own logits
    sampled_logprob: float  # under the distribution that it was drawn from
    top_logprobs: dict[int, float] = field(default_factory=dict)


class Row:
    """One prompt on its way to a `Completion`. `index` is its number, and never changes."""

    def __init__(self, index: int, prompt_ids: list[int], options: RowOptions) -> None:
        self.index, self.prompt_ids, self.options = index, prompt_ids, options
        self.prompt_number = index  # with `n`, several rows have the same
        self.ids = list(prompt_ids)  # the prompt and then the new tokens: what the model reads
        self.token_ids: list[int] = []  # the new tokens alone
        self.max_length = len(prompt_ids) + options.max_new_tokens
        self.finished = options.max_new_tokens == 0
        self.states = [processor.start(list(prompt_ids)) for processor in options.processors]
        self._history: tuple[Tensor, Tensor] | None = None
        self._choices: list[Choice] = []
        self._stop_reason: int | str | None = None
        self._cancelled = self._invalid = False
        self._text: RowText | None = None
        if options.constraint and options.constraint.is_stuck(self.states[-1]):
            raise ValueError(
                f"row {index}: no token is left to choose, as the constraint's text would have to "
                f"go on after one of the stop ids {list(options.stop_ids)}"
            )
        if options.decode is not None:
            before = options.constraint.text_start if options.constraint else prompt_ids
            self._text = RowText(options.decode, before, options.stop_strings)

    def append(self, choice: Choice) -> Event:
        """Record the next token, and see whether it ends the row."""
        token_id, options = choice.token_id, self.options
        self.ids.append(token_id)
        self.token_ids.append(token_id)
        self._choices.append(choice)

        # The ids are judged before the text, since a row that ends gives up its held-back text.
        may_stop = len(self.token_ids) > options.min_new_tokens
        self._stop_reason = self._reason_to_stop() if may_stop else None
        self.finished = self._stop_reason is not None or len(self.ids) == self.max_length
        shown = None if token_id in options.stop_ids else token_id
        if constraint := options.constraint:
            if not constraint.is_match(self.states[-1]):
                shown = token_id  # even a stop id, as the match needs it
            if self._stop_reason is not None:
                matched = self.token_ids[:-1] if shown is None else self.token_ids
                self._invalid = not constraint.is_valid(matched)

        piece = None
        if self._text is not None:
            piece = self._text.add(shown, may_stop=may_stop, last=self.finished)
            if self._text.stop_found is not None:
                self.finished, self._stop_reason = True, self._text.stop_found

        if not self.finished:
            pairs = zip(options.processors, self.states, strict=True)
            self.states = [processor.advance(state, token_id) for processor, state in pairs]
            if constraint and constraint.is_stuck(self.states[-1]):
                self.finished = self._invalid = True
        return self._event(choice, piece)

    def _reason_to_stop(self) -> int | str | None:
        """Why the newest token, `self._choices[-1]`, ends this row, or None if it does not.

        A new stop rule goes here, and into `has_stop_rule` below.
        """
        token_id, constraint = self.token_ids[-1], self.options.constraint
        if constraint and constraint.is_last(self.states[-1], token_id):
            return "constraint"
        return self.options.stop_ids.get(token_id)

    def forced_ids(self, limit: int) -> list[int]:
        """The next ids, as far as the row's constraint leaves no choice and another will follow."""
        if self.finished or not (constraint := self.options.constraint):
            return []
        limit = min(limit, self.max_length - len(self.ids) - 1)
        return constraint.forced_ids(self.states[-1], limit)

    @property
    def min_length(self) -> int:
        """A length that the row is sure to reach, to refuse at once a job that cannot fit."""
        # A rule that is missing here could get a job refused, though its rows would end early.
        options = self.options
        has_stop_rule = options.stop_ids or options.stop_strings or options.constraint
        if has_stop_rule:
            return len(self.prompt_ids) + options.min_new_tokens
        return self.max_length

    def history(self) -> tuple[Tensor, Tensor]:
        """The prompt's ids and the new ones as tensors, with no need to convert them all again."""
        prompt, new = self._history or (torch.tensor(self.prompt_ids), torch.zeros(0).long())
        self._history = prompt, torch.cat([new, new.new_tensor(self.token_ids[len(new) :])])
        return self._history

    def empty_event(self) -> Event:
        """The only event of a row that asked for no tokens."""
        return self._event(None, None if self._text is None else "")

    def cancel(self) -> Event:
        """End the row where it stands. Its last event has whatever text was held back."""
        self.finished = self._cancelled = True
        piece = None if self._text is None else self._text.add(None, may_stop=False, last=True)
        return self._event(None, piece)

    def fork(self, index: int) -> "Row":
        """A row with the same past, which goes on by itself."""
        twin = copy(self)  # the two share the processors' states, which nothing ever changes
        twin.index, twin.prompt_ids = index, list(self.prompt_ids)
        twin.ids, twin.token_ids = list(self.ids), list(self.token_ids)
        twin._choices = list(self._choices)
        twin._text = None if self._text is None else self._text.fork()
        return twin

    def _event(self, choice: Choice | None, piece: str | None) -> Event:
        completion, wants_top = None, self.options.top_logprobs > 0
        if self.finished:
            reason: Literal["length", "stop", "invalid"]
            reason = "length" if self._stop_reason is None else "stop"
            reason = "invalid" if self._invalid else reason
            completion = Completion(
                prompt_ids=self.prompt_ids,
                token_ids=self.token_ids,
                logprobs=[choice.logprob for choice in self._choices],
                sampled_logprobs=[choice.sampled_logprob for choice in self._choices],
                text=None if self._text is None else "".join(self._text.pieces),
                finish_reason="cancelled" if self._cancelled else reason,
                stop_reason=self._stop_reason,
                top_logprobs=[each.top_logprobs for each in self._choices] if wants_top else None,
            )
        if choice is None:
            return Event(row=self.index, token_id=None, text=piece, completion=completion)
        return Event(
            row=self.index,
            token_id=choice.token_id,
            text=piece,
            completion=completion,
            logprob=choice.logprob,
            top_logprobs=dict(choice.top_logprobs) if wants_top else None,
        )


def rows_of_prompt(number: int, prompt_ids: list[int], options: Options) -> list[Row]:
    """A prompt's `n` rows, which differ in their seeds. The first is the row that n=1 gives."""
    first = Row(number * options.n, prompt_ids, options.of_prompt(number, prompt_ids))
    first.prompt_number = number
    rows = [first]
    for sample in range(1, options.n):
        rows.append(twin := first.fork(first.index + sample))
        twin.options = replace(first.options, seed=noise_key(first.options.seed, "sample", sample))
    return rows


def length_limit(rows: Sequence[Row]) -> int | None:
    """The most tokens that any of these rows may come to hold; None if one has no limit set."""
    if any(row.options.open_ended for row in rows):
        return None
    return max((row.max_length for row in rows), default=0)
