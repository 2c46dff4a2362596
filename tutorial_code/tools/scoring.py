"""How likely a model finds given continuations, as in multiple choice (chapter 3).

Such texts form a tree: one few-shot start, then each question, then each of its choices. A branch
of the tree is read once, and the branches that grow from it start with a copy of its keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..checks import check_context
from ..engine.runner import Runner
from ..grouped_cache import GroupedCache
from ..prefix import Prefix, copy_prefix, encode_with_prefix
from ..reuse import KeyStore
from ..text.prompts import Prompts, Tokenizer, encode, encode_after, split_prompts
from ..text.tokenising import common_length
from .trace import Trace

Pair = tuple[list[int], list[int]]  # the ids that are only read, and the ids that are scored
LEAST_SAVING = 8  # in tokens; to share fewer is not worth another branch and its copy of the keys


@dataclass(frozen=True, kw_only=True)
class Score:
    token_ids: list[int]  # the continuation
    logprobs: list[float]  # one for each of its tokens
    is_greedy: bool  # whether greedy decoding would have written it


def score(
    model: Any,
    prompts: Prompts,
    continuations: Prompts,
    *,
    tokenizer: Tokenizer = None,
    prefix: Prefix | None = None,
    prompt_cache: KeyStore | None = None,
    attention_mask: Tensor | None = None,
    trace: Trace | None = None,
) -> list[Score]:
    """Score continuation i after prompt i, or after the only prompt. What they share is read once.

    `attention_mask` belongs to the prompts. Every id of a continuation is scored. A continuation
    that is text gets the tokens of the whole text, of which the first may begin in the prompt.
    """
    if prefix is not None and prompt_cache is not None:
        raise ValueError("prefix and prompt_cache cannot be used together: pass whole prompts")
    runner = Runner(model, prompt_cache=prompt_cache, trace=trace)
    if not isinstance(prompts, str) or attention_mask is not None:
        prompts = split_prompts(prompts, attention_mask)
    prompt_ids = encode_with_prefix(runner.model, prefix, prompts, tokenizer, None)
    given = split_prompts(continuations)
    if len(prompt_ids) not in (1, len(given)):
        raise ValueError(f"there are {len(prompt_ids)} prompts for {len(given)} continuations")
    # Ids that the caller chose stay as they are.
    was_text = [isinstance(prompt, str) and prompt != "" for prompt in split_prompts(prompts)]
    pairs: list[Pair] = []
    for index, text in enumerate(given):
        name, ids = f"continuation {index}", prompt_ids[index % len(prompt_ids)]
        context, target = encode_after(
            name, ids, text, runner.model, tokenizer, may_retokenise=was_text[index % len(was_text)]
        )
        # If the first token took in the whole prompt, it is scored as the start of a text.
        context = context or encode(f"what comes before {name}", [], runner.model, None)
        check_context(f"row {index}", len(context), len(target), runner.model.context_length)
        pairs.append((context, target))
    with runner.recorder.timing("prefill"):
        return score_ids(runner, pairs, prefix)


@dataclass
class _Text:
    """A pair while it is being scored."""

    row: int
    ids: list[int]  # what the model reads: all but the last id, as logits judge the next token
    target: list[int]
    logprobs: list[float] = field(default_factory=list)
    is_greedy: bool = True

    @property
    def waits_at(self) -> int:
        """The next position whose logits it needs."""
        return len(self.ids) - len(self.target) + len(self.logprobs)

    def record(self, table: Tensor, start: int) -> None:
        """Take what it needs from log-probabilities [T, V] for the positions from `start` on."""
        table, done = table[self.waits_at - start :], len(self.logprobs)
        piece = self.target[done : done + len(table)]
        self.logprobs += table[torch.arange(len(piece)), piece].tolist()
        self.is_greedy = self.is_greedy and table.argmax(-1).tolist() == piece


@dataclass
class _Branch:
    texts: list[_Text]  # sorted by their ids
    ids: list[int]  # what they all start with
    parent: int  # the row, in the cache of the branches before, that holds the start of `ids`

    @property
    def waits_at(self) -> int:
        return min(len(self.ids), *(text.waits_at for text in self.texts))


def score_ids(runner: Runner, pairs: list[Pair], prefix: Prefix | None = None) -> list[Score]:
    """`score`, for pairs that have been checked."""
    texts = [_Text(row, (one + other)[:-1], other) for row, (one, other) in enumerate(pairs)]
    runner.go_uncached_if_need_be(max((len(text.ids) for text in texts), default=0))
    by_prefix_row: dict[int, list[_Text]] = {}
    for text in sorted((text for text in texts if text.target), key=lambda text: text.ids):
        by_prefix_row.setdefault(text.row % len(prefix) if prefix else 0, []).append(text)
    roots = [b for row, group in by_prefix_row.items() for b in _branches(runner, group, 0, row)]

    # Depth first, so that a cache is freed as soon as no waiting batch grows from it.
    waiting: list[tuple[GroupedCache | None, list[_Branch]]]
    waiting = [(None, batch) for batch in _batches(runner, roots)]
    while waiting:
        before, batch = waiting.pop()
        rows, parents = [branch.ids for branch in batch], [branch.parent for branch in batch]
        cache = runner.new_cache(rows, limit=max(map(len, rows)))
        # Kept keys can serve a branch up to the first position that needs logits. A prefix or a
        # prompt cache never supplies a text's last id, so a 0 is added to stand for that.
        starts = [[*branch.ids[: branch.waits_at], 0] for branch in batch]
        if before is not None:
            with runner.recorder.timing("cache"):
                cache.copy_from(before, parents)
        elif prefix is not None:
            copy_prefix(prefix, runner, cache, starts, parents)
        del before
        runner.reuse.restore(cache, starts)
        _read(runner, cache, batch)
        children: list[_Branch] = []
        for row, branch in enumerate(batch):
            runner.reuse.save(cache, row, branch.ids)
            longer = [text for text in branch.texts if len(text.ids) > len(branch.ids)]
            children += _branches(runner, longer, len(branch.ids), row)
        waiting += [(cache, batch) for batch in _batches(runner, children)]
        del cache  # before the next is allocated

    trace = runner.recorder.trace
    trace.tokens_shared = sum(len(t.ids) for t in texts if t.target) - trace.prefill_tokens
    return [Score(token_ids=t.target, logprobs=t.logprobs, is_greedy=t.is_greedy) for t in texts]


def _branches(runner: Runner, texts: list[_Text], held: int, parent: int) -> Iterator[_Branch]:
    """Group sorted texts, whose first `held` tokens have been read, by what they share next."""
    groups = [texts] if texts else []
    while groups:
        group = groups.pop()
        end = common_length(group[0].ids, group[-1].ids)  # as they are sorted, all share this much
        forks: dict[int | None, list[_Text]] = {}  # by the token that comes next
        for text in group:
            forks.setdefault(text.ids[end] if end < len(text.ids) else None, []).append(text)
        saving = (end - held) * (len(forks) - 1) if runner.use_cache else 0
        if len(forks) == 1 or saving >= LEAST_SAVING:
            yield _Branch(group, group[0].ids[:end], parent)
        else:
            groups += forks.values()


def _batches(runner: Runner, branches: list[_Branch]) -> list[list[_Branch]]:
    """A few branches at a time, as each needs its own copy of the keys before it."""
    batches: list[list[_Branch]] = []
    tokens, most_rows = 0, 64 if runner.use_cache else 1
    for branch in sorted(branches, key=lambda branch: len(branch.ids)):  # like with like: few pads
        tokens += len(branch.ids)
        if not batches or tokens > runner.model.most_tokens or len(batches[-1]) == most_rows:
            batches.append([])
            tokens = len(branch.ids)
        batches[-1].append(branch)
    # The batch with most texts is taken last. So of N texts, at most log2(N) caches ever wait.
    return sorted(batches, key=lambda batch: -sum(len(branch.texts) for branch in batch))


def _read(runner: Runner, cache: GroupedCache, batch: list[_Branch]) -> None:
    """Run each branch to its end, and give its texts the log-probabilities that they wait for."""
    wanted = [range(branch.waits_at, len(branch.ids)) for branch in batch]
    longest = max(1, *map(len, wanted))
    # Logits are large, so take a few columns at a time, unless each pass would start from nothing.
    size = max(runner.chunk // len(batch), 1) if runner.use_cache else longest
    for start in range(0, longest, size):
        spans = [positions[start : start + size] for positions in wanted]
        fed = [branch.ids[: span.stop] for branch, span in zip(batch, spans, strict=True)]
        logits = runner.feed(fed, cache, keep=max(1, *map(len, spans)), trace_as_prefill=True)
        for branch, span, found in zip(batch, spans, logits, strict=True):
            if span:
                table = found[-len(span) :].float().log_softmax(-1).cpu()
                texts = [text for text in branch.texts if text.waits_at < span.stop]
                if table.isnan().any():
                    row = min(text.row for text in texts)
                    raise ValueError(f"row {row}: the model's logits contain NaN or infinity")
                for text in texts:
                    text.record(table, span.start)
