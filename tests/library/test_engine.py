"""`Engine`: requests with settings of their own, which come, go and fail one by one."""

import random
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import Scripted, assert_same

from tutorial_code import (
    Constraint,
    Engine,
    PromptCache,
    Sampling,
    Trace,
    current_pass,
    generate,
    generate_beams,
    generate_continuous,
    load,
    prefill,
    score,
    stream_continuous,
)
from tutorial_code.engine.batch import DraftToken


def finish(engine, events=()):
    """By request, its completions in the order of their rows."""
    events = list(events)
    while engine.has_unfinished_requests():
        events += engine.step()
    done = defaultdict(dict)
    for event in events:
        assert event.row not in done[event.request]  # nothing follows a row's last event
        if event.completion:
            done[event.request][event.row] = event.completion
    engine.runner.pages.check_integrity([])
    return {request: [rows[row] for row in range(len(rows))] for request, rows in done.items()}


@pytest.fixture(scope="module", params=["scratch", "numba"])
def model(request, checkpoint):
    device = "cpu" if request.param == "numba" else tiny.DEVICE
    return load(checkpoint("llama"), backend=request.param, device=device)[0]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 10**6))
def test_every_feature_mixes_and_a_request_is_as_it_is_alone(model, tiny_model, letters, seed):
    pick, common = random.Random(seed), tiny.random_ids(12)
    draft = pick.choice([None, None, tiny_model("llama-linear")])
    drafting = {"draft": draft, "lookahead": pick.choice([1, 3] if draft else [0, 4])}
    kept = pick.choice([None, PromptCache(pick.choice([20, 500]))])
    engine = Engine(
        model,
        tokenizer=letters,
        max_batch=pick.randint(1, 6),
        cache_tokens=pick.choice([32, 44, None]),
        page_size=pick.randint(1, 4),
        prefill_chunk=pick.choice([1, 5, 64]),
        prompt_cache=kept,
        **drafting,
    )
    prefix, events, expected = prefill(model, common[:7]), [], {}
    for number in range(6):
        prompt = common[: pick.randrange(13)] + pick.choices([3, 4], k=pick.randint(1, 6))
        options = {
            "max_new_tokens": pick.choice([0, 1, 5, 12]),
            "sampling": pick.choice(
                [None, Sampling(temperature=pick.choice([0.5, 2]), seed=number)]
            ),
            "n": pick.choice([1, 1, 3]),
            "top_logprobs": pick.choice([0, 2]),
            "constraint": pick.choice([None, None, Constraint.choice([" a cat!", " no way"])]),
        }
        extra = pick.choice(["none", "prefix", "window"])
        if extra == "window" and kept is None and not hasattr(model, "forward_unpadded"):
            options |= {"window": pick.randint(1, 6), "sinks": pick.randint(0, 3)}
        # A sampled request's tokens depend on its draft model. Nothing else may change them.
        alone = generate(
            model, [prompt], tokenizer=letters, **options, **((draft and drafting) or {})
        )
        if extra == "prefix" and prompt[:7] == common[:7]:
            prompt, options["prefix"] = prompt[7:], prefix
        expected[engine.add_request(prompt, **options)] = alone
        for _ in range(pick.randrange(4)):
            events += engine.step()
    got = finish(engine, events)
    for request, alone in expected.items():
        assert_same(got[request], alone)
        if hasattr(model, "forward_unpadded"):
            assert [row.logprobs for row in got[request]] == [row.logprobs for row in alone]


def test_a_step_is_one_pass_on_the_kernels(checkpoint, monkeypatch):
    model, passes = load(checkpoint("llama"), backend="numba")[0], []
    run = model.forward_unpadded
    noting = lambda step: passes.append([*map(len, step.spans)]) or run(step)  # noqa: E731
    monkeypatch.setattr(model, "forward_unpadded", noting)
    how = {"max_new_tokens": [4, 1], "ignore_eos": True, "prefill_chunk": 6, "trace": Trace()}
    generate_continuous(model, iter([[3], None, [4] * 10]), **how)
    assert passes == [[1], [1, 6], [1, 4], [1]]
    assert how["trace"].prefill_tokens == 11


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([999], {}, ValueError, "999"),
        ("text", {}, ValueError, "needs a tokenizer"),
        ([[3], [4]], {}, ValueError, "one prompt, but got 2"),
        ([3], {"max_new_tokens": 99}, ValueError, "never fit in cache_tokens=32"),
        ([3], {"temperature": 1}, TypeError, "temperature"),
        ([3], {"shrink": False}, TypeError, "shrink"),
        ([3], {"prefix": [4]}, TypeError, "prefix must come from prefill"),
    ],
)
def test_a_bad_request_is_refused_and_disturbs_nothing(prompt, options, error, message):
    engine = Engine(Scripted([5]), cache_tokens=32)
    assert engine.add_request([3], max_new_tokens=2) == 0
    events = engine.step()
    with pytest.raises(error, match=message):
        engine.add_request(prompt, **{"max_new_tokens": 2} | options)
    assert engine.add_request([4], max_new_tokens=1) == 1
    assert [rows[0].token_ids for rows in finish(engine, events).values()] == [[5, 5], [5]]


