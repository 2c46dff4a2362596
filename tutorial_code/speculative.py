"""Speculative decoding: guess several tokens cheaply, then check them in one pass (chapter 9)."""

from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from .cache import BaseCache
from .checks import check_context, check_int
from .choosing import as_choice, candidates, choose, draw_key
from .options import Options
from .prompts import Prompts, encode_prompts
from .results import Completion, Event, collect
from .rows import Choice, Row
from .runner import Runner
from .sampling import draw, exponential_noise, noise_key
from .trace import Trace

Guess = tuple[int, Tensor | None]  # a token, and the distribution [V] behind it; None if certain


def lookup_draft(ids: Sequence[int], limit: int) -> list[int]:
    """Find where the end of the text occurred before, and guess that it goes on the same way.

    Checking a guess costs time, so a short match earns few guesses and a single token none.
    """
    best_size = best_end = 0
    for end in range(len(ids) - 1, 0, -1):  # of equally long matches, the latest wins
        size = 0
        while size < min(end, limit + 1) and ids[end - 1 - size] == ids[-1 - size]:
            size += 1
        if size > best_size:
            best_size, best_end = size, end
    count = min(limit, 2 * best_size - 3)
    # A match that runs into the end of the text is a loop, so go round it.
    return [ids[best_end + ahead % (len(ids) - best_end)] for ahead in range(count)]


def accept_or_resample(target: Tensor, draft: Tensor, token: int, key: int) -> int:
    """Turn a token drawn from `draft` [V] into one from `target` [V], the same if possible."""
    uniform = torch.exp(-exponential_noise(noise_key(key, "accept"), torch.tensor(0)))
    if uniform * draft[token] < target[token]:  # so with probability min(1, target / draft)
        return token
    shortfall = (target - draft).clamp(min=0)  # where the draft proposes too seldom
    if not shortfall.any():  # the two differ by rounding alone
        shortfall = target
    token_ids = shortfall.nonzero()[:, 0]
    return int(token_ids[draw(token_ids, shortfall[token_ids], key)])


def generate_speculative(
    model: Any,
    prompts: Prompts,
    *,
    draft: Any = None,
    lookahead: int = 8,
    prefill_chunk: int = 512,
    attention_mask: Tensor | None = None,
    trace: Trace | None = None,
    **options: Any,
) -> list[Completion]:
    """`generate` in fewer steps: the same tokens when greedy, the same distribution when sampled.

    Args:
        draft: a smaller model with the same vocabulary. None looks in each row's own text.
        lookahead: the most tokens to guess in one step.
        options: `generate`'s tokenizer, length, sampling, stop and processor arguments.
    """
    runner = Runner(model, prefill_chunk=prefill_chunk, trace=trace)
    runner.require_cache("generate_speculative")
    check_int("lookahead", lookahead, 1)
    sequences = encode_prompts(runner.model, prompts, options.get("tokenizer"), attention_mask)
    checked = Options(runner.model, len(sequences), **options)
    rows = [Row(index, ids, checked.of_prompt(index, ids)) for index, ids in enumerate(sequences)]
    runner.check_memory(sum(row.min_length for row in rows))
    drafter = None
    if draft is not None:
        drafter = Runner(draft, prefill_chunk=prefill_chunk)
        drafter.require_cache("draft")
        if drafter.model.vocab_size != runner.model.vocab_size:
            raise ValueError(
                f"draft has a vocabulary of {drafter.model.vocab_size} tokens, "
                f"but the model's has {runner.model.vocab_size}"
            )
        for row in rows:
            name = f"prompt {row.index}, for the draft model"
            new_tokens = row.options.max_new_tokens
            check_context(name, len(row.ids), new_tokens, drafter.model.context_length)
    return collect(runner.recorder.watch(_speculate(runner, drafter, rows, lookahead)))


