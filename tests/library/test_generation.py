import bdb
import copy
import inspect
import math
import sys

import numpy as np
import pytest
import tiny
import torch
from tiny import EOS, Scripted, assert_same
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM

from tutorial_code import (
    KVCache,
    Sampling,
    Trace,
    chat_prompt,
    decode_step,
    generate,
    generate_continuous,
    generate_speculative,
    stream,
    to_tensors,
)
from tutorial_code.arguments import Arguments

A, B, C = "My dog", "The old lighthouse at the end of the pier was", "One, two, three,"
COMMA = 11
every_loop = pytest.mark.parametrize("loop", [generate, generate_continuous, generate_speculative])


@pytest.fixture
def run(gpt2):
    model, tokenizer = gpt2
    return lambda prompts, max_new_tokens=8, **options: generate(
        model, prompts, tokenizer=tokenizer, max_new_tokens=max_new_tokens, **options
    )


def test_right_padding(run, gpt2):
    a, b = gpt2[1].encode(A), gpt2[1].encode(B)
    ids = torch.tensor([a + [50256] * (len(b) - len(a)), b])
    assert run(ids, 1, attention_mask=ids != 50256)[0].text == " is"


def test_eos_inside_a_prompt_is_no_pad(smol):
    model, tokenizer = smol
    prompts = [chat_prompt(tokenizer, text) for text in ("Hi", B)]
    assert tokenizer.pad_token_id in prompts[0]
    batched = generate(model, prompts, max_new_tokens=4)
    assert_same(batched[:1], generate(model, prompts[0], max_new_tokens=4, use_cache=False))


def test_a_stop_id_is_in_the_ids_and_not_in_the_text(run):
    (row,) = run(C, stop_ids=[COMMA])
    assert (len(row.token_ids), row.text) == (2, " four")
    assert (row.finish_reason, row.stop_reason) == ("stop", COMMA)


def test_rows_leave_out_of_order(run):
    rows = run([C, A, B], stop_ids=[COMMA])
    assert [len(row.token_ids) for row in rows] == [2, 8, 5]
    assert [row.finish_reason for row in rows] == ["stop", "length", "stop"]
    assert_same(rows, [run(p, stop_ids=[COMMA], use_cache=False)[0] for p in (C, A, B)])


def test_minimum_length(run):
    rows = run([C, C], stop_ids=[COMMA], min_new_tokens=[1, 2])
    assert [row.text for row in rows] == [" four", " four and five years ago"]


def test_a_stop_string_ends_nothing_before_the_minimum(run):
    rows = run([C, C], stop=",", min_new_tokens=[1, 2])
    assert [row.text for row in rows] == [" four", " four, five"]


def test_a_penalty_counts_no_pads(run):
    sampling = Sampling(temperature=0, repetition_penalty=1.5)
    prompts = ["Thanks for reading!\n", B]
    assert_same(run(prompts, sampling=sampling)[:1], run(prompts[0], sampling=sampling))


def test_a_stop_string_across_tokens_is_never_streamed(gpt2):
    model, tokenizer = gpt2
    events = list(stream(model, C, tokenizer=tokenizer, stop="ur, fi"))
    assert [event.text for event in events] == [" fo", "", ""]
    assert [event.completion is None for event in events] == [True, True, False]
    assert (events[-1].completion.text, events[-1].completion.stop_reason) == (" fo", "ur, fi")


def test_a_stop_string_cannot_start_in_the_prompt(run):
    assert run(C, stop=", f")[0].text == " four"


def test_held_text_is_released_when_the_row_ends(run):
    assert run(C, 1, stop="ur!")[0].text == run(C, stop="ur!", stop_ids=[COMMA])[0].text == " four"


def test_past_the_context(run):
    with pytest.raises(ValueError, match=r"1020 .* 10 .* 1024"):
        run([COMMA] * 1020, 10)


@every_loop
def test_the_context_can_be_filled_exactly(tiny_model, loop):
    prompts = [tiny.random_ids(tiny.CONTEXT - 3), [5]]
    rows = loop(tiny_model("gpt2"), prompts, max_new_tokens=[3, 9], ignore_eos=True)
    assert [len(row.token_ids) for row in rows] == [3, 9]