class FailsToAdvance:
    def start(self, prompt_ids):
        return 0

    def apply(self, count, logits):
        return logits

    def advance(self, count, token_id):
        return 1 // (1 - count)


@pytest.mark.parametrize("lookahead", [0, 3])
@pytest.mark.parametrize(
    ("prompt", "processor", "error"),
    [
        ([5], lambda ids, logits: logits if ids.shape[1] < 3 else 1 / 0, ZeroDivisionError),
        ([5], lambda ids, logits: logits[0], ValueError),
        ([5], FailsToAdvance(), ZeroDivisionError),
        ([9] * 8, lambda ids, logits: logits, ValueError),
    ],
)
def test_a_request_that_fails_ends_alone(letters, prompt, processor, error, lookahead):
    model, options = tiny.hf_model(), {"max_new_tokens": 5, "ignore_eos": True}
    model.get_input_embeddings().weight.data[9] = torch.nan
    engine = Engine(
        model, tokenizer=letters, draft=model if lookahead else None, lookahead=lookahead
    )
    bad = engine.add_request(prompt, logits_processors=[processor], **options)
    good = engine.add_request([6, 7], **options)
    done = finish(engine)
    assert done[bad][0].finish_reason == "error" and isinstance(done[bad][0].error, error)
    assert_same(done[good], generate(model, [6, 7], tokenizer=letters, **options))
    assert done[good][0].error is None
    with pytest.raises(error):
        generate(model, prompt, logits_processors=[processor], **options)


@pytest.mark.parametrize("fault", ["raises", "proposes no id"])
def test_a_request_that_its_proposer_fails_on_ends_alone(fault):
    @dataclass
    class Fussy:
        def max_draft_tokens(self, request):
            return 1

        def propose(self, requests, limits):
            bad = lambda: 1 / 0 if fault == "raises" else 999  # noqa: E731
            return [[DraftToken(bad() if r.ids[0] == 4 else 5)] for r in requests]

    engine = Engine(Scripted([5]), draft=Fussy())
    bad, good = (engine.add_request([first], max_new_tokens=4) for first in (4, 3))
    done = finish(engine)
    assert (done[bad][0].finish_reason, done[good][0].token_ids) == ("error", [5] * 4)


@pytest.mark.parametrize("aborted", [False, True])
def test_a_request_whose_tokenizer_fails_still_ends(aborted):
    faults = []

    class Failing:
        def decode(self, ids, **_):
            return 1 / 0 if faults else "a" * len(ids)

    engine = Engine(Scripted([5]))
    bad, good = engine.add_request([3], tokenizer=Failing()), engine.add_request([4])
    events = engine.step()
    faults.append(1)
    if aborted:
        engine.abort_request(bad)
    done = finish(engine, events)
    assert isinstance(done[bad][0].error, ZeroDivisionError)
    assert done[good][0].finish_reason == "length"


def test_an_aborted_request_gets_its_last_event_from_the_next_step_also_while_waiting():
    engine = Engine(model := Scripted([5]), max_batch=1)
    running, waiting, last = (engine.add_request([3], n=n, max_new_tokens=3) for n in (1, 2, 1))
    engine.step()
    for request in (running, waiting, waiting):
        engine.abort_request(request)
    ended = [(e.request, e.row, e.completion) for e in engine.step() if e.request != last]
    assert [(request, row, done.finish_reason, done.token_ids) for request, row, done in ended] == [
        (running, 0, "cancelled", [5]),
        (waiting, 0, "cancelled", []),
        (waiting, 1, "cancelled", []),
    ]
    engine.abort_request(running)  # too late, which is no error
    assert list(finish(engine)) == [last]
    assert (engine.step(), len(model.calls)) == ([], 4)
    with pytest.raises(ValueError, match="no request 3"):
        engine.abort_request(3)


def test_any_thread_may_add_and_abort(tiny_model):
    engine, options = Engine(tiny_model(), max_batch=4), {"max_new_tokens": 4, "ignore_eos": True}

    def client(seed):
        request = engine.add_request(tiny.random_ids(3, seed), **options)
        if seed % 3 == 0:
            engine.abort_request(request)
        return request

    events = []
    with ThreadPoolExecutor(4) as clients:
        added = [clients.submit(client, seed) for seed in range(60)]
        while not all(each.done() for each in added):
            events += engine.step()
    done = finish(engine, events)
    expected = generate(tiny_model(), [tiny.random_ids(3, seed) for seed in range(60)], **options)
    for seed, (request, whole) in enumerate(zip(added, expected, strict=True)):
        [row] = done[request.result()]
        assert row.token_ids == whole.token_ids[: len(row.token_ids) if seed % 3 == 0 else 4]


