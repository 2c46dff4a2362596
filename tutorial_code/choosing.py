"""From a batch's logits to each row's next token (chapter 2). Choosing changes no row."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .options import GREEDY
from .processors import apply_checked
from .rows import Choice, Row
from .sampling import Sampling, draw, noise_key


def choose(rows: Sequence[Row], logits: Tensor) -> Iterator[tuple[Row, Choice]]:
    """Each unfinished row and its next token, from logits [B, V], in the order of the prompts."""
    places = [place for place, row in enumerate(rows) if not row.finished]
    if len(places) < len(rows):
        rows, logits = [rows[place] for place in places], logits[places]
    logits = logits.float()
    logprobs = logits.log_softmax(-1)
    best = logits.max(-1, keepdim=True).indices  # the argmax, which is all that a greedy row needs
    best_ids, best_logprobs = best[:, 0].tolist(), logprobs.gather(-1, best)[:, 0].tolist()

    for place, row in sorted(enumerate(rows), key=lambda pair: pair[1].index):
        if row.finished:  # a stream's reader has just cancelled it
            continue
        options = row.options
        edits_logits = options.processors or len(row.token_ids) < options.min_new_tokens
        takes_best = options.sampling == GREEDY and not edits_logits
        if takes_best and not math.isnan(best_logprobs[place]):  # for a NaN, `else` raises an error
            top = _top_logprobs(row, logprobs[place]) if options.top_logprobs else {}
            yield row, Choice(best_ids[place], best_logprobs[place], 0.0, top)
        else:
            # One row at a time, since its filters then work on a shortlist of the vocabulary.
            token_ids, probs = candidates(row, logits[place])
            drawn = draw(token_ids, probs, draw_key(row)) if len(token_ids) > 1 else 0
            yield row, as_choice(row, int(token_ids[drawn]), float(probs[drawn]), logprobs[place])


def candidates(row: Row, logits: Tensor) -> tuple[Tensor, Tensor]:
    """From logits [V], the ids that may come next in this row, and their probabilities."""
    logits = processed(row, penalised(row, logits))
    try:
        return row.options.sampling.candidates(logits)
    except ValueError as error:
        raise ValueError(f"row {row.index}: {error}") from None


def processed(row: Row, logits: Tensor) -> Tensor:
    """Logits [V] after the row's processors, its constraint and its `min_new_tokens`."""
    options = row.options
    for processor, state in zip(options.processors, row.states, strict=True):
        logits = apply_checked(processor, state, logits, row.index)
    if len(row.token_ids) < options.min_new_tokens:
        logits = logits.clone()
        logits[list(options.stop_ids)] = -math.inf
    return logits


def penalised(row: Row, logits: Tensor, guesses: Sequence[int] = ()) -> Tensor:
    """Logits [V] after the row's bias and penalties, which count any guessed tokens as its own."""
    sampling = row.options.sampling
    if type(sampling) is not Sampling:  # a subclass may have rules of its own, which read lists
        return sampling.penalise(logits, row.prompt_ids, [*row.token_ids, *guesses])
    if (
        sampling.repetition_penalty == 1
        and sampling.frequency_penalty == sampling.presence_penalty == 0
    ):
        return sampling.penalise(logits)  # a bias needs no history
    prompt, new = row.history()
    return sampling.penalise(logits, prompt, torch.cat([new, new.new_tensor(guesses)]))


def draw_key(row: Row, purpose: str = "draw", ahead: int = 0) -> int:
    """The key to the random numbers for a row's next token, or for the one `ahead` of that."""
    return noise_key(row.options.seed, len(row.token_ids) + ahead, purpose)


def as_choice(row: Row, token_id: int, prob: float, logprobs: Tensor) -> Choice:
    """A token that was drawn with probability `prob`. `logprobs` [V] are the model's own."""
    logprob = float(logprobs[token_id])
    if math.isnan(logprob):
        raise ValueError(f"row {row.index}: the model's logits contain NaN or infinity")
    top = _top_logprobs(row, logprobs) if row.options.top_logprobs else {}
    return Choice(token_id, logprob, math.log(prob), top)


def _top_logprobs(row: Row, logprobs: Tensor) -> dict[int, float]:
    values, token_ids = logprobs.topk(row.options.top_logprobs)
    return dict(zip(token_ids.tolist(), values.tolist(), strict=True))