def test_an_empty_prompt_starts_from_bos(run):
    assert_same(run(""), run([50256]))
    assert_same(run(["", "Hi"])[:1], run([50256]))


def test_a_checkpoints_sampling_defaults_are_not_applied(gpt2):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.generation_config.repetition_penalty = 1.5
    assert generate(model, C, tokenizer=gpt2[1], max_new_tokens=3)[0].text == " four, five"


def test_a_chat_prompt_has_one_bos(smol):
    tokenizer = copy.deepcopy(smol[1])
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    assert tokenizer.encode("Hi")[0] == 1
    assert chat_prompt(tokenizer, "Hi")[:2] == [1, 9690]


def test_chat_options_reach_the_template(smol, gpt2):
    template = "{{ messages[-1].content }}{{ extra }}{{ '!' if add_generation_prompt }}"
    messages = [{"role": "user", "content": "a"}]
    ids = chat_prompt(smol[1], messages, chat_template=template, extra=" b")
    assert smol[1].decode(ids) == "a b!"
    with pytest.raises(ValueError, match=r"distilgpt2.* no chat template"):
        chat_prompt(gpt2[1], "Hi")


@every_loop
def test_every_form_of_prompt(tiny_model, letters, loop):
    ids = letters.encode("ab c")
    forms = ["ab c", ["ab c"], ids, tuple(ids), [ids], torch.tensor(ids), torch.tensor([ids])]
    forms += [[torch.tensor(ids)], torch.tensor([ids]).numpy()]
    options = {"tokenizer": letters, "max_new_tokens": 3}
    expected = generate(tiny_model(), ids, **options)
    for form in forms:
        assert_same(loop(tiny_model(), form, **options), expected)
    padded, mask = torch.tensor([9, ids[0], 9, *ids[1:], 9]), torch.tensor([0, 1, 0, 1, 1, 0])
    assert_same(loop(tiny_model(), padded, attention_mask=mask, **options), expected)


@every_loop
def test_nothing_to_do_calls_no_model(loop):
    model = Scripted([5])
    assert loop(model, []) == []
    (row,) = loop(model, [4], max_new_tokens=0)
    assert (row.token_ids, row.text, row.finish_reason) == ([], None, "length")
    assert model.calls == []


@every_loop
def test_every_eos_id_stops_a_row_unless_ignored(loop):
    model, prompts = Scripted([5, 2, 6, 7, 8], eos_ids=(2, 7)), [[3], [3, 3, 3]]
    assert [row.token_ids for row in loop(model, prompts)] == [[5, 2], [6, 7]]
    assert loop(model, prompts, ignore_eos=True, stop_ids=[8])[0].token_ids == [5, 2, 6, 7, 8]


def test_special_tokens_in_the_text_and_as_stop_strings(letters):
    model = Scripted(letters.convert_tokens_to_ids(["a", "<s>", "b", "</s>"]))

    def text(**options):
        return generate(model, [3], tokenizer=letters, **options)[0].text

    assert (text(), text(skip_special_tokens=False), text(stop="<s>")) == ("ab", "a<s>b", "a")
    assert text(stop="<s>b", skip_special_tokens=False) == "a"
    with pytest.raises(ValueError, match="skip_special_tokens=False"):
        text(stop="<s>b")


def test_finished_rows_leave_the_forward_pass_and_prefill_comes_in_chunks():
    for shrink, steps in ((True, [(2, 1), (1, 1)]), (False, [(3, 1), (3, 1)])):
        model = Scripted([5])
        generate(model, [[3] * 5] * 3, max_new_tokens=[1, 3, 2], prefill_chunk=2, shrink=shrink)
        assert model.calls == [(3, 2), (3, 2), (3, 1), *steps]


class Spy(Scripted):
    """Notes how many slots the pool has in each call."""

    def __init__(self, script):
        super().__init__(script)
        self.sizes = []

    def forward(self, ids, positions, cache=None, keep=1):
        self.sizes.append(cache.cache.pool.capacity)
        return super().forward(ids, positions, cache, keep)