def _speculate(
    runner: Runner, drafter: Runner | None, rows: list[Row], lookahead: int
) -> Generator[Event, None, None]:
    yield from (row.empty_event() for row in rows if row.finished)
    rows = [row for row in rows if not row.finished]
    prompts = [row.ids for row in rows]
    longest = max((row.max_length for row in rows), default=0)
    cache = runner.new_cache(prompts, longest)
    draft_cache = (drafter or runner).new_cache(prompts, longest)  # takes no memory if unused
    runner.feed([ids[:-1] for ids in prompts], cache, trace_as_prefill=True)

    while rows:
        # The model adds a token of its own after the guesses, so leave room for it.
        limits = [min(lookahead, row.max_length - len(row.ids) - 1) for row in rows]
        if drafter is not None:
            drafts = _draft_with_model(drafter, draft_cache, rows, limits)
        else:
            found = map(lookup_draft, (row.ids for row in rows), limits)
            drafts = [[(token, None) for token in tokens] for tokens in found]
        logits = runner.feed(_with_guesses(rows, drafts), cache, keep=max(map(len, drafts)) + 1)
        runner.recorder.step([row.index for row in rows], drafted=sum(map(len, drafts)))

        for row, guesses, row_logits in zip(rows, drafts, logits, strict=True):
            for guess, next_logits in zip(
                [*guesses, None], row_logits[-len(guesses) - 1 :], strict=True
            ):
                event = row.append(_verify(row, guess, next_logits))
                accepted = guess is not None and guess[0] == event.token_id
                runner.recorder.trace.tokens_accepted += accepted
                yield event
                if row.finished or not accepted:
                    break

        _forget_rejected_and_finished(draft_cache, rows)
        rows = _forget_rejected_and_finished(cache, rows)


def _forget_rejected_and_finished(cache: BaseCache, rows: list[Row]) -> list[Row]:
    """Returns the rows that are left, in the cache's new order, which is the same in any cache."""
    pairs = zip(cache.lengths, rows, strict=True)
    cache.rewind([min(held, len(row.ids) - 1) for held, row in pairs])
    places = cache.drop(place for place, row in enumerate(rows) if row.finished)
    return [rows[place] for place in places]


def _verify(row: Row, guess: Guess | None, logits: Tensor) -> Choice:
    """The row's next token, from logits [V]. It is the guess if that is accepted."""
    if guess is None or guess[1] is None:
        # With no guess, or a certain one, the rule comes to this: choose as `generate` does.
        [(_, choice)] = choose([row], logits[None])
        return choice
    target = _spread(*candidates(row, logits), len(logits))
    token = accept_or_resample(target, guess[1].to(target.device), guess[0], draw_key(row))
    return as_choice(row, token, float(target[token]), logits.float().log_softmax(-1))


def _draft_with_model(
    drafter: Runner, cache: BaseCache, rows: list[Row], limits: list[int]
) -> list[list[Guess]]:
    """Guesses under each row's sampling. Its processors see only tokens that the row keeps."""
    drafts: list[list[Guess]] = [[] for _ in rows]
    for ahead in range(max(limits)):
        logits = drafter.feed(_with_guesses(rows, drafts), cache)
        for row, limit, guesses, row_logits in zip(rows, limits, drafts, logits, strict=True):
            if ahead < limit:
                output = row.token_ids + [token for token, _ in guesses]
                sampling = row.options.sampling
                scores = sampling.penalise(row_logits[-1], row.prompt_ids, output)
                try:
                    token_ids, probs = sampling.candidates(scores)
                except ValueError as error:
                    raise ValueError(f"row {row.index}, in the draft model: {error}") from None
                token = int(token_ids[draw(token_ids, probs, draw_key(row, "draft", ahead))])
                certain = len(token_ids) == 1
                guesses.append((token, None if certain else _spread(token_ids, probs, len(scores))))
    return drafts


def _with_guesses(rows: list[Row], drafts: list[list[Guess]]) -> list[list[int]]:
    return [row.ids + [token for token, _ in d] for row, d in zip(rows, drafts, strict=True)]


def _spread(token_ids: Tensor, probs: Tensor, vocab_size: int) -> Tensor:
    return probs.new_zeros(vocab_size).scatter(0, token_ids, probs)
