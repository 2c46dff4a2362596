"""Beam search: keep a prompt's few likeliest continuations, and not just one (chapter 11).

A beam is a `Row`, with the sum of its tokens' log-probabilities. `Search` holds the rules for one
prompt, which never sees another. `_follow` keeps the cache's rows in step with the beams.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..checks import check_int
from ..engine.options import Options
from ..engine.request import Row
from ..engine.results import Completion
from ..engine.runner import Runner
from ..engine.sampler import as_choice, processed
from ..grouped_cache import GroupedCache
from ..memory import check_memory
from ..text.prompts import Prompts, encode_prompts
from ..text.tokenising import common_length
from ..tools.trace import Trace


def generate_beams(
    model: Any,
    prompts: Prompts,
    *,
    num_beams: int = 4,
    n: int = 1,
    length_penalty: float = 1.0,
    prefill_chunk: int = 512,
    attention_mask: Tensor | None = None,
    trace: Trace | None = None,
    **options: Any,
) -> list[Completion]:
    """The `n` best continuations of each prompt, best first, in one list. Each has a `score`.

    A prompt gets fewer if its constraint or processors allow fewer.

    Args:
        num_beams: how many continuations of a prompt are kept at each step.
        n: how many are returned, at most `num_beams`.
        length_penalty: a score is the sum of log-probabilities over `length ** length_penalty`.
            The higher this is, the more it favours long texts.
        options: `generate`'s tokenizer, length, stop, processor and constraint arguments, and
            `top_logprobs`.
    """
    if check_int("n", n, 1) > check_int("num_beams", num_beams, 1):
        raise ValueError(f"n={n} is more than num_beams={num_beams}")
    if isinstance(length_penalty, bool) or not isinstance(length_penalty, Real):
        raise TypeError(f"length_penalty must be a number, got {length_penalty!r}")
    if not abs(length_penalty) <= 20:  # far beyond use, and well short of an overflow
        raise ValueError(f"length_penalty must be from -20 to 20, got {length_penalty}")
    if options.pop("sampling", None) is not None:
        raise ValueError("generate_beams draws nothing, so it takes no sampling: use generate()")

    runner = Runner(model, prefill_chunk=prefill_chunk, trace=trace)
    ready = runner.model
    check_memory(f"num_beams={num_beams}", 16 * num_beams * ready.vocab_size, ready.device)
    sequences = encode_prompts(ready, prompts, options.get("tokenizer"), attention_mask)
    checked = Options(ready, len(sequences), **options)
    rows = [Row(index, ids, checked.of_prompt(index, ids)) for index, ids in enumerate(sequences)]
    runner.go_uncached_if_need_be(max((row.max_length - 1 for row in rows), default=0))
    runner.check_memory(num_beams * max((row.min_length for row in rows), default=0))

    searches = [Search(row, num_beams, length_penalty) for row in rows]
    with runner.recorder.timing("decode"):
        for batch in runner.batches(searches, keep=num_beams, least=1):
            _search_together(runner, batch)
    results = [done for search in searches for done in search.best[:n]]
    for index, done in enumerate(results):
        for count, token_id in enumerate(done.token_ids, start=1):
            stops = count == len(done.token_ids) and done.finish_reason == "stop"
            runner.recorder.token(index, token_id, stops=stops)
    return results


@dataclass(eq=False)
class Beam:
    row: Row
    total: float  # the sum of its new tokens' log-probabilities, after any processors
    place: int = 0  # the row of the cache that holds its keys; a new beam has its parent's


class Search:
    """One prompt's search. Its rules are those of transformers with `early_stopping=False`."""

    def __init__(self, row: Row, width: int, length_penalty: float) -> None:
        self.width, self.length_penalty = width, length_penalty
        self.beams = [] if row.finished else [Beam(row, 0.0)]  # the live ones
        self.best: list[Completion] = []  # the finished ones, best first
        if row.finished and (empty := row.empty_event().completion):
            self.best.append(replace(empty, score=0.0))

    def step(self, logprobs: Tensor) -> None:
        """Replace the beams by their best children, given log-probabilities [beams, V]."""
        parents, self.beams = self.beams, []
        first = parents[0].row
        length, is_last = len(first.token_ids) + 1, len(first.ids) + 1 == first.max_length
        totals = torch.stack(
            [processed(b.row, own) + b.total for b, own in zip(parents, logprobs, strict=True)]
        )
        if not totals.amax() < math.inf:
            raise ValueError(f"row {first.index}: the logits contain NaN or infinity")

        # A child that ends is no longer a beam, so go on down the list until there are enough.
        for rank, (total, index) in enumerate(_best_first(totals.flatten(), 2 * self.width)):
            if len(self.beams) == self.width or (is_last and rank == self.width):
                break
            number, token_id = divmod(index, totals.shape[1])
            parent = parents[number]
            child = parent.row.fork(first.index)
            done = child.append(as_choice(child, token_id, 1.0, logprobs[number])).completion
            if done is None:
                self.beams.append(Beam(child, total, parent.place))
            elif rank < self.width:
                score = total / length**self.length_penalty
                self._finish(replace(done, score=score), first.options.constraint is not None)

        if not self.beams and not self.best:
            raise ValueError(f"row {first.index}: no token is left to choose: every logit is -inf")
        # Give up when the best live beam, if it ended now, would not make the list.
        if self.beams and sum(done.finish_reason != "invalid" for done in self.best) == self.width:
            hope = self.beams[0].total / length**self.length_penalty
            if hope <= _score(self.best[-1]):
                self.beams = []

    def _finish(self, done: Completion, one_per_text: bool) -> None:
        """A constraint may leave so few texts that other spellings of one would fill the list."""
        ranked = sorted([*self.best, done], key=_score, reverse=True)
        ranked.sort(key=lambda each: each.finish_reason == "invalid")  # those come last
        if one_per_text:
            texts = [each.text for each in ranked]
            ranked = [each for i, each in enumerate(ranked) if each.text not in texts[:i]]
        self.best = ranked[: self.width]


