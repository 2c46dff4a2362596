"""Speculative decoding: guess several tokens cheaply, then check them in one pass (chapter 9)."""

from collections.abc import Generator, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache import BaseCache
from ..checks import check_context, check_int
from ..sampling import draw, exponential_noise, noise_key
from ..text.prompts import Prompts, encode_prompts
from ..tools.trace import Trace
from .options import Options
from .request import Choice, Row, length_limit
from .results import Completion, Event, collect
from .runner import Runner
from .sampler import as_choice, candidates, choose, draw_key, penalised

Guess = tuple[int, Tensor | None]  # a token, and the distribution [V] behind it; None if certain
MOST_PADDING = 512  # how many ids a draft's vocabulary may differ by, or 2% if that is more


def lookup_draft(ids: Sequence[int], limit: int, ends: Iterable[int] | None = None) -> list[int]:
    """Find where the end of the text occurred before, and guess that it goes on the same way.

    Checking a guess costs time, so a short match earns few guesses and a single token none.
    `ends` are the places at which a match may end, latest first. By default, all are tried.
    """
    best_size = best_end = 0
    for end in range(len(ids) - 1, 0, -1) if ends is None else ends:
        size = 0
        while size < min(end, limit + 1) and ids[end - 1 - size] == ids[-1 - size]:
            size += 1
        if size > best_size:  # of equally long matches, the latest wins
            best_size, best_end = size, end
        if size > limit:  # no match can earn more
            break
    count = min(limit, 2 * best_size - 3)
    # If the copying reaches the end of the text, it repeats the part that it has copied.
    return [ids[best_end + ahead % (len(ids) - best_end)] for ahead in range(count)]


class PairIndex:
    """Where each pair of tokens occurs in a growing text, so a lookup need not read all of it."""

    def __init__(self, ids: list[int]) -> None:
        self._ids, self._indexed = ids, 2
        self._ends: dict[tuple[int, ...], list[int]] = {}

    def earlier_ends(self) -> Iterable[int]:
        """The ends of the earlier uses of the text's last two tokens, latest first."""
        for end in range(self._indexed, len(self._ids)):
            self._ends.setdefault(tuple(self._ids[end - 2 : end]), []).append(end)
        self._indexed = max(len(self._ids), 2)
        return reversed(self._ends.get(tuple(self._ids[-2:]), []))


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
        options: `generate`'s tokenizer, length, sampling, stop, processor and constraint
            arguments, and `top_logprobs`.
    """
    runner = Runner(model, prefill_chunk=prefill_chunk, trace=trace)
    check_int("lookahead", lookahead, 1)
    sequences = encode_prompts(runner.model, prompts, options.get("tokenizer"), attention_mask)
    checked = Options(runner.model, len(sequences), **options)
    if checked.n > 1:
        raise ValueError(f"generate_speculative does not support n={checked.n}: use generate()")
    rows = [Row(index, ids, checked.of_prompt(index, ids)) for index, ids in enumerate(sequences)]
    longest = max((row.max_length - 1 for row in rows), default=0)
    runner.require_cache("generate_speculative", longest)
    batches = runner.batches(rows, keep=lookahead + 1)
    for batch in batches:
        runner.check_memory(sum(row.min_length for row in batch))
    drafter = None
    if draft is not None:
        drafter = Runner(draft, prefill_chunk=prefill_chunk)
        drafter.require_cache("draft", longest)
        # Models of one family may round a vocabulary up with unused ids, to some multiple of 8.
        ours, theirs = runner.model.vocab_size, drafter.model.vocab_size
        if abs(ours - theirs) > max(MOST_PADDING, ours // 50) or (theirs > ours and theirs % 8):
            raise ValueError(
                f"draft has a vocabulary of {theirs} tokens, but the model's has {ours}"
            )
        for row in rows:
            name = f"prompt {row.index}, for the draft model"
            new_tokens = row.options.max_new_tokens
            check_context(name, len(row.ids), new_tokens, drafter.model.context_length)
    events = (event for batch in batches for event in _speculate(runner, drafter, batch, lookahead))
    return collect(runner.recorder.watch(events))


def _speculate(
    runner: Runner, drafter: Runner | None, rows: list[Row], lookahead: int
) -> Generator[Event, None, None]:
    yield from (row.empty_event() for row in rows if row.finished)
    rows = [row for row in rows if not row.finished]
    prompts = [row.ids for row in rows]
    longest = length_limit(rows)
    cache = runner.new_cache(prompts, longest)
    draft_cache = (drafter or runner).new_cache(prompts, longest)  # takes no memory if unused
    runner.feed([ids[:-1] for ids in prompts], cache, trace_as_prefill=True)
    pairs = {row: PairIndex(row.ids) for row in rows}

    while rows:
        # The model adds a token of its own after the guesses, so leave room for it.
        limits = [min(lookahead, row.max_length - len(row.ids) - 1) for row in rows]
        if drafter is not None:
            drafts = _draft_with_model(drafter, draft_cache, rows, limits, runner.model.vocab_size)
        else:
            ends = (pairs[row].earlier_ends() for row in rows)
            found = map(lookup_draft, (row.ids for row in rows), limits, ends)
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
    drafter: Runner, cache: BaseCache, rows: list[Row], limits: list[int], vocab_size: int
) -> list[list[Guess]]:
    """Guesses under each row's sampling. Its processors see only tokens that the row keeps."""
    drafts: list[list[Guess]] = [[] for _ in rows]
    for ahead in range(max(limits)):
        texts = _with_guesses(rows, drafts)
        for text, held in zip(texts, cache.lengths, strict=True):
            # An id that the draft lacks is read as 0. That can only make its guesses worse.
            text[held:] = [i if i < drafter.model.vocab_size else 0 for i in text[held:]]
        logits = drafter.feed(texts, cache)[:, -1].float()
        logits = F.pad(logits, (0, vocab_size - logits.shape[-1]), value=-torch.inf)  # or cuts
        for row, limit, guesses, row_logits in zip(rows, limits, drafts, logits, strict=True):
            if ahead < limit:
                scores = penalised(row, row_logits, [token for token, _ in guesses])
                try:
                    token_ids, probs = row.options.sampling.candidates(scores)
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
