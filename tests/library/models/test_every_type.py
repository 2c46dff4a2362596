"""Every causal type of the installed transformers, against transformers itself."""

import warnings

import any_type
import pytest
import tiny
import torch
from tiny import IS_TESTED_RELEASE
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tutorial_code import Sampling, cache_kind, generate, generate_continuous, load
from tutorial_code.hf import model_types

OURS = model_types.PAGED | model_types.HYBRID | model_types.MULTIMODAL
LISTED = model_types.PAGED_ON_ANY_RELEASE | OURS | model_types.TAKE_PADS
DOZEN = {"smollm3", "qwen3_moe", "gpt_oss", "gemma4_text", "deepseek_v3", "llama4_text"}
DOZEN |= {"mistral3", "qwen3_5_text", "lfm2", "granitemoehybrid", "mamba", "bloom"}
# The texts are ragged, pass every window and chunk of `any_type`, and end at different steps.
PROMPTS, COUNTS = [tiny.random_ids(length, length) for length in (17, 3, 9)], [6, 9, 3]
# One prompt is past this length from the start, and the others never reach it.
SHORT_AND_LONG = {"original_max_position_embeddings": 14, "short_mscale": 1.1, "long_mscale": 1.4}

pytestmark = pytest.mark.filterwarnings("ignore:.*will be removed:FutureWarning")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def built_in(model, **more):
    """Each prompt's greedy tokens and log-probabilities, from `model.generate` on it alone."""
    options = {"do_sample": False, "eos_token_id": tiny.VOCAB, "forced_eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True, **more}
    rows = []
    for prompt, count in zip(PROMPTS, COUNTS, strict=True):
        ids = tiny.tensor([prompt])
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
        )
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        rows.append((best.indices.tolist(), pytest.approx(best.values.tolist(), abs=1e-3)))
    return rows


def ours(model, loop=generate, **options):
    rows = loop(model, PROMPTS, max_new_tokens=COUNTS, ignore_eos=True, **options)
    return [(row.token_ids, row.logprobs) for row in rows]


def watched(run, model):
    """The rows, and the shape [B, T] of each forward pass."""
    shapes = []
    hook = model.register_forward_pre_hook(
        lambda _, __, given: shapes.append(given["input_ids"].shape), with_kwargs=True
    )
    try:
        return run(model), shapes
    finally:
        hook.remove()


def is_cached(shapes):
    """Each prompt takes a pass of many tokens. So may a text that outgrows our cache."""
    return sum(T > 1 for _, T in shapes) <= len(PROMPTS) + 1


def check_forks(model):
    """Samples of one prompt, which share its state, against each of them alone."""
    options = {
        "max_new_tokens": 4,
        "ignore_eos": True,
        "sampling": Sampling(temperature=50.0, seed=3),
    }
    rows = generate(model, PROMPTS[::2], n=2, **options)
    assert rows[0].token_ids != rows[1].token_ids
    for row in rows:
        ids = tiny.tensor([row.prompt_ids + row.token_ids])
        logprobs = model(input_ids=ids[:, :-1], use_cache=False).logits[0, -4:].log_softmax(-1)
        assert row.logprobs == pytest.approx(logprobs[range(4), row.token_ids].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in DOZEN else pytest.mark.extra)
        for name in sorted(LISTED)
        if IS_TESTED_RELEASE and name in CONFIG_MAPPING
    ]
    or ["llama"],
)
def test_a_listed_type_runs_cached_and_batched_as_transformers_runs_it_alone(
    name, tmp_path, engines
):
    model = any_type.hf_model(name)
    kind, expected = cache_kind(model), built_in(model)
    text_type = model.config.get_text_config().model_type
    paged = "paged" if name in OURS | model_types.PAGED_ON_ANY_RELEASE else "own"
    assert kind == ("hybrid" if text_type in model_types.HYBRID else paged)

    rows, shapes = watched(ours, model)
    assert rows == expected
    assert is_cached(shapes) and (3, 1) in shapes and shapes[-1] == (1, 1)
    check_forks(model)
    if kind == "own":
        return

    model.save_pretrained(tmp_path)
    packed = load(tmp_path, backend="transformers", device=tiny.DEVICE)[0]
    assert cache_kind(packed) == kind
    assert ours(packed, generate_continuous, max_batch=2, prefill_chunk=7) == expected
    stores = [store for pair in engines[-1].runner.pool.layers.values() for store in pair]
    stored = sum(store[:, :1].nbytes for store in stores)
    # These three store more heads than their configs say. Too low an estimate refuses nobody.
    most = 2 if name in ("diffllama", "jetmoe", "mimo_v2_flash") else 1
    assert packed.cache_bytes_per_token <= stored <= most * packed.cache_bytes_per_token


@pytest.mark.parametrize(
    ("name", "fields", "kind"),
    [
        ("falcon", {"alibi": True}, "own"),
        ("falcon", {"new_decoder_architecture": True}, "paged"),
        ("phimoe", {"rope_scaling": tiny.LONGROPE | SHORT_AND_LONG}, "paged"),
    ]
    if IS_TESTED_RELEASE
    else [("falcon", {"alibi": True}, "own")],
)
def test_fields_that_change_a_types_attention(name, fields, kind):
    model = any_type.hf_model(name, **fields)
    assert cache_kind(model) == kind
    assert ours(model) == built_in(model)


def test_the_lists_name_only_types_that_exist():
    assert not IS_TESTED_RELEASE or LISTED.issubset(CONFIG_MAPPING)
    assert DOZEN <= LISTED


@pytest.mark.extra
def test_any_other_type_is_cached_whenever_transformers_caches_it():
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - (LISTED if IS_TESTED_RELEASE else set())
    wrong, uncached, num_tried = [], [], 0
    for name in sorted(names):
        with warnings.catch_warnings(action="ignore"):
            try:
                expected, theirs = watched(built_in, model := any_type.hf_model(name))
            except Exception:  # transformers cannot run what we made of this type's config
                continue
            rows, shapes = watched(ours, model)
            if cache_kind(model) == "none":
                expected = built_in(model, use_cache=False)
        num_tried += 1
        wrong += [name] * (rows != expected)
        uncached += [name] * (is_cached(theirs) and not is_cached(shapes))
    assert not wrong
    assert uncached == ["recurrent_gemma"]  # its cache is in its modules, to which we never write
    assert num_tried > len(names) / 2
