"""The scheduler and the page manager, with no model and no tensor.

A stand-in for the pool notes in each slot the whole text that its key would depend on. So a page
that is shared too early, evicted in use or written by a fork shows as a slot with another text.
"""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tutorial_code.engine.batch import DraftToken, Seq
from tutorial_code.engine.drafts import attach_draft_tokens
from tutorial_code.engine.options import GREEDY, RequestOptions
from tutorial_code.engine.pages import PageManager, hash_pages, pages_needed
from tutorial_code.engine.request import Request, SampledToken
from tutorial_code.engine.scheduler import Scheduler

LONGEST = 24  # a request's prompt and new tokens
SEEN = Counter()  # what the random runs came to exercise


def new_request(ids, max_new_tokens, number=0, n=1, window=None):
    plain = {"open_ended": False, "min_new_tokens": 0, "sampling": GREEDY, "seed": 0}
    plain |= {"top_logprobs": 0, "processors": (), "constraint": None, "stop_ids": {}}
    plain |= {"stop_strings": (), "decode": None, "prefix": None, "use_cache": True}
    plain |= {"vocab_size": 10}
    own = {"max_new_tokens": max_new_tokens, "n": n, "window": window, "sinks": bool(window)}
    return Request(ids, RequestOptions(**plain, **own), number)


class RandomProposer:
    def __init__(self, dice):
        self.dice = dice

    def max_draft_tokens(self, request):
        return 3

    def propose(self, requests, limits):
        sizes = [self.dice.randint(0, limit) for limit in limits]
        return [[DraftToken(self.dice.randrange(2)) for _ in range(size)] for size in sizes]


class Serving(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 10**6))
    def start(self, seed):
        self.dice, self.slots, self.requests = random.Random(seed), {}, []
        pick = self.dice.choice
        page_size, spare = pick([1, 2, 3, 4]), pick([0, 0, 2, 8, None])
        max_pages = None if spare is None else pages_needed(LONGEST, page_size) + spare
        self.pages = PageManager(page_size, max_pages)
        self.scheduler = Scheduler(self.pages, pick([1, 3, 6, 6]), pick([1, 5, 64]))

    @rule(count=st.integers(1, 3))
    def arrive(self, count):
        pick = self.dice.choice
        for _ in range(count):
            ids = [1] * pick([0, 4, 10]) + self.dice.choices([0, 1], k=pick([1, 2, 3, 4]))
            how = {"n": pick([1, 3]), "window": pick([None, None, 3])}
            request = new_request(ids, pick([1, 3, 10, 10]), len(self.requests), **how)
            request.proposers = pick([[], [RandomProposer(self.dice)]])
            self.requests += (samples := request.fork_samples())
            self.scheduler.waiting += samples

    @rule()
    def abort(self):
        if unfinished := [request for request in self.requests if not request.finished]:
            self.dice.choice(unfinished).end("cancelled")
            SEEN["aborts"] += 1

    @rule(count=st.integers(1, 4))
    def steps(self, count):
        for _ in range(count):
            self.step()

    @rule()
    def a_step_is_interrupted_before_its_pass(self):
        self.scheduler.schedule()

    def step(self):
        oldest = next((r for r in self.scheduler.running if not r.finished), None)
        cached_before = set(self.pages.cached)
        batch = self.scheduler.schedule()
        assert oldest is None or self.scheduler.running[0] is oldest
        assert len(self.scheduler.running) <= self.scheduler.max_batch
        prefilled = sum(len(work.span) for work in batch.work if work.is_prefill)
        assert prefilled <= self.scheduler.prefill_budget
        attach_draft_tokens(batch.work)
        SEEN.update(preemptions=batch.num_preempted, copies=len(self.pages.pending_copies))
        SEEN.update(evictions=len(cached_before - set(self.pages.cached)))
        SEEN.update(hits=sum(map(bool, batch.admitted.values())))
        self.run(batch.work)
        for work in batch.work:
            SEEN.update(forks=len(work.forks))
            for request in (work.seq, *work.forks) if work.num_logits else ():
                for draft in (*work.draft_tokens, None):
                    request.append(SampledToken(self.dice.randrange(2), 0.0, 0.0))
                    if request.finished or not draft or draft.token_id != request.ids[-1]:
                        break
                    SEEN["accepted"] += 1
        self.scheduler.update(batch)

    def run(self, work):
        size, before = self.pages.page_size, dict(self.slots)
        for target, source in self.pages.pending_copies.items():
            self.slots |= {(target, i): before.get((source, i)) for i in range(size)}
        self.pages.pending_copies = {}
        for each in work:  # before any is written: what a row reads was computed in an earlier step
            self.assert_holds(each.seq, each.ids, each.span.start)
        written = [(self.slot(w.seq, p), self.text(w.seq, w.ids, p)) for w in work for p in w.span]
        assert len(dict(written)) == len(written)
        assert all(self.pages.ref_counts[page] == 1 for (page, _), _ in written)
        self.slots |= written
        for each in work:
            self.assert_holds(each.seq, each.ids, each.span.stop, since=each.span.start)

    def slot(self, seq, position):
        page, offset = divmod(position, self.pages.page_size)
        assert seq.page_table[page] >= 0
        return seq.page_table[page], offset

    def text(self, seq, ids, position):
        return seq.window, tuple(ids[: position + 1])

    def assert_holds(self, seq, ids, end, since=None):
        first = (end if since is None else since) + 1 - (seq.window or LONGEST)
        for position in range(end):
            if position < seq.sinks or position >= first:
                assert self.slots[self.slot(seq, position)] == self.text(seq, ids, position)

    @invariant()
    def no_page_leaks(self):
        self.pages.check_integrity(self.scheduler.running)
        assert not any(request.page_table for request in self.scheduler.waiting)

    def teardown(self):
        """Every request ends, and then every page is free."""
        if not hasattr(self, "pages"):
            return
        for _ in range(3 * LONGEST * len(self.requests) + 1):
            if self.scheduler.running or self.scheduler.waiting:
                self.step()
        assert all(request.finished for request in self.requests)
        self.pages.check_integrity([])


