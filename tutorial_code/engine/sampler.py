"""From a batch's logits to each row's next token (chapter 2). Choosing changes no row."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..decoding.processors import apply_checked
from ..sampling import Sampling, distributions, draw, exponential_noise, noise_key
from .options import GREEDY
from .request import Choice, Row


def choose(rows: Sequence[Row], logits: Tensor) -> Iterator[tuple[Row, Choice]]:
    """Each unfinished row and its next token, from logits [B, V], in the order of the prompts."""
    places = [place for place, row in enumerate(rows) if not row.finished]
    if len(places) < len(rows):
        rows, logits = [rows[place] for place in places], logits[places]
    logits = logits.float()
    logprobs = logits.log_softmax(-1)
    # A CPU is fastest with one row at a time, since the filters then work on a shortlist of the
    # vocabulary. But that reads tensors several times a row, and each read waits for a GPU.
    at_once = not logits.is_cpu and all(type(row.options.sampling) is Sampling for row in rows)
    if at_once and not all(map(_takes_best, rows)):
        ids, chances = _draw_at_once(rows, logits)
    else:
        ids = logits.max(-1, keepdim=True).indices  # the argmax is all that a greedy row needs
        chances = logits.new_ones(ids.shape)
    picks = torch.cat([ids.float(), chances, logprobs.gather(-1, ids)], -1).tolist()
    tops = _top_logprobs(rows, logprobs)

    for place, row in sorted(enumerate(rows), key=lambda pair: pair[1].index):
        if row.finished:  # a stream's reader has just cancelled it
            continue
        token_id, prob, logprob = picks[place]
        if not (at_once or _takes_best(row)) or math.isnan(prob + logprob):  # a NaN raises here
            token_ids, probs = candidates(row, logits[place])
            drawn = draw(token_ids, probs, draw_key(row)) if len(token_ids) > 1 else 0
            token_id, prob = int(token_ids[drawn]), float(probs[drawn])
            logprob = _checked(row, logprobs[place, token_id])
        yield row, Choice(int(token_id), logprob, math.log(prob), tops[place])


def _takes_best(row: Row) -> bool:
    options = row.options
    edits_logits = options.processors or len(row.token_ids) < options.min_new_tokens
    return options.sampling == GREEDY and not edits_logits


def _draw_at_once(rows: Sequence[Row], logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's token [B, 1] and its probability [B, 1], with no read from the device."""
    pairs = zip(rows, logits, strict=True)
    edited = [processed(row, penalised(row, own)).to(logits) for row, own in pairs]
    probs = distributions([row.options.sampling for row in rows], torch.stack(edited))
    keys = torch.tensor([[draw_key(row)] for row in rows], device=logits.device)
    noise = exponential_noise(keys, torch.arange(logits.shape[-1], device=logits.device))
    ids = (probs / noise).argmax(-1, keepdim=True)
    return ids, probs.gather(-1, ids)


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
    [top] = _top_logprobs([row], logprobs[None])
    return Choice(token_id, _checked(row, logprobs[token_id]), math.log(prob), top)


def _checked(row: Row, logprob: Tensor) -> float:
    if math.isnan(value := float(logprob)):
        raise ValueError(f"row {row.index}: the model's logits contain NaN or infinity")
    return value


def _top_logprobs(rows: Sequence[Row], logprobs: Tensor) -> list[dict[int, float]]:
    """Each row's best ids and their log-probabilities, from all of them [B, V]."""
    counts = [row.options.top_logprobs for row in rows]
    if not any(counts):
        return [{} for _ in rows]
    values, ids = (each.tolist() for each in logprobs.topk(max(counts)))
    return [dict(zip(ids[i][:n], values[i][:n], strict=True)) for i, n in enumerate(counts)]
