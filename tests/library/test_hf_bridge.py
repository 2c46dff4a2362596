import logging
from inspect import signature

import pytest
import tiny
import torch
import transformers
from transformers import (
    DynamicCache,
    GenerationConfig,
    LlamaForCausalLM,
    LogitsProcessorList,
    StoppingCriteriaList,
)

from tutorial_code import Trace, hf_generate, hf_loop, reference_attention
from tutorial_code.models.configs import CACHE_KEYWORDS
from tutorial_code.padding import pad_left

STOPS = list(range(2, 61, 5))  # enough for rows to end at different steps
CACHE = next(k for k in CACHE_KEYWORDS if k in signature(LlamaForCausalLM.forward).parameters)


@pytest.fixture(scope="module")
def model():
    return tiny.hf_model()


@pytest.fixture
def inputs():
    ids, mask = pad_left([tiny.random_ids(length, length) for length in (3, 9, 6, 1)])
    return {"input_ids": ids.to(tiny.DEVICE), "attention_mask": mask.long().to(tiny.DEVICE)}


def both(model, loop=None, **options):
    results = []
    for hook in ({}, {"custom_generate": loop or hf_loop(prefill_chunk=4)}):
        torch.manual_seed(0)
        results.append(model.generate(**options, **hook))
    return results


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma3"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 12},
        {"max_length": 15, "min_new_tokens": 3, "pad_token_id": 2},
        {"max_new_tokens": 12, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 12, "do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        {"max_new_tokens": 12, "do_sample": True, "use_cache": False},
    ],
    ids=str,
)
def test_the_same_sequences_as_the_built_in(inputs, family, options):
    theirs, ours = both(tiny.hf_model(family), **inputs, **options, eos_token_id=STOPS)
    assert torch.equal(ours, theirs)


def test_scores_and_logits_are_equal_up_to_each_stop(model, inputs):
    trace = Trace()
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    options |= {"do_sample": True, "top_k": 9, "max_new_tokens": 12, "eos_token_id": STOPS}
    theirs, ours = both(model, hf_loop(trace=trace), **inputs, **options)
    assert type(ours) is type(theirs)
    assert len(set(trace.stop_steps)) > 1
    for name in ("scores", "logits"):
        mine, reference = torch.stack(ours[name], 1), torch.stack(theirs[name], 1)
        assert mine.shape == reference.shape
        for row, stop in enumerate(trace.stop_steps):
            torch.testing.assert_close(mine[row, :stop], reference[row, :stop], atol=1e-4, rtol=0)


@pytest.mark.parametrize("eos", [[60], None], ids=["filled", "no id to fill after"])
def test_stateful_processors_and_criteria_get_the_full_batch(inputs, eos):
    model, results = tiny.hf_model(eos_token_id=eos), []
    for hook in ({}, {"custom_generate": hf_loop()}):
        total, budget = torch.zeros(4, 1, device=tiny.DEVICE), tiny.tensor([2, 7, 1, 4])

        def drift(ids, scores, total=total):
            return scores + total.add_(ids[:, -1:] % 3) * torch.linspace(1, 0, tiny.VOCAB).to(
                scores
            )

        hook["logits_processor"] = LogitsProcessorList([drift])
        hook["stopping_criteria"] = StoppingCriteriaList([lambda *_, b=budget: b.sub_(1) <= 0])
        results.append(model.generate(**inputs, max_new_tokens=12, **hook))
    assert torch.equal(*results)


def test_lockstep_modes(model, inputs):
    options, traces, outputs = {"max_new_tokens": 40, "eos_token_id": list(range(1, 61, 2))}, {}, {}
    for mode in ("shrink", "all_finished", "fixed"):
        loop = hf_loop(lockstep=mode, trace=traces.setdefault(mode, Trace()))
        outputs[mode] = model.generate(**inputs, **options, custom_generate=loop)[:, 9:]
        assert traces[mode].token_ids == outputs[mode].tolist()
    stops = traces["shrink"].stop_steps
    assert min(stops) < max(stops) < 40
    assert [t.tokens_computed for t in traces.values()] == [sum(stops), 4 * max(stops), 4 * 40]
    assert all((t.stop_steps, t.tokens_visible) == (stops, sum(stops)) for t in traces.values())
    assert torch.equal(outputs["shrink"], outputs["all_finished"])
    assert torch.equal(outputs["shrink"], outputs["fixed"][:, : max(stops)])
    assert not outputs["fixed"][:, max(stops) :].any()


@pytest.mark.parametrize("minimum", [0, 4])
def test_extra_stop_ids_act_as_eos_ids(model, inputs, minimum):
    options = inputs | {"max_new_tokens": 12, "min_new_tokens": minimum}
    ours = model.generate(**options, custom_generate=hf_loop(stop_ids=STOPS[1:]))
    assert torch.equal(ours, model.generate(**options, eos_token_id=STOPS))


def test_a_pipeline(model, letters):
    pipe = transformers.pipeline(
        "text-generation", model=model, tokenizer=letters, device=tiny.DEVICE
    )
    config, trace = GenerationConfig(max_new_tokens=6, do_sample=False), Trace()
    ours = pipe("ab c", generation_config=config, custom_generate=hf_loop(trace=trace))
    assert ours == pipe("ab c", generation_config=config)
    assert trace.steps > 0