def test_a_short_call_takes_little_memory():
    generate(model := Spy([5]), [3, 3], max_new_tokens=4)
    assert set(model.sizes) == {16 + 4}  # one page, and room for the new tokens


@pytest.mark.parametrize("loop", [generate, generate_speculative])
def test_memory_follows_the_tokens_made(loop):
    (row,) = loop(model := Spy([5] * 499 + [EOS]), [3], max_new_tokens=9000)
    assert len(row.token_ids) == 500
    assert 500 <= model.sizes[-1] <= 750
    assert len(set(model.sizes)) <= 6  # each growth copies the cache


def test_short_rows_get_no_room_for_a_long_one():
    generate(model := Spy([5]), [[3] * 10] * 63 + [[3] * 2000], max_new_tokens=2)
    assert max(model.sizes) <= 1.25 * (63 * 16 + 2016)


def test_a_cache_that_grows_keeps_its_keys():
    model, prompts = tiny.hf_model(max_position_embeddings=400), [[5, 6, 7], [8]]
    options = {"max_new_tokens": [160, 100], "ignore_eos": True}
    slow = generate(model, prompts, use_cache=False, **options)
    assert_same(generate(model, prompts, **options), slow)


@every_loop
def test_a_cache_that_cannot_fit_is_refused(loop):
    model = Scripted([5])
    model.cache_bytes_per_token = 2**50
    with pytest.raises(MemoryError, match="GiB"):
        loop(model, [3, 3])
    assert model.calls == []


def test_a_job_that_is_sure_not_to_fit_is_refused_and_one_that_may_stop_early_is_tried(monkeypatch):
    monkeypatch.setattr("tutorial_code.memory.available_memory", lambda device: 2**40)
    model, prompts = Scripted([5, EOS]), [[3]] * 4
    model.cache_bytes_per_token = 2**30  # so there is room for 1,024 tokens
    for loop in (generate, generate_speculative):
        for options in ({"ignore_eos": True}, {"min_new_tokens": 900}):
            with pytest.raises(MemoryError, match="3,604 tokens"):
                loop(model, prompts, max_new_tokens=900, **options)
    assert model.calls == []
    assert [row.token_ids for row in generate(model, prompts, max_new_tokens=900)] == [[5, EOS]] * 4


def test_a_cache_that_cannot_grow_says_so(monkeypatch):
    model, room = Scripted([5]), [2**40]
    model.cache_bytes_per_token = 2**30
    monkeypatch.setattr("tutorial_code.memory.available_memory", lambda device: room[0])
    events = stream(model, [3], max_new_tokens=900)
    next(events)
    room[0] = 0
    with pytest.raises(MemoryError, match="GiB"):
        list(events)


def test_logprobs_before_and_after_processing(tiny_model):
    sampling, prompt = Sampling(temperature=0.5, top_k=4, frequency_penalty=1, seed=1), [5, 6]
    (row,) = generate(tiny_model(), prompt, sampling=sampling, max_new_tokens=6, ignore_eos=True)
    logits = tiny.hf_model()(tiny.tensor([prompt + row.token_ids])).logits[0, 1:].detach()
    for step, token in enumerate(row.token_ids):
        probs = sampling.probabilities(logits[step], prompt, row.token_ids[:step])
        expected = float(logits[step].log_softmax(-1)[token]), math.log(probs[token])
        assert (row.logprobs[step], row.sampled_logprobs[step]) == pytest.approx(expected, abs=1e-3)


def test_seeds(tiny_model):
    def tokens(sampling, lengths=(12, 12)):
        prompts, options = [[5]] * len(lengths), {"max_new_tokens": lengths, "ignore_eos": True}
        return [c.token_ids for c in generate(tiny_model(), prompts, sampling=sampling, **options)]

    seeded, state = Sampling(temperature=3, seed=7), torch.get_rng_state()
    (alone,) = tokens(seeded, [12])
    assert tokens([Sampling(seed=1), None, seeded], [2, 5, 12])[2] == alone
    first, second = tokens(seeded)
    assert first == alone != second
    assert tokens(Sampling(temperature=3, seed=8))[0] not in (first, second)
    assert torch.equal(torch.get_rng_state(), state)

    torch.manual_seed(0)
    unseeded = tokens(Sampling(temperature=3))
    assert tokens(Sampling(temperature=3)) != unseeded
    torch.manual_seed(0)
    assert tokens(Sampling(temperature=3)) == unseeded