def _score(done: Completion) -> float:
    return done.score or 0.0


def _best_first(totals: Tensor, count: int) -> Iterator[tuple[float, int]]:
    """Each finite total and its index. Sorts only `count` of them, unless more are asked for."""
    while True:
        values, indices = totals.topk(min(count, len(totals)))
        for value, index in zip(values.tolist(), indices.tolist(), strict=True):
            if value == -math.inf:
                return
            yield value, index
        totals, count = totals.index_fill(0, indices, -math.inf), 2 * count


def _search_together(runner: Runner, searches: list[Search]) -> None:
    beams = [beam for search in searches for beam in search.beams]  # in the cache's order
    cache = runner.cache_for([beam.row for beam in beams])
    while beams:
        for place, beam in enumerate(beams):
            beam.place = place
        texts = [beam.row.ids for beam in beams]
        logits = runner.feed(texts, cache, trace_as_prefill=not beams[0].row.token_ids)
        runner.recorder.step([beam.row.index for beam in beams])
        logprobs = logits[:, -1].float().log_softmax(-1)
        for search in searches:
            if search.beams:
                search.step(logprobs[[beam.place for beam in search.beams]])
        with runner.recorder.timing("cache"):
            beams = _follow(cache, beams, [beam for search in searches for beam in search.beams])


def _follow(cache: GroupedCache, parents: list[Beam], children: list[Beam]) -> list[Beam]:
    """Give each child its parent's keys. Returns the children in the cache's new order.

    A parent's first child inherits its row, with no copy. Another child takes over the row of a
    beam that died, and copies only the keys past the point where the two texts part.
    """
    seats: list[Beam | None] = [None] * len(parents)
    forks = []
    for child in children:
        if seats[child.place] is None:
            seats[child.place] = child
        else:
            forks.append(child)

    free: dict[int, list[int]] = {}  # by prompt
    for parent in parents:
        if seats[parent.place] is None:
            free.setdefault(parent.row.index, []).append(parent.place)
    sources = list(range(len(parents)))
    for child in forks:
        if places := free.get(child.row.index):
            place = places.pop()
            seats[place] = child
            lengths = cache.lengths
            same = common_length(parents[place].row.ids, child.row.ids[:-1])
            if same < lengths[place]:  # an uncached model holds nothing
                cache.rewind([*lengths[:place], same, *lengths[place + 1 :]])
                cache.extend(place, [cache.read(child.place, same)])
        else:  # there are more beams than before, as after the prompt
            seats.append(child)
            sources.append(child.place)
    if len(sources) > len(parents):
        cache.reorder(sources)
    order = cache.drop(place for place, seat in enumerate(seats) if seat is None)
    return [seat for place in order if (seat := seats[place])]
