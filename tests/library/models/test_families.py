"""Every family's logits against transformers'."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from folders import cached_folder
from transformers import AutoModelForCausalLM

from tutorial_code import (
    KVCache,
    generate,
    load,
    prefill,
)
from tutorial_code.hf.adapter import Adapter
from tutorial_code.hf.model_types import PAGED_ON_ANY_RELEASE

B = "The old lighthouse at the end of the pier was"
CASES = [(family, "scratch") for family in tiny.SCRATCH]
CASES += [(family, "transformers") for family in tiny.SCRATCH | tiny.ADAPTED]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def logits_in_chunks(model, ids, size):
    cache = KVCache(1, ids.shape[1])
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    parts = zip(ids.split(size, 1), positions.split(size, 1), strict=True)
    return torch.cat([model(i, p, cache, keep=i.shape[1]) for i, p in parts], 1)


def test_every_listed_model_type_has_a_case():
    assert {kind for kind, _ in (tiny.SCRATCH | tiny.ADAPTED).values()} == PAGED_ON_ANY_RELEASE


@functools.cache
def reference_logits(family):
    return tiny.hf_model(family)(tiny.tensor([tiny.random_ids(30)])).logits


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(("family", "backend"), CASES)
def test_logits_whole_in_chunks_and_a_token_at_a_time(tiny_model, family, backend, pack):
    model, ids = tiny_model(family, backend=backend, pack=pack), tiny.tensor([tiny.random_ids(30)])
    expected = reference_logits(family)
    whole = model(ids, tiny.tensor([range(30)]), keep=30)
    for got in (whole, logits_in_chunks(model, ids, 5), logits_in_chunks(model, ids, 1)):
        torch.testing.assert_close(got, expected, atol=3e-4, rtol=0)
    model(ids, tiny.tensor([range(30)]), cache := KVCache(1, 30))
    assert cache.nbytes == 30 * model.cache_bytes_per_token


@pytest.mark.extra
@pytest.mark.parametrize("fixture", ["gpt2", "smol"])
def test_real_checkpoints(request, fixture):
    model, tokenizer = request.getfixturevalue(fixture)
    assert not isinstance(model, Adapter)
    folder = cached_folder(tokenizer.name_or_path)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([tokenizer.encode(B)])
    expected = reference(ids).logits
    whole = model(ids, torch.arange(ids.shape[1])[None], keep=ids.shape[1])
    cached = logits_in_chunks(model, ids, 1)
    for one, other in ((whole, expected), (cached, expected), (cached, whole)):
        torch.testing.assert_close(one, other, atol=1e-3, rtol=0)
    theirs = reference.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8)
    for each in (model, reference):
        assert generate(each, ids, max_new_tokens=8)[0].token_ids == theirs[0, -8:].tolist()


def test_bfloat16_drifts_but_not_far(smol):
    model, tokenizer = load(cached_folder(smol[1].name_or_path), dtype="bfloat16", device="cpu")
    ids = torch.tensor([tokenizer.encode(B)])
    cached, whole = logits_in_chunks(model, ids, 1)[:, -1], prefill(model, ids).logits
    assert cached.dtype == torch.bfloat16
    assert (cached - whole).abs().max() < 1  # a wrong position gives about 5


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 0.1), (torch.float16, 0.02)])
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2"])
def test_sixteen_bit_types(tiny_model, family, dtype, error, pack):
    prompts = [tiny.random_ids(9), [5]]
    got = prefill(tiny_model(family, dtype=dtype, pack=pack), prompts, prefill_chunk=4).logits
    expected = prefill(tiny_model(family), prompts).logits
    assert 0 < (got - expected).norm() / expected.norm() < error


def test_a_callers_weights_are_read_afresh_at_each_call():
    model = tiny.hf_model()
    before = prefill(model, [5]).logits
    model.lm_head.weight.mul_(2)
    torch.testing.assert_close(prefill(model, [5]).logits, 2 * before)


def test_patched_attention_is_noticed():
    model = tiny.hf_model()
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(RuntimeError, match="only 1 of 2 layers"):
        generate(model, [5])
    assert model.config._attn_implementation == "eager"


def test_threads_can_share_a_model():
    model, prompts = tiny.hf_model(), [tiny.random_ids(n, n) for n in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda ids: generate(model, ids, max_new_tokens=12)[0], prompts))
    tiny.assert_same(rows, generate(model, prompts, max_new_tokens=12))
    assert model.config._attn_implementation == "eager"


def test_a_repeated_layer_gets_its_own_place_in_the_cache():
    model = tiny.hf_model()
    model.model.layers.append(model.model.layers[0])
    model.config.num_hidden_layers = 3
    tiny.assert_same(
        *(generate(model, [5, 6], max_new_tokens=5, use_cache=c) for c in (True, False))
    )


def test_a_hook_in_one_model_can_run_another():
    outer, inner, seen = tiny.hf_model(), tiny.hf_model("gpt2"), []
    expected = generate(outer, [5], max_new_tokens=2)
    outer.model.layers[0].register_forward_hook(lambda *_: seen.append(prefill(inner, [6, 7])))
    assert generate(outer, [5], max_new_tokens=2) == expected
    assert len(seen) == 2