def test_each_step_draws_afresh():
    (row,) = generate(
        Scripted([5]), [3], sampling=Sampling(temperature=99, seed=0), ignore_eos=True
    )
    assert len(set(row.token_ids)) > 25


@every_loop
def test_a_processor_sees_one_rows_history_and_may_work_in_place(tiny_model, loop):
    seen = []

    def count_up(ids, logits):
        seen.append(ids.tolist())
        logits[0, ids[0, -1] + 1] = 1000
        return logits

    rows = loop(tiny_model(), [[5], [9, 9, 20]], max_new_tokens=2, logits_processors=[count_up])
    assert [row.token_ids for row in rows] == [[6, 7], [21, 22]]
    assert sorted(seen) == [[[5]], [[5, 6]], [[9, 9, 20]], [[9, 9, 20, 21]]]
    assert all(logprob < -0.01 for row in rows for logprob in row.logprobs)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x * math.nan, "NaN"),
        (lambda x: x - math.inf, "no token"),
        (lambda x: x[0], "shape"),
    ],
)
def test_a_spoilt_row_is_named(spoil, message):
    processors = [lambda ids, logits: spoil(logits) if ids[0, 0] == 4 else logits]
    with pytest.raises(ValueError, match=f"row 1: .*{message}"):
        generate(Scripted([5]), [[3], [4]], logits_processors=processors)


@every_loop
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens .*-1"),
        ({"max_new_tokens": 2.0}, TypeError, "max_new_tokens .*2.0"),
        ({"max_new_tokens": [1, 2, 3]}, ValueError, "3 values for 2 prompts"),
        ({"max_new_tokens": [1, 10_000]}, ValueError, "prompt 1.*context"),
        ({"min_new_tokens": 65}, ValueError, "min_new_tokens=65"),
        ({"sampling": {"top_k": 2}}, TypeError, "sampling .*top_k"),
        ({"stop_ids": [61]}, ValueError, "stop_ids .*61"),
        ({"stop_ids": 5}, TypeError, "stop_ids .*5"),
        ({"stop": "x"}, ValueError, "stop='x' needs a tokenizer"),
        ({"stop": [""]}, ValueError, "empty"),
        ({"stop": [5]}, TypeError, "stop .*5"),
        ({"logits_processors": len}, TypeError, "logits_processors"),
        ({"prefill_chunk": 0}, ValueError, "prefill_chunk .*0"),
        ({"trace": True}, TypeError, "trace .*True"),
        ({"temperature": 1}, TypeError, "temperature"),
        ({"prompts": "hi"}, ValueError, "needs a tokenizer"),
        ({"prompts": [[3], [-1]]}, ValueError, "prompt 1 .*-1"),
        ({"prompts": torch.ones(2)}, TypeError, "prompt 0 .*1.0"),
        ({"prompts": torch.ones(1, 1, 1)}, ValueError, "1-D or 2-D"),
        ({"prompts": {"ids": [3]}}, TypeError, "prompts .*input_ids"),
        ({"attention_mask": torch.ones(2, 2)}, ValueError, r"attention_mask .*\[2, 2\]"),
        ({"attention_mask": torch.full((2, 1), -1e9)}, ValueError, "0 and 1"),
    ],
)
def test_bad_arguments_are_named_before_any_model_call(loop, options, error, message):
    model = Scripted([5])
    with pytest.raises(error, match=message):
        loop(model, **{"prompts": [[3], [4]]} | options)
    assert model.calls == []


def test_a_stream_checks_its_arguments_before_it_is_read():
    with pytest.raises(ValueError, match="max_new_tokens"):
        stream(Scripted([5]), [3], max_new_tokens=-1)


def test_generate_and_stream_take_the_same_arguments():
    assert inspect.signature(generate).parameters == inspect.signature(stream).parameters


def test_every_loop_has_the_defaults_of_generate():
    public = inspect.signature(generate).parameters
    shared = [
        p for p in inspect.signature(Arguments).parameters.values() if p.kind == p.KEYWORD_ONLY
    ]
    assert shared
    assert shared == [public[parameter.name] for parameter in shared]


