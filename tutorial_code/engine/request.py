"""One request: the tokens that it has so far, and the rules that end it.

A request never sees another, which is why its result cannot depend on its batch.
"""

from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..results import Completion, Event, FinishReason
from ..sampling import noise_key
from ..stopping import RowText
from .batch import Seq
from .options import RequestOptions


@dataclass(frozen=True)
class SampledToken:
    """A request's next token, as the sampler chose it."""

    token_id: int
    logprob: float  # under the model's own logits
    sampled_logprob: float  # under the distribution that it was drawn from
    top_logprobs: dict[int, float] = field(default_factory=dict)


class Request(Seq):
    """One prompt on its way to a `Completion`. With `n`, several have the same `request_id`."""

    def __init__(self, prompt_ids: list[int], options: RequestOptions, number: int = 0) -> None:
        super().__init__(list(prompt_ids), request_id=number, row=number * options.n)
        self.use_cache, self.window, self.sinks = options.use_cache, options.window, options.sinks
        self.cacheable = self.use_cache and self.window is None
        self.prompt_ids, self.options = prompt_ids, options
        self.token_ids: list[int] = []  # the new tokens; `ids` is the prompt and then these
        self.max_length = len(prompt_ids) + options.max_new_tokens
        self.max_draft_length = self.max_length - 1  # the bonus token after a draft needs room too
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None  # once this is set, the sampler ends the request
        self.proposers: list[Any] = []  # of draft tokens, as in `drafts.py`
        self.states = [processor.start(list(prompt_ids)) for processor in options.processors]
        self._history: tuple[Tensor, Tensor] | None = None
        self._choices: list[SampledToken] = []
        self._stop_reason: int | str | None = None
        self._text: RowText | None = None
        if options.constraint and options.constraint.is_stuck(self.states[-1]):
            raise ValueError(
                f"row {self.row}: no token is left to choose, as the constraint's text would have "
                f"to go on after one of the stop ids {list(options.stop_ids)}"
            )
        if options.decode is not None:
            before = options.constraint.text_start if options.constraint else prompt_ids
            self._text = RowText(options.decode, before, options.stop_strings)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    def append(self, choice: SampledToken) -> Event:
        """Record the next token, and see whether it ends the request. Stop rules go here."""
        token_id, options, constraint = choice.token_id, self.options, self.options.constraint
        self.ids.append(token_id)
        self.token_ids.append(token_id)
        self._choices.append(choice)

        # The ids are judged before the text, since a request that ends releases its held-back text.
        may_stop = len(self.token_ids) > options.min_new_tokens
        if may_stop:
            is_last = constraint and constraint.is_last(self.states[-1], token_id)
            self._stop_reason = "constraint" if is_last else options.stop_ids.get(token_id)
        reason: FinishReason | None = "length" if len(self.ids) == self.max_length else None
        shown = None if token_id in options.stop_ids else token_id
        if constraint and not constraint.is_match(self.states[-1]):
            shown = token_id  # even a stop id, as the match needs it
        if self._stop_reason is not None:
            matched = self.token_ids[:-1] if shown is None else self.token_ids
            reason = "invalid" if constraint and not constraint.is_valid(matched) else "stop"

        piece = None
        if self._text is not None:
            piece = self._text.add(shown, may_stop=may_stop, last=reason is not None)
            if self._text.stop_found is not None:
                reason, self._stop_reason = "stop", self._text.stop_found

        if reason is None:
            pairs = zip(options.processors, self.states, strict=True)
            self.states = [processor.advance(state, token_id) for processor, state in pairs]
            if constraint and constraint.is_stuck(self.states[-1]):
                reason = "invalid"
        self.finish_reason = reason
        return self._event(choice, piece)

    def end(self, reason: FinishReason) -> Event:
        """Finish with no new token. This last event has whatever text was held back."""
        self.finish_reason, piece = reason, None
        try:
            if self._text is not None:
                piece = self._text.add(None, may_stop=False, last=True)
        except Exception as error:  # from its tokenizer
            self.finish_reason, self.error = "error", self.error or error
        return self._event(None, piece)

    def max_draft_tokens(self) -> int:
        """How many the next step may verify."""
        most = max((proposer.max_draft_tokens(self) for proposer in self.proposers), default=0)
        return max(min(most, self.max_draft_length - len(self.ids)), 0)

    def history(self) -> tuple[Tensor, Tensor]:
        """The prompt's ids and the new ones as tensors, with no need to convert them all again."""
        prompt, new = self._history or (torch.tensor(self.prompt_ids), torch.zeros(0).long())
        self._history = prompt, torch.cat([new, new.new_tensor(self.token_ids[len(new) :])])
        return self._history

    def fork(self) -> "Request":
        """A request with the same past, which goes on by itself. It has no pages yet."""
        child = copy(self)  # the two share the processors' states, which nothing ever changes
        child.prompt_ids, child.ids = list(self.prompt_ids), list(self.ids)
        child.token_ids, child._choices = list(self.token_ids), list(self._choices)
        child.num_computed_tokens, child.page_table, child.model_states = 0, [], {}
        child.page_hashes = list(self.page_hashes)
        child._text = None if self._text is None else self._text.fork()
        return child

    def fork_samples(self) -> list["Request"]:
        """This request and its forks, `n` in all, which differ in their seeds."""
        forks = [self.fork() for _ in range(1, self.options.n)]
        for sample, fork in enumerate(forks, start=1):
            fork.row += sample
            fork.options = replace(
                self.options, seed=noise_key(self.options.seed, "sample", sample)
            )
        return [self, *forks]

    def _event(self, choice: SampledToken | None, piece: str | None) -> Event:
        completion, wants_top = None, self.options.top_logprobs > 0
        if self.finish_reason is not None:
            completion = Completion(
                prompt_ids=self.prompt_ids,
                token_ids=self.token_ids,
                logprobs=[choice.logprob for choice in self._choices],
                sampled_logprobs=[choice.sampled_logprob for choice in self._choices],
                text=None if self._text is None else "".join(self._text.pieces),
                finish_reason=self.finish_reason,
                stop_reason=self._stop_reason,
                top_logprobs=[each.top_logprobs for each in self._choices] if wants_top else None,
                error=self.error,
            )
        return Event(
            request=self.request_id,
            row=self.row,
            token_id=choice.token_id if choice else None,
            text=piece,
            completion=completion,
            logprob=choice.logprob if choice else None,
            top_logprobs=dict(choice.top_logprobs) if choice and wants_top else None,
        )
