"""minimal.py against transformers, and each row of a batch against the same row alone."""

import ast
import json
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from huggingface_hub import snapshot_download

from tutorial_code import minimal
from tutorial_code.minimal import generate, load_model

SOURCE = Path(minimal.__file__).read_text(encoding="utf-8")
FAMILIES = ["llama", "llama-tied", "llama-head-dim"]
PROMPTS = [tiny.random_ids(length, seed) for seed, length in enumerate([9, 1, 14, 4, 4])]


def greedy_by_transformers(hf_model, prompt, count, stop_ids):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": stop_ids}
    output = hf_model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def model(checkpoint):
    return load_model(checkpoint("llama"))


def test_it_is_short_and_imports_only_torch_and_safetensors():
    assert len(SOURCE.splitlines()) <= 300
    imported = set()
    for node in ast.walk(ast.parse(SOURCE)):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add("." * node.level + node.module)
    assert imported - sys.stdlib_module_names - {"collections.abc"} == {
        "torch",
        "safetensors.torch",
    }


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("settings", [{}, {"rope_theta": 30.0, "rms_norm_eps": 0.05}])
def test_a_tiny_llama_gives_transformers_logits_and_tokens(tmp_path, family, settings):
    hf_model = tiny.hf_model(family, **settings).cpu()
    hf_model.save_pretrained(tmp_path)
    model = load_model(str(tmp_path))

    ids = torch.tensor(PROMPTS[:1])
    logits = model(ids, torch.arange(9)[None], keep=9)
    torch.testing.assert_close(logits, hf_model(ids).logits, atol=1e-4, rtol=0)

    stop_ids = [generate(model, PROMPTS[:1], 4)[0][-1], tiny.EOS]
    expected = [greedy_by_transformers(hf_model, prompt, 20, stop_ids) for prompt in PROMPTS]
    assert generate(model, PROMPTS, 20, stop_ids=stop_ids) == expected


@pytest.mark.extra
def test_smollm2_gives_transformers_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = load_model(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = tokenizer(["The capital of France is", "Once", "One, two, three, four,"]).input_ids
    stop_ids = tokenizer.encode(".")
    expected = [greedy_by_transformers(hf_model, prompt, 10, stop_ids) for prompt in prompts]
    assert len({len(row) for row in expected}) > 1
    assert generate(model, prompts, 10, stop_ids=stop_ids) == expected


def test_a_checkpoint_in_shards_of_bfloat16_loads(tmp_path):
    hf_model = tiny.hf_model(num_hidden_layers=12).bfloat16()
    hf_model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = greedy_by_transformers(hf_model, PROMPTS[0], 8, [tiny.EOS])
    assert generate(load_model(tmp_path), PROMPTS[:1], 8, stop_ids=[tiny.EOS]) == [expected]


@pytest.mark.parametrize("trial", range(8))
def test_a_seeded_row_is_the_same_alone_and_in_any_batch(model, trial):
    filters = [{}, {"top_k": 5}, {"top_p": 0.8}, {"top_k": 20, "top_p": 0.9}][trial % 4]
    options = {"stop_ids": range(0, tiny.VOCAB, 6), "temperature": 1.3, **filters}
    seeds = [100 * trial + row for row in range(len(PROMPTS))]
    alone = [
        generate(model, [prompt], 15, seeds=[seed], **options)[0]
        for prompt, seed in zip(PROMPTS, seeds, strict=True)
    ]
    assert len({len(row) for row in alone}) > 1, "no row leaves early"
    for rows in ([0, 1, 2, 3, 4], [4, 2, 1], [3, 0, 3]):
        prompts, their_seeds = [PROMPTS[row] for row in rows], [seeds[row] for row in rows]
        together = generate(model, prompts, 15, seeds=their_seeds, **options)
        assert together == [alone[row] for row in rows]


def test_draws_follow_transformers_distribution(model):
    logits = model(torch.tensor(PROMPTS[1:2]), torch.tensor([[0]]))[:, -1]
    chain = [
        transformers.TemperatureLogitsWarper(2.0),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.7),
    ]
    expected = transformers.LogitsProcessorList(chain)(None, logits)[0].softmax(-1)
    options = {"temperature": 2.0, "top_k": 12, "top_p": 0.7, "seeds": range(3000)}
    draws = torch.tensor(generate(model, PROMPTS[1:2] * 3000, 1, **options))[:, 0]
    shares = draws.bincount(minlength=tiny.VOCAB) / 3000
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.03, rtol=0)