@every_loop
def test_a_call_can_be_stepped_through_in_a_debugger(loop):
    """A debugger reads each frame's variables, and adds those that its user sets."""

    class Stepper(bdb.Bdb):
        def user_line(self, frame):
            if "tutorial_code" in frame.f_code.co_filename:
                frame.f_locals["my_note"] = 1
                visited.add(frame.f_code.co_name)
            self.set_step()

    visited, model, tracer = set(), Scripted([5, EOS]), sys.gettrace()
    try:
        rows = Stepper().runcall(loop, model, [[3], [4]])
    finally:
        sys.settrace(tracer)
    assert [row.token_ids for row in rows] == [[5, EOS]] * 2
    assert {loop.__name__, "append"} <= visited


def test_a_model_may_have_lazy_layers_and_no_eos_ids():
    model = Scripted([EOS], eos_ids=None)
    model.unused = torch.nn.LazyLinear(1)
    assert generate(model, [3], max_new_tokens=2)[0].token_ids == [EOS, EOS]


def test_a_model_off_the_protocol_is_told_what_it_lacks():
    with pytest.raises(TypeError, match="Linear has no vocab_size"):
        generate(torch.nn.Linear(1, 1), [0])
    model = Scripted([5])
    model.forward = lambda ids, *_, **__: torch.zeros(*ids.shape, tiny.VOCAB)
    with pytest.raises(ValueError, match=r"\[B, keep, V\]"):
        generate(model, [3, 3])


@pytest.mark.parametrize("ending", ["abandoned", "interrupted"])
def test_a_stream_leaves_the_model_and_grad_mode_as_they_were(ending):
    model = tiny.hf_model("gpt2")
    expected = generate(model, [5], max_new_tokens=3)
    model.train().lm_head.eval()

    def state():
        modes = [part.training for part in model.modules()]
        return modes, model.config._attn_implementation, torch.is_grad_enabled()

    def interrupt(*_):
        raise KeyboardInterrupt

    before, events = state(), stream(model, [5])
    next(events)
    assert state() == before
    if ending == "interrupted":
        with model.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            next(events)
    events.close()
    assert state() == before
    assert_same(generate(model, [5], max_new_tokens=3), expected)  # so dropout was off


def test_decode_step_by_hand(tiny_model):
    cache, tokens = KVCache(2, 4), tiny.tensor([5, 6])
    made = [tokens := decode_step(tiny_model(), cache, tokens).argmax(-1) for _ in range(4)]
    expected = generate(tiny_model(), [[5], [6]], max_new_tokens=4, ignore_eos=True)
    assert torch.stack(made, 1).tolist() == [row.token_ids for row in expected]
    with pytest.raises(ValueError, match="1 ids for 2"):
        decode_step(tiny_model(), cache, [5])


@pytest.mark.parametrize("subclass", [True, False])
def test_decode_step_takes_a_readers_own_cache(tiny_model, subclass):
    class Mine(KVCache if subclass else object):
        def __init__(self):
            self.lengths, self.held = [0], {}

        def update(self, layer, k, v, positions):
            self.lengths = [int(positions.max()) + 1]
            self.held.setdefault(layer, []).append(torch.stack([k, v]))
            return tuple(torch.cat(self.held[layer], 3))

    mine, ours = Mine(), KVCache(1, 3)
    for token in (5, 6, 7):
        torch.testing.assert_close(*(decode_step(tiny_model(), c, [token]) for c in (mine, ours)))
    assert [len(entries) for entries in mine.held.values()] == [3, 3]


@every_loop
def test_a_model_may_hand_the_cache_positions_of_its_own(tiny_model, loop):
    class OneColumnAtATime(Scripted):
        def forward(self, ids, positions, cache=None, keep=1):
            columns = zip(ids.split(1, 1), positions.split(1, 1), strict=True)
            return torch.cat([tiny_model()(*column, cache) for column in columns], 1)[:, -keep:]

    prompts, options = [tiny.random_ids(9), [5, 6]], {"max_new_tokens": 4}
    expected = generate(tiny_model(), prompts, **options)
    assert_same(loop(OneColumnAtATime([0]), prompts, **options), expected)