def test_arrivals_aborts_preemption_forks_drafts_and_eviction_together():
    how = {"max_examples": 150, "stateful_step_count": 30, "deadline": None}
    run_state_machine_as_test(Serving, settings=settings(derandomize=True, database=None, **how))
    kinds = "aborts", "preemptions", "copies", "evictions", "hits", "forks", "accepted"
    assert min(SEEN[kind] for kind in kinds) > 50, SEEN


def test_a_pages_hash_depends_on_all_that_came_before():
    one, other = hash_pages([1, 2, 3, 4, 5], 2), hash_pages([9, 2, 3, 4], 2)
    assert len({*one, *other}) == 4
    assert hash_pages([1, 2, 3, 4], 2) == one


def test_a_shared_page_is_freed_by_its_last_user_and_evicted_last():
    pages, first, second = PageManager(2, 3), Seq([1, 2, 3]), Seq([1, 2, 3])
    pages.allocate(first, 3)
    assert pages.find_cached(second, 3) == []  # it is not computed yet
    pages.mark_computed(first, 3)
    assert pages.allocate(second, 3, pages.find_cached(second, 3))
    assert (second.page_table[0], second.num_computed_tokens) == (first.page_table[0], 2)
    assert not pages.allocate(Seq([7]), 1)
    pages.free(first)
    assert second.page_table[0] not in pages.free_pages
    pages.free(second)
    for size, found in ((4, 1), (6, 0)):
        other = Seq([7] * size)
        assert pages.allocate(other, size)
        pages.free(other)
        assert len(pages.find_cached(first, 3)) == found


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda pages: pages.ref_counts.__setitem__(0, 2), "reference count"),
        (lambda pages: pages.free_pages.update({0: None}), "free and in use"),
        (lambda pages: pages.cached.clear(), "hash"),
        (lambda pages: setattr(pages, "max_pages", 1), "over its size"),
    ],
)
def test_the_integrity_check_sees_each_fault(spoil, message):
    pages, seq = PageManager(2), Seq([1, 2, 3])
    pages.allocate(seq, 3)
    pages.mark_computed(seq, 3)
    pages.check_integrity([seq])
    spoil(pages)
    with pytest.raises(RuntimeError, match=message):
        pages.check_integrity([seq])


def test_a_request_waits_a_step_for_pages_that_are_being_computed_and_holds_up_no_other():
    scheduler = Scheduler(PageManager(2), 8, 64)
    texts = [1, 2, 3], [1, 2, 4], [5, 6, 7]
    scheduler.waiting += [new_request(ids, 4, number) for number, ids in enumerate(texts)]
    batch = scheduler.schedule()
    assert [work.seq.request_id for work in batch.work] == [0, 2]
    for work in batch.work:
        work.seq.append(SimpleNamespace(token_id=9, logprob=0.0))
    scheduler.update(batch)
    spans = {work.seq.request_id: work.span for work in scheduler.schedule().work}
    assert spans == {0: range(3, 4), 2: range(3, 4), 1: range(2, 3)}
