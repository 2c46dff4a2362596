"""Processors with a state for each row, and rows that fork."""

import functools
import math
from unittest import mock

import pytest
import tiny
import torch
from tiny import Scripted

from tutorial_code import (
    Sampling,
    Trace,
    generate,
    generate_continuous,
    generate_speculative,
    hf_generate,
)
from tutorial_code.arguments import Arguments
from tutorial_code.engine.request import Request, SampledToken
from tutorial_code.engine.runner import ModelRunner
from tutorial_code.engine.sampler import choose
from tutorial_code.padding import pad_left

PROMPTS = [[5, 6, 7] * 3, [9], [20, 21], [30, 30, 30, 30]]


class NoRepeats:
    """Bans every id that the row has had. It works in place, which a processor may do."""

    def start(self, prompt_ids):
        return frozenset(prompt_ids)

    def apply(self, seen, logits):
        assert logits.shape == (tiny.VOCAB,)
        logits[list(seen)] = -math.inf
        return logits

    def advance(self, seen, token_id):
        assert type(token_id) is int
        return seen | {token_id}


def no_repeats(ids, logits):
    return logits.scatter(1, ids, -math.inf)


LOOPS = {
    "generate": generate,
    "no shrinking": functools.partial(generate, shrink=False),
    "uncached": functools.partial(generate, use_cache=False),
    "continuous": functools.partial(generate_continuous, max_batch=2),
    "preempted": functools.partial(generate_continuous, cache_tokens=26, page_size=2),
    "lookup": generate_speculative,
    "draft": lambda model, *args, **kw: generate_speculative(model, *args, draft=model, **kw),
}


@pytest.mark.parametrize("sampling", [None, Sampling(temperature=2, seed=0)])
@pytest.mark.parametrize("name", LOOPS)
def test_each_row_has_its_own_state(tiny_model, name, sampling):
    def run(*processors):
        options = {"max_new_tokens": [16, 3, 14, 9], "ignore_eos": True, "sampling": sampling}
        return LOOPS[name](tiny_model(), PROMPTS, logits_processors=processors, **options)

    rows = run(NoRepeats())
    assert rows == run(no_repeats) != run()
    for row in rows:
        assert len({*row.token_ids} - {*row.prompt_ids}) == len(row.token_ids)
        assert all(math.isfinite(logprob) for logprob in row.logprobs)


def test_the_preempted_case_does_preempt(tiny_model):
    options = {"max_new_tokens": [16, 3, 14, 9], "ignore_eos": True, "trace": Trace()}
    LOOPS["preempted"](tiny_model(), PROMPTS, **options)
    assert options["trace"].preemptions > 0


@pytest.mark.parametrize("lockstep", ["shrink", "fixed"])
def test_each_row_has_its_own_state_inside_transformers(lockstep):
    model, stops = tiny.hf_model(), list(range(2, 61, 8))
    ids, mask = (each.to(tiny.DEVICE) for each in pad_left(PROMPTS))
    options = {"attention_mask": mask.long(), "max_new_tokens": 12, "stop_ids": stops}
    output = hf_generate(model, ids, logits_processor=[NoRepeats()], lockstep=lockstep, **options)
    rows = generate(model, ids, logits_processors=[no_repeats], **options)
    assert len({len(row.token_ids) for row in rows}) > 1
    for new, row in zip(output[:, ids.shape[1] :].tolist(), rows, strict=True):
        assert new[: len(row.token_ids)] == row.token_ids


@pytest.mark.parametrize("name", LOOPS)
def test_a_state_moves_once_for_each_token_that_is_followed_by_another(name):
    class Log:
        def start(self, prompt_ids):
            prompt_ids.clear()  # it is a copy
            return ()

        def apply(self, state, logits):
            seen.append(state)
            return logits

        def advance(self, state, token_id):
            seen.append(token_id)
            return (*state, token_id)

        def __call__(self, ids, logits):
            raise AssertionError("an object with all three methods is not a plain function")

    seen = []
    (row,) = LOOPS[name](
        Scripted([5, 6, tiny.EOS]), [3], max_new_tokens=9, logits_processors=[Log()]
    )
    assert seen == [(), 5, (5,), 6, (5, 6)]
    assert row.prompt_ids == [3]


def test_both_kinds_run_in_the_order_given():
    def want_nine(ids, logits):
        return logits.index_fill(1, torch.tensor([9]), 99.0)

    def first_token(*processors):
        return generate(Scripted([5]), [9], logits_processors=processors)[0].token_ids[0]

    assert (first_token(NoRepeats(), want_nine), first_token(want_nine, NoRepeats())) == (9, 5)


def test_a_callable_that_claims_every_attribute_is_a_plain_function():
    spy = mock.Mock(side_effect=no_repeats)
    assert generate(Scripted([5]), [5], max_new_tokens=1, logits_processors=[spy])[0].token_ids != [
        5
    ]


def test_a_faulty_processor_is_named():
    class Unfinished:
        start, apply = NoRepeats.start, NoRepeats.apply

    class Forgetful(NoRepeats):
        def apply(self, seen, logits):
            super().apply(seen, logits)

    model = Scripted([5])
    with pytest.raises(TypeError, match=r"logits_processors .* has no advance$"):
        generate(model, [3], logits_processors=[Unfinished()])
    assert model.calls == []
    with pytest.raises(ValueError, match=r"row 0: .* shape \[61\], got None"):
        generate(model, [3], logits_processors=[Forgetful()])


def test_a_fork_goes_on_as_a_row_with_the_same_past_would(gpt2):
    """It forks inside a character, and while the start of a stop string is held back."""
    tokenizer, model = gpt2[1], ModelRunner(Scripted([0], vocab_size=50257, eos_ids=()))
    options = {"tokenizer": tokenizer, "stop": "b🦒!", "logits_processors": [NoRepeats()]}
    options = Arguments(model, 1, max_new_tokens=7, **options).of_prompt(0, [3])

    def extend(row, token_ids):
        return [row.append(SampledToken(token_id, -token_id, 0.0)) for token_id in token_ids]

    start, *giraffe = tokenizer.encode("ab🦒")
    past = [start, giraffe[0]]
    futures = [giraffe[1:] + tokenizer.encode("!"), tokenizer.encode("one two three four five")]
    extend(first := Request([3], options), past)
    for row, future in zip([first, first.fork()], futures, strict=True):
        extend(fresh := Request([3], options), past)
        assert extend(row, future) == extend(fresh, future)
        assert (row.finished, row.ids, row.states) == (True, fresh.ids, fresh.states)


def test_choosing_changes_no_row():
    model = ModelRunner(Scripted([5]))
    options = Arguments(
        model, 2, sampling=[None, Sampling(seed=0)], logits_processors=[NoRepeats()]
    )
    rows = [Request([3], options.of_prompt(index, [3])) for index in (1, 0)]
    logits = torch.randn(2, tiny.VOCAB, generator=torch.Generator().manual_seed(0))
    choices = choose(rows, logits, [None, None], model.check_overflow)
    assert all(choices) and choose(rows, logits, [None, None], model.check_overflow) == choices
