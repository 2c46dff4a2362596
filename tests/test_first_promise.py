"""A row does not depend on its batch: whatever the loop, it equals that row alone and uncached."""

from dataclasses import replace

import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny import assert_same

from tutorial_code import Sampling, generate, generate_continuous, generate_speculative, prefill

FAMILIES = ["llama", "llama-yarn", "mistral", "qwen2-window", "qwen3", "gpt2"]
MODELS = [(family, "scratch") for family in FAMILIES] + [
    (family, "transformers") for family in [*FAMILIES, *tiny.ADAPTED]
]
every_model = pytest.mark.parametrize(("family", "backend"), MODELS)
seeded = settings(
    derandomize=True,
    database=None,
    max_examples=15,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)

token = st.integers(0, tiny.VOCAB - 1)
# Few different tokens, so that rows share pages and lookup finds matches.
ids = st.lists(st.sampled_from([0, tiny.EOS, 7]) | token, max_size=12)
chunks = st.integers(1, 9)
samplings = st.none() | st.builds(
    Sampling,
    temperature=st.sampled_from([1.0, 0.0, 2.5]),
    top_k=st.sampled_from([None, 5]),
    top_p=st.sampled_from([None, 0.8]),
    repetition_penalty=st.sampled_from([1.0, 1.4]),
    frequency_penalty=st.sampled_from([0.0, 0.5]),
    seed=st.integers(0, 99),
)


@st.composite
def requests(draw, greedy=False):
    """Prompts, the options that each row has to itself, and those that all share."""
    opening = draw(ids)
    prompts = [opening + rest for rest in draw(st.lists(ids, min_size=2, max_size=5))]
    lengths = [draw(st.sampled_from([8, 14, 3, 1, 0])) for _ in prompts]
    chosen = [draw(samplings) for _ in prompts]
    own = {
        "max_new_tokens": lengths,
        "min_new_tokens": [draw(st.integers(0, length)) for length in lengths],
        "sampling": [s and replace(s, temperature=0) for s in chosen] if greedy else chosen,
    }
    stop = draw(st.lists(st.sampled_from(["e", " a", "b ", "k"]), max_size=2))
    return prompts, own, {"stop_ids": draw(st.lists(token, max_size=4)), "stop": stop}


def each_alone(model, prompts, own, shared):
    options = [{name: values[row] for name, values in own.items()} for row in range(len(prompts))]
    return [
        generate(model, [prompt], use_cache=False, **mine, **shared)[0]
        for prompt, mine in zip(prompts, options, strict=True)
    ]


@every_model
@seeded
@given(request_=requests(), data=st.data())
def test_generate(tiny_model, letters, family, backend, request_, data):
    model, (suffixes, own, shared) = tiny_model(family, backend=backend), request_
    shared["tokenizer"] = letters
    prefix, prompts = None, suffixes
    for _ in range(data.draw(st.integers(0, 2), label="prefix layers")):
        count = len(prefix) if prefix else data.draw(st.integers(1, 3))
        pieces = [data.draw(ids) for _ in range(count)]
        prefix = prefill(model, pieces, prefix=prefix, prefill_chunk=data.draw(chunks))
    if prefix:
        picks = [data.draw(st.integers(0, len(prefix) - 1)) for _ in suffixes]
        prompts = [prefix.prompt_ids[pick] + s for pick, s in zip(picks, suffixes, strict=True)]
        prefix = prefix.select(picks) if len(prefix) > 1 else prefix
    how = {"prefill_chunk": data.draw(chunks), "shrink": not data.draw(st.booleans())}
    how["use_cache"] = data.draw(st.integers(0, 4)) < 4
    batched = generate(model, suffixes, prefix=prefix, **how, **own, **shared)
    assert_same(batched, each_alone(model, prompts, own, shared))


@every_model
@seeded
@given(requests(), st.sampled_from([3, 2, 5, 1]), st.integers(1, 5), st.none() | chunks, chunks)
def test_continuous(tiny_model, letters, family, backend, request_, slots, page, spare, chunk):
    model, (prompts, own, shared) = tiny_model(family, backend=backend), request_
    shared["tokenizer"] = letters
    longest = max(len(p) + n for p, n in zip(prompts, own["max_new_tokens"], strict=True))
    how = {"max_batch": slots, "page_size": page, "prefill_chunk": chunk}
    how["cache_tokens"] = spare and longest + spare  # tight enough to force preemption
    batched = generate_continuous(model, prompts, **how, **own, **shared)
    assert_same(batched, each_alone(model, prompts, own, shared))


@every_model
@seeded
@given(requests(greedy=True), st.sampled_from(["lookup", "itself", "other"]), chunks, chunks)
def test_speculative(tiny_model, letters, family, backend, request_, drafter, lookahead, chunk):
    model, (prompts, own, shared) = tiny_model(family, backend=backend), request_
    shared["tokenizer"] = letters
    draft = {"lookup": None, "itself": model, "other": tiny_model("llama-linear")}[drafter]
    how = {"draft": draft, "lookahead": lookahead, "prefill_chunk": chunk}
    batched = generate_speculative(model, prompts, **how, **own, **shared)
    assert_same(batched, each_alone(model, prompts, own, shared))