def test_your_own_attention(model, inputs):
    def last_three(q, k, v, mask, scale):
        near = mask.cumsum(-1) > mask.sum(-1, keepdim=True) - 3
        return reference_attention(q, k, v, mask & near, scale)

    ours = model.generate(**inputs, max_new_tokens=8, custom_generate=hf_loop(attention=last_three))
    windowed = tiny.hf_model("mistral", sliding_window=3)
    windowed.load_state_dict(model.state_dict())
    assert torch.equal(ours, windowed.generate(**inputs, max_new_tokens=8))
    assert not torch.equal(ours, model.generate(**inputs, max_new_tokens=8))


class Recording:
    def __init__(self):
        self.calls = []

    def put(self, ids):
        self.calls.append(ids.tolist())

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("in_config", [False, True])
def test_hf_generate_carries_the_streamer_and_stop_strings(gpt2, in_config):
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(gpt2[1].name_or_path),
        gpt2[1],
    )
    ids, streamer, trace = tokenizer("One, two, three,", return_tensors="pt"), Recording(), Trace()
    options = {"max_new_tokens": 9, "stop_strings": ["five"]}
    options = {"generation_config": GenerationConfig(**options)} if in_config else options
    output = hf_generate(
        model, **ids, **options, tokenizer=tokenizer, streamer=streamer, trace=trace
    )
    assert tokenizer.decode(output[0]) == "One, two, three, four, five"
    assert streamer.calls == [ids.input_ids.tolist(), *output[0, -3:, None].tolist(), "end"]
    assert trace.stop_steps == [3]
    assert trace.total_seconds > trace.loop_seconds > 0
    assert not in_config or options["generation_config"].stop_strings == ["five"]


def test_the_streamer_is_ended_after_an_error(model, inputs):
    streamer = Recording()
    with pytest.raises(ValueError, match="needs tokenizer="):
        hf_generate(model, **inputs, stop_strings="a", streamer=streamer)
    assert streamer.calls == ["end"]


@pytest.mark.filterwarnings("error")
def test_the_pad_falls_back_to_eos_without_a_word(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model, ids = tiny.hf_model(pad_token_id=None), tiny.tensor([[5, 6], [7, 8], [9, 10]])
    caplog.clear()
    ours = hf_generate(model, ids, max_new_tokens=12, eos_token_id=STOPS)
    assert caplog.text == ""
    assert torch.equal(ours, model.generate(ids, max_new_tokens=12, eos_token_id=STOPS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "num_beams=2"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        ({"cache_implementation": "offloaded"}, "offloaded"),
        ({"position_ids": torch.arange(9).expand(4, -1)}, "position_ids"),
        ({"inputs_embeds": torch.zeros(4, 9, 32)}, "inputs_embeds"),
        ({"max_new_tokens": 90}, "context of 96"),
        ({"assistant_model": "any"}, "assistant_model"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"use_mtp": True}, "use_mtp"),
        ({"token_healing": True}, "token_healing"),
        ({"lockstep": "never"}, "lockstep .*never"),
        ({"stop_ids": [99]}, "stop_ids .*99"),
        ({"logits_processor": [lambda ids, scores: scores * torch.nan]}, "row 0: NaN"),
    ],
)
def test_what_it_does_not_do_is_refused_by_name(model, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        hf_generate(model, **inputs, **{"max_new_tokens": 2} | options)


def test_a_filled_cache_is_refused(model):
    cache, ids = DynamicCache(), tiny.tensor([[5, 6, 7]])
    model(ids[:, :2], **{CACHE: cache})
    with pytest.raises(ValueError, match=r"caller's cache.*prefill"):
        model.generate(ids, max_new_tokens=2, custom_generate=hf_loop(), **{CACHE: cache})


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("family", ["bloom", *tiny.HYBRIDS])
def test_a_model_that_is_not_paged(inputs, family, use_cache):
    model = tiny.hf_model(family)
    assert torch.equal(*both(model, **inputs, max_new_tokens=3, use_cache=use_cache))


def test_an_old_transformers_is_told_to_upgrade(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.51.3")
    with pytest.raises(ImportError, match=r"4\.51\.3 .*upgrade transformers"):
        hf_loop()


@pytest.mark.parametrize("length", [20, 7])
def test_a_callers_length_criterion_takes_the_configs_place(length):
    model, ids = tiny.hf_model(eos_token_id=None), tiny.tensor([[5, 6, 7, 8, 9]])
    criteria = StoppingCriteriaList([transformers.MaxLengthCriteria(length)])
    theirs, ours = both(model, input_ids=ids, max_new_tokens=5, stopping_criteria=criteria)
    assert torch.equal(ours, theirs) and ours.shape == (1, length)


@pytest.mark.parametrize("config_has_one", [False, True])
def test_a_callers_eos_criterion_takes_the_configs_place(config_has_one):
    model = tiny.hf_model(eos_token_id=None)
    call = {"input_ids": tiny.tensor([[5, 6, 7, 8, 9], [9, 8, 7, 6, 5]]), "max_new_tokens": 6}
    first, second = model.generate(**call)[:, 6].tolist()
    call["stopping_criteria"] = StoppingCriteriaList([transformers.EosTokenCriteria(first)])
    theirs, ours = both(model, **call, eos_token_id=second if config_has_one else None)
    assert torch.equal(ours, theirs)
    assert ours[0, -1] == 0 != ours[1, -1]


def test_arguments_by_position(model):
    ids, config = tiny.tensor([[5, 6]]), GenerationConfig(max_new_tokens=3, do_sample=False)
    given = ids, config, LogitsProcessorList([lambda ids, scores: -scores])
    assert torch.equal(hf_generate(model, *given), model.generate(*given))
    with pytest.raises(TypeError, match="two values for generation_config"):
        hf_generate(model, ids, config, generation_config=config)
