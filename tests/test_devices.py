"""Every loop, in each number format, on the device that `--device` names. The CPU is the judge."""

import pytest
import tiny
import torch
from tiny import assert_same

from tutorial_code import (
    Constraint,
    PromptCache,
    Sampling,
    generate,
    generate_beams,
    generate_continuous,
    generate_speculative,
    hf_generate,
    prefill,
    score,
    stream,
)
from tutorial_code.padding import pad_left
from tutorial_code.results import collect

PROMPTS = [tiny.random_ids(length, length) for length in (19, 2, 7)]
SAMPLING = Sampling(top_k=30, top_p=0.9, min_p=0.01, typical_p=0.95, presence_penalty=0.3, seed=0)


def after_a_prefix(model, prompts, **options):
    prefix = prefill(model, [ids[:-1] for ids in prompts])
    return generate(model, [ids[-1:] for ids in prompts], prefix=prefix, **options)


def with_a_used_prompt_cache(model, prompts, **options):
    prefill_only = {"max_new_tokens": 1, "prompt_cache": (cache := PromptCache())}
    generate(model, prompts, **prefill_only)
    return generate(model, prompts, prompt_cache=cache, **options)


LOOPS = [
    (generate, {"prefill_chunk": 5, "sampling": SAMPLING, "n": 2}),
    (generate, {"constraint": Constraint.regex("[a-f]{2}, and( [a-z]+)+")}),
    (lambda *given, **options: collect(stream(*given, **options)), {"use_cache": False}),
    (after_a_prefix, {}),
    (with_a_used_prompt_cache, {}),
    (generate_continuous, {"max_batch": 2, "page_size": 3, "sampling": SAMPLING}),
    (generate_speculative, {}),
    (generate_beams, {"num_beams": 3}),
]
MODELS = [("qwen3", "scratch"), ("gpt2", "scratch"), ("gemma3", "transformers")]


def run_every_loop(model, letters):
    shared = {"max_new_tokens": 6, "tokenizer": letters}
    return [row for loop, own in LOOPS for row in loop(model, PROMPTS, **shared, **own)]


def test_the_tiny_models_are_where_they_were_asked_for(tiny_model, request):
    wanted = torch.device(request.config.getoption("device")).type
    for model in (tiny_model(), tiny_model("opt"), tiny.hf_model()):
        assert prefill(model, [5]).logits.device.type == wanted


@pytest.mark.parametrize(("family", "backend"), MODELS)
def test_float32_gives_the_cpus_tokens(tiny_model, letters, family, backend):
    model = tiny_model(family, backend=backend)
    judge = tiny_model(family, backend=backend, device="cpu", pack=False)
    assert_same(run_every_loop(model, letters), run_every_loop(judge, letters))


@pytest.mark.parametrize(
    ("options", "error"),
    [({"dtype": "bfloat16"}, 0.1), ({"dtype": "float16"}, 0.02), ({"quantize": "int8"}, 0.1)],
    ids=["bfloat16", "float16", "int8"],
)
@pytest.mark.parametrize(("family", "backend"), MODELS)
def test_fewer_bits_stay_near_float32(tiny_model, letters, family, backend, options, error):
    """The tokens may differ, so the judge scores the ones that came."""
    model = tiny_model(family, backend=backend, **options)
    judge = tiny_model(family, backend=backend, device="cpu", pack=False)
    rows = run_every_loop(model, letters)
    texts = [row.prompt_ids for row in rows], [row.token_ids for row in rows]
    for row, scored, exact in zip(rows, score(model, *texts), score(judge, *texts), strict=True):
        expected = torch.tensor(exact.logprobs)
        for got in (row.logprobs, scored.logprobs):
            assert (torch.tensor(got) - expected).norm() < error * expected.norm()


@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_a_window_in_sixteen_bits(tiny_model, dtype, error):
    options = {"window": 5, "sinks": 2, "max_new_tokens": 1, "top_logprobs": tiny.VOCAB}
    got, expected = (
        torch.tensor([[row.top_logprobs[0][i] for i in range(tiny.VOCAB)] for row in rows])
        for model in (tiny_model(dtype=dtype), tiny_model(device="cpu"))
        for rows in [generate(model, PROMPTS, prefill_chunk=3, **options)]
    )
    assert (got - expected).norm() < error * expected.norm()


def test_a_draft_may_be_on_another_device(tiny_model):
    def run(device, drafts_device):
        draft = tiny_model("llama-linear", device=drafts_device)
        options = {"draft": draft, "sampling": SAMPLING, "max_new_tokens": 8}
        return generate_speculative(tiny_model(device=device), PROMPTS, **options)

    expected = run("cpu", "cpu")
    assert_same(run(tiny.DEVICE, "cpu"), expected)
    assert_same(run("cpu", tiny.DEVICE), expected)


@pytest.mark.filterwarnings("ignore:.*different than your model's device")
def test_ids_may_be_on_another_device_than_the_model():
    ids, mask = pad_left(PROMPTS)
    results = []
    for models_device, device in (("cpu", "cpu"), (tiny.DEVICE, "cpu"), ("cpu", tiny.DEVICE)):
        model = tiny.hf_model().to(models_device)
        options = {"attention_mask": mask.long().to(device), "max_new_tokens": 4}
        rows = generate(model, ids.to(device), **options)
        output = hf_generate(model, ids.to(device), **options)
        results.append(([row.token_ids for row in rows], output.tolist()))
    assert results == [results[0]] * 3


def test_a_prompt_cache_outlives_a_move_of_its_model():
    model, cache = tiny.hf_model().cpu(), PromptCache()
    expected = generate(model, PROMPTS, max_new_tokens=4, prompt_cache=cache)
    model.to(tiny.DEVICE)
    assert_same(generate(model, PROMPTS, max_new_tokens=4, prompt_cache=cache), expected)