def test_to_tensors():
    rows = generate(Scripted([5, EOS, 6]), [[3], [4, 4, 4]])
    ids, mask, new = to_tensors(rows, pad_id=EOS)
    assert ids.tolist() == [[2, 2, 3, 5, 2, 2], [4, 4, 4, 6, 5, 2]]
    assert mask.int().tolist() == [[0, 0, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1]]
    assert new.int().tolist() == [[0, 0, 0, 1, 1, 0], [0, 0, 0, 1, 1, 1]]


@every_loop
def test_a_trace_adds_up_and_is_reset(loop):
    trace = Trace()
    for _ in range(2):
        loop(Scripted([5, EOS, 6, 7]), [[3], [4, 8, 9], [3]], max_new_tokens=[4, 3, 0], trace=trace)
    assert (trace.token_ids, trace.stop_steps) == ([[5, EOS], [6, 7, 5], []], [2, None, None])
    assert (trace.steps, trace.step_rows) == (3, [[0, 1], [0, 1], [1]])
    assert trace.tokens_computed == trace.tokens_visible == 5
    parts = (trace.prefill_seconds, trace.cache_seconds, trace.decode_seconds)
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(trace.loop_seconds)
    assert trace.loop_seconds < trace.total_seconds > trace.first_token_seconds > parts[0]
    assert "<th>tokens visible</th><td>5</td>" in trace._repr_html_()


def test_a_trace_shows_waste_and_leaves_out_the_readers_time(monkeypatch):
    clock, trace = [0.0], Trace()
    monkeypatch.setattr("tutorial_code.tools.trace.time.perf_counter", lambda: clock[0])
    for _ in stream(Scripted([5]), [[3], [4]], max_new_tokens=[1, 4], shrink=False, trace=trace):
        clock[0] += 100
    assert (trace.tokens_computed, trace.tokens_visible, trace.total_seconds) == (8, 5, 0)


def test_an_unfinished_character_is_marked_when_the_row_ends(gpt2):
    model = Scripted(gpt2[1].encode("a🦒"), vocab_size=50257)
    assert generate(model, [3], tokenizer=gpt2[1], max_new_tokens=3)[0].text == "a\ufffd"


@every_loop
def test_a_model_that_ignores_the_cache_is_given_whole_texts(tiny_model, loop):
    class Forgetful(Scripted):
        def forward(self, ids, positions, cache=None, keep=1):
            self.calls.append(cache is not None)
            logits = tiny_model()(ids, positions, None, keep)
            return logits if cache is None else -logits  # as if it had masked for a cache

    prompts, options = [tiny.random_ids(9), [5, 6]], {"max_new_tokens": 4, "prefill_chunk": 4}
    with pytest.warns(UserWarning, match=r"never calls cache\.update") as caught:
        rows = loop(model := Forgetful([0]), prompts, **options)
    assert sum(model.calls) == 1
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(rows, generate(tiny_model(), prompts, **options))


def test_a_mode_that_the_reader_sets_during_a_stream_stays():
    events = stream(model := Scripted([5]).train(), [3], max_new_tokens=3)
    next(events)
    model.eval()
    assert len(list(events)) == 2
    assert not model.training


def test_an_interrupted_decode_step_can_be_repeated():
    model, cache = tiny.hf_model(), KVCache(1, 2)
    decode_step(model, cache, [5])
    failing = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        decode_step(model, cache, [6])
    assert cache.lengths == [1]


@every_loop
def test_other_containers_of_prompts_and_lengths(letters, loop):
    texts, options = {"x": "ab", "y": "c"}, {"model": Scripted([5]), "tokenizer": letters}
    expected = generate(prompts=["ab", "c"], max_new_tokens=[1, 2], **options)
    for prompts in (texts.values(), iter(texts.values()), np.array(["ab", "c"])):
        assert_same(loop(prompts=prompts, max_new_tokens=range(1, 3), **options), expected)
    with pytest.raises(TypeError, match="chat_prompt"):
        loop(prompts=[{"role": "user", "content": "a"}], **options)