@pytest.mark.parametrize("where", ["the model", "a processor"])
def test_an_engine_goes_on_after_ctrl_c(where):
    model, calls = tiny.hf_model(), []

    def interrupt(*given):
        calls.append(1)
        if len(calls) in (1, 4):
            raise KeyboardInterrupt
        return given[-1]

    options = {"max_new_tokens": 5, "n": 2, "sampling": Sampling(seed=0)}
    expected = generate(model, tiny.random_ids(9), **options)
    if where == "the model":
        model.model.layers[0].register_forward_hook(interrupt)
    else:
        options["logits_processors"] = [interrupt]
    engine, events = Engine(model, page_size=4), []
    engine.add_request(tiny.random_ids(9), **options)
    while engine.has_unfinished_requests():
        try:
            events += engine.step()
        except KeyboardInterrupt:
            assert len(calls) in (1, 4)
    assert_same(finish(engine, events)[0], expected)
    assert sum(event.token_id is not None for event in events) == sum(
        len(r.token_ids) for r in expected
    )


def test_closing_an_idle_stream_from_another_thread_ends_it():
    idle = threading.Event()

    def nothing():
        while True:
            idle.set()
            yield None

    events = stream_continuous(Scripted([5]), nothing())
    reader = threading.Thread(target=lambda: list(events), daemon=True)
    reader.start()
    idle.wait()
    events.close()
    reader.join(10)
    assert not reader.is_alive()


def test_a_new_proposer_needs_no_change_to_the_loop():
    class RepeatsTheLastToken:
        def max_draft_tokens(self, request):
            return 3

        def propose(self, requests, limits):
            return [
                [DraftToken(r.ids[-1])] * limit for r, limit in zip(requests, limits, strict=True)
            ]

    options = {"draft": RepeatsTheLastToken(), "max_new_tokens": 8, "trace": Trace()}
    [row] = generate(Scripted([5]), [5], **options)
    assert (row.token_ids, options["trace"].steps) == ([5] * 8, 2)


def test_a_draft_model_needs_a_lookahead(tiny_model):
    with pytest.raises(ValueError, match="draft needs lookahead"):
        Engine(tiny_model(), draft=tiny_model())


def steered(model, is_steered):
    """Steer each row for which `is_steered(the pass, its index there)` holds."""

    def hook(_, inputs, output):
        rows = [is_steered(index) for index in range(len(output))]
        return output + output.new_tensor(rows)[:, None, None] * torch.arange(32).to(output)

    return model.get_input_embeddings().register_forward_hook(hook)


@pytest.mark.parametrize("told_by", ["its index", "current_pass"])
@pytest.mark.parametrize("steers", [0, 1])
def test_a_hook_that_steers_one_row_changes_no_other(told_by, steers):
    model, start = tiny.hf_model(), tiny.random_ids(40)
    prompts, options = [[*start, 5], [*start, 6]], {"n": 2, "max_new_tokens": [3, 6]}
    expected = generate(model, prompts, **options)
    with steered(model, lambda index: True):
        expected[steers] = generate(model, prompts, **options)[steers]
    assert expected[0].token_ids != expected[1].token_ids
    if told_by == "its index":
        with steered(model, lambda index: index == steers):
            assert_same(generate(model, prompts, shrink=False, **options), expected)
    else:
        with steered(model, lambda index: current_pass().rows[index] == steers):
            assert_same(generate(model, prompts, **options), expected)


def test_a_hook_can_ask_which_rows_and_positions_a_pass_holds():
    model, passes = Scripted([5]), []
    model.register_forward_pre_hook(lambda *_: passes.append(current_pass()))
    generate(model, [[3, 3, 3], [4]], max_new_tokens=[1, 2])
    assert [(each.requests, each.rows, each.spans) for each in passes] == [
        ([0, 1], [0, 1], [range(3), range(1)]),
        ([1], [1], [range(1, 2)]),
    ]
    assert current_pass() is None


def test_beams_take_a_prefix_and_a_prompt_cache(tiny_model):
    model, start, options = tiny_model(), tiny.random_ids(20), {"max_new_tokens": 5, "n": 3}
    prompts, cache, trace = [[*start, 5], [*start, 6, 7]], PromptCache(), Trace()
    expected = generate_beams(model, prompts, **options)
    options["trace"] = trace
    assert_same(
        generate_beams(model, [[5], [6, 7]], prefix=prefill(model, start), **options), expected
    )
    assert trace.prefill_tokens == 3
    for computed in (43, 2):
        assert_same(generate_beams(model, prompts, prompt_cache=cache, **options), expected)
        assert trace.prefill_tokens == computed


def test_a_prefix_and_a_prompt_cache_together(tiny_model):
    model, start, trace = tiny_model(), tiny.random_ids(20), Trace()
    options = {"prefix": prefill(model, start), "prompt_cache": PromptCache(), "trace": trace}
    expected = generate(model, [*start, 5, 6, 7], max_new_tokens=2)
    for computed in (3, 1):
        assert_same(generate(model, [5, 6, 7], max_new_tokens=2, **options), expected)
        assert trace.prefill_tokens == computed
    [found] = score(model, [5, 6, 7], expected[0].token_ids, **options)
    assert found.logprobs == pytest.approx(expected[0].logprobs, abs=1e-4)