def test_without_seeds_rows_and_calls_differ(model):
    first, second = (generate(model, PROMPTS[:1] * 2, 20, temperature=3.0) for _ in range(2))
    assert len({tuple(row) for row in first + second}) == 4


def test_each_token_is_read_once_and_finished_rows_leave(model):
    shapes = []

    def watched(ids, positions, cache):
        shapes.append(tuple(ids.shape))
        return model(ids, positions, cache)

    lengths = [len(row) for row in generate(watched, PROMPTS, 12, stop_ids=range(0, 61, 5))]
    assert len(set(lengths)) > 2
    running = [sum(length > step for length in lengths) for step in range(1, max(lengths))]
    assert shapes == [(5, 14), *((rows, 1) for rows in running)]


def test_pads_are_harmless_without_a_cache_too(model):
    ids, mask = minimal.pad_left(PROMPTS)
    together = model(ids, minimal.positions_from_mask(mask))
    alone = [model(torch.tensor([p]), torch.arange(len(p))[None]) for p in PROMPTS]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=0)


def test_nothing_to_do(model):
    assert generate(model, [], 5) == []
    assert generate(model, PROMPTS[:2], 0) == [[], []]


@pytest.mark.parametrize(
    ("family", "field"),
    [
        ("llama-biases", "attention_bias"),
        ("llama-linear", "rope_"),
        ("llama-llama3", "rope_"),
        ("llama-yarn", "rope_"),
        ("mistral", "model_type='mistral'"),
        ("qwen3", "model_type='qwen3'"),
        ("gpt2", "model_type='gpt2'"),
    ],
)
def test_another_model_is_refused_by_name(checkpoint, family, field):
    with pytest.raises(ValueError, match=field):
        load_model(checkpoint(family))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("hidden_act", "gelu"),
        ("mlp_bias", True),
        ("rope_scaling", {"type": "linear", "factor": 2.0}),
        ("rope_interleaved", True),
        ("partial_rotary_factor", 0.5),
        ("sliding_window", 4),
        ("quantization_config", {"quant_method": "gptq"}),
        ("transformers_weights", "ema.safetensors"),
    ],
)
def test_a_field_that_would_change_the_result_is_refused(checkpoint, tmp_path, field, value):
    fields = json.loads((checkpoint("llama") / "config.json").read_bytes())
    # As Windows' Notepad may save it, with a byte-order mark.
    (tmp_path / "config.json").write_text(json.dumps(fields | {field: value}), "utf-8-sig")
    with pytest.raises(ValueError, match=f"{field}=.* is not implemented"):
        load_model(tmp_path)


def test_an_adapter_beside_the_weights_is_refused(checkpoint, tmp_path):
    shutil.copytree(checkpoint("llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="adapter_config"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([[5], []], {}, "at least one id"),
        ([[5, -1]], {}, "negative"),
        ([[5], [6]], {"seeds": [1]}, "one seed for each"),
        ([[5]], {"temperature": -1}, "temperature=-1"),
        ([[5]], {"top_k": 0}, "top_k=0"),
        ([[5]], {"top_p": 90}, "top_p=90"),
    ],
)
def test_a_bad_request_is_refused(model, prompts, options, cause):
    with pytest.raises(ValueError, match=cause):
        generate(model, prompts, 3, **options)
