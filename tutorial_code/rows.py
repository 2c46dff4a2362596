"""One row of a generation: the tokens that it has so far, and the rules that end it.

Every loop uses it. A row never sees another, which is why its result cannot depend on its batch.
"""

from copy import copy
from dataclasses import dataclass

from .options import RowOptions
from .results import Completion, Event
from .stopping import RowText


@dataclass(frozen=True)
class Choice:
    """A row's next token, as `choosing.py` chose it."""

    token_id: int
    logprob: float  # under the model's own logits
    sampled_logprob: float  # under the distribution that it was drawn from


class Row:
    """One prompt on its way to a `Completion`. `index` is its place among the results."""

    def __init__(self, index: int, prompt_ids: list[int], options: RowOptions) -> None:
        self.index, self.prompt_ids, self.options = index, prompt_ids, options
        self.ids = list(prompt_ids)  # the prompt and then the new tokens: what the model reads
        self.token_ids: list[int] = []  # the new tokens alone
        self.max_length = len(prompt_ids) + options.max_new_tokens
        self.finished = options.max_new_tokens == 0
        self.states = [processor.start(list(prompt_ids)) for processor in options.processors]
        self._choices: list[Choice] = []
        self._stop_reason: int | str | None = None
        self._text: RowText | None = None
        if options.decode is not None:
            self._text = RowText(options.decode, prompt_ids, options.stop_strings)

    def append(self, choice: Choice) -> Event:
        """Record the next token, and see whether it ends the row. All the stop rules are here."""
        token_id, options = choice.token_id, self.options
        self.ids.append(token_id)
        self.token_ids.append(token_id)
        self._choices.append(choice)

        # Rules on the ids. They come first, since a row that ends must give up any held-back text.
        self._stop_reason = options.stop_ids.get(token_id)
        self.finished = self._stop_reason is not None or len(self.ids) == self.max_length

        # Rules on the text.
        piece = None
        if self._text is not None:
            piece = self._text.add(
                None if token_id in options.stop_ids else token_id,  # a stop id is not shown
                may_stop=len(self.token_ids) > options.min_new_tokens,
                last=self.finished,
            )
            if self._text.stop_found is not None:
                self.finished, self._stop_reason = True, self._text.stop_found

        if not self.finished:
            pairs = zip(options.processors, self.states, strict=True)
            self.states = [processor.advance(state, token_id) for processor, state in pairs]
        return self._event(token_id, piece)

    def empty_event(self) -> Event:
        """The only event of a row that asked for no tokens."""
        return self._event(None, None if self._text is None else "")

    def fork(self, index: int) -> "Row":
        """A second row with the same past and the same options, which goes on by itself."""
        twin = copy(self)  # the two share the processors' states, which nothing ever changes
        twin.index, twin.prompt_ids = index, list(self.prompt_ids)
        twin.ids, twin.token_ids = list(self.ids), list(self.token_ids)
        twin._choices = list(self._choices)
        twin._text = None if self._text is None else self._text.fork()
        return twin

    @property
    def min_length(self) -> int:
        """A length that the row is sure to reach, so that a hopeless job is refused at once."""
        if self.options.stop_ids or self.options.stop_strings:
            return len(self.prompt_ids) + self.options.min_new_tokens
        return self.max_length

    def _event(self, token_id: int | None, piece: str | None) -> Event:
        completion = None
        if self.finished:
            completion = Completion(
                prompt_ids=self.prompt_ids,
                token_ids=self.token_ids,
                logprobs=[choice.logprob for choice in self._choices],
                sampled_logprobs=[choice.sampled_logprob for choice in self._choices],
                text=None if self._text is None else "".join(self._text.pieces),
                finish_reason="length" if self._stop_reason is None else "stop",
                stop_reason=self._stop_reason,
            )
        return Event(row=self.index, token_id=token_id, text=piece, completion=completion)
