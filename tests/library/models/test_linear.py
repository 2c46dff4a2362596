import copy
import time
from unittest import mock

import pytest
import tiny
import torch
import torch.nn.functional as F
from folders import cached_folder

from tutorial_code import generate, load, prefill
from tutorial_code.cli.arguments import build_parser
from tutorial_code.kernels.reading import BITS
from tutorial_code.models import linear
from tutorial_code.models.int8 import Int8Linear, dequantize_int8, quantize_int8
from tutorial_code.models.packing import PackedLinear, fast_linear, replace_layers

KERNELS = [linear.half_kernel, linear.onednn_kernel, linear.int8_kernel]
PROMPTS = [tiny.random_ids(20), [5]]


@pytest.fixture(autouse=True)
def fresh_probes():
    torch.manual_seed(0)
    linear._try_kernel.cache_clear()
    yield
    linear._try_kernel.cache_clear()


def kernels_of(model):
    return {part.kernel for part in model.modules() if isinstance(part, PackedLinear)}


def test_an_x86_build_has_every_kernel():
    """Otherwise a change in torch would turn the fast path off, and every test would still pass."""
    if "fbgemm" in torch.backends.quantized.supported_engines:
        assert [kernel for kernel in KERNELS if not linear.works(kernel, torch.float32)] == []
    else:
        assert not linear.works(linear.half_kernel, torch.float32)


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("published", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("outputs", [64, 131])
def test_a_packed_layer_equals_a_plain_one(rows, quantize, published, outputs):
    weight, bias = torch.randn(outputs, 50).to(published).float(), torch.randn(outputs)
    x = torch.randn(50, rows, 2).permute(2, 1, 0)  # not contiguous
    packed, plain = (fast_linear(weight, bias, pack, quantize) for pack in (True, False))
    torch.testing.assert_close(packed(x), plain(x), atol=1e-4, rtol=0)


def test_the_half_kernel_does_not_search_its_packed_weight_for_overrides(monkeypatch):
    """The search changes no result, and only a benchmark would show what it costs."""
    if not linear.works(linear.half_kernel, torch.float32):
        pytest.skip("only torch for Linux on x86 has FBGEMM")
    product, asked = linear.half_kernel(torch.ones(4, 4), None), []

    def record(self, name):
        asked.append(name)
        raise AttributeError(name)

    monkeypatch.setattr(torch.ScriptObject, "__getattr__", record)
    assert product(torch.ones(1, 4)).tolist() == [[4.0] * 4]
    assert "__torch_function__" not in asked


def test_only_weights_that_lose_nothing_are_stored_in_half():
    weight = torch.randn(2000, 40)
    assert linear.fits_in_half(weight.bfloat16().float())
    assert not linear.fits_in_half(weight)
    for scale in (2.0**-20, 2.0**20):  # bfloat16 has a wider range than float16
        assert not linear.fits_in_half(weight.bfloat16().float() * scale)


@pytest.mark.parametrize("fault", ["missing", "wrong"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_missing_or_wrong_operator_falls_back(checkpoint, monkeypatch, fault, quantize):
    def missing(weight, bias):
        return torch.ops.quantized.no_such_operator(weight)

    def wrong(weight, bias):
        return lambda x: F.linear(x, weight)

    expected = prefill(
        load(checkpoint("qwen2"), device="cpu", quantize=quantize)[0], PROMPTS
    ).logits
    for kernel in KERNELS:
        monkeypatch.setattr(linear, kernel.__name__, missing if fault == "missing" else wrong)
    monkeypatch.setitem(linear.FORMATS, "int8", linear.Format(Int8Linear, linear.int8_kernel))
    model, _ = load(checkpoint("qwen2"), device="cpu", quantize=quantize)
    assert not kernels_of(model)
    torch.testing.assert_close(prefill(model, PROMPTS).logits, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2", "opt"])
def test_only_pack_false_gives_gradients_on_any_cpu(checkpoint, monkeypatch, family, has_kernels):
    """Or code that plots a model's logits would work on Linux and raise on a Mac."""
    if not has_kernels:
        monkeypatch.setattr(linear, "works", lambda *_: False)
    for pack in (True, False):
        model, _ = load(checkpoint(family), device="cpu", pack=pack)
        assert {weight.requires_grad for weight in model.parameters()} == {not pack}


def test_a_quantisation_format_is_one_entry_in_a_table(checkpoint, monkeypatch):
    class Rounded(torch.nn.Module):
        def __init__(self, weight, bias):
            super().__init__()
            self.forward = rounded_kernel(weight, bias)

    def rounded_kernel(weight, bias):
        return lambda x: F.linear(x, weight.round(decimals=1), bias)

    with pytest.raises(ValueError, match=r"quantize must be one of \[None, 'int8', 'int4'\]"):
        load(checkpoint("llama"), quantize="tenths")
    monkeypatch.setitem(linear.FORMATS, "tenths", linear.Format(Rounded, rounded_kernel))
    packed, plain = (
        load(checkpoint("llama"), device="cpu", quantize="tenths", pack=pack)[0]
        for pack in (True, False)
    )
    assert (kernels_of(packed), type(plain.head)) == ({rounded_kernel}, Rounded)
    logits = [prefill(model, PROMPTS).logits for model in (packed, plain)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_the_command_line_offers_every_format():
    """It cannot import the table, since it answers `--help` without torch."""
    assert f"--quantize {{{','.join(linear.FORMATS | BITS)}}}" in build_parser().format_usage()


def test_the_default_path_is_the_fast_one(smol, gpt2):
    for (model, _), kernel in ((smol, linear.half_kernel), (gpt2, linear.onednn_kernel)):
        assert (kernels_of(model) == {kernel}) == linear.works(kernel, torch.float32)


@pytest.mark.parametrize(
    "misuse",
    [
        copy.deepcopy,
        torch.nn.Module.state_dict,
        torch.nn.Module.half,
        lambda m: m.to("meta"),
        lambda m: torch.nn.Sequential(m).half(),
        lambda m: m.load_state_dict({"embed.weight": torch.zeros_like(m.embed.weight)}, False),
    ],
)
def test_a_packed_model_refuses_to_be_copied_saved_or_moved(checkpoint, monkeypatch, misuse):
    monkeypatch.setattr(linear, "onednn_kernel", lambda w, b: lambda x: F.linear(x, w, b))
    model, _ = load(checkpoint("llama"), device="cpu")
    before = generate(model, PROMPTS, max_new_tokens=2)
    with pytest.raises(RuntimeError, match="pack=False"):
        misuse(model)
    assert generate(model.to("cpu").float(), PROMPTS, max_new_tokens=2) == before


def test_rounding_to_8_bits_is_off_by_half_a_step_at_most():
    groups = torch.cat([torch.randn(20, 64), torch.zeros(1, 64), torch.full((1, 64), 3.0)])
    codes, step, low = quantize_int8(groups)
    assert codes.dtype == torch.uint8
    assert ((dequantize_int8(codes, step, low) - groups).abs() <= step * 0.501).all()
    assert Int8Linear(torch.randn(128, 10)).table.nbytes == 128 * 10 * 72 // 64


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "opt"])
def test_int8_models_stay_close(tiny_model, family, dtype):
    got = prefill(tiny_model(family, quantize="int8", dtype=dtype), PROMPTS).logits
    expected = prefill(tiny_model(family), PROMPTS).logits
    assert 1e-4 < (got - expected).norm() / expected.norm() < 0.1


@pytest.mark.extra
def test_int8_raises_real_perplexity_by_under_one_percent(smol):
    from pydoc_data.topics import topics

    model, tokenizer = smol
    ids = torch.tensor([tokenizer.encode(" ".join(topics["objects"].split()))[:513]])
    quantised, _ = load(cached_folder(tokenizer.name_or_path), quantize="int8", device="cpu")
    before, after = (
        F.cross_entropy(each(ids[:, :-1], torch.arange(512)[None], keep=512)[0], ids[0, 1:]).exp()
        for each in (model, quantised)
    )
    assert before != after < 1.01 * before


def test_the_transformers_model_inside_is_not_saved_without_its_weights(checkpoint, monkeypatch):
    monkeypatch.setattr(linear, "onednn_kernel", lambda w, b: lambda x: F.linear(x, w, b))
    with pytest.raises(RuntimeError, match="pack=False"):
        load(checkpoint("opt"), device="cpu")[0].hf_model.state_dict()


def test_a_packed_model_runs_under_autocast(tiny_model):
    with torch.autocast("cpu"):
        assert len(generate(tiny_model(device="cpu"), PROMPTS, max_new_tokens=2)) == 2
    wrapped = torch.compile(tiny_model(device="cpu"), backend="eager")
    with torch.autocast("cpu"), torch.compiler.set_stance("force_eager"):
        assert len(generate(wrapped, PROMPTS, max_new_tokens=2)) == 2


@pytest.mark.parametrize(
    ("native", "dtype", "expected"),
    [
        (True, torch.bfloat16, linear.onednn_kernel),
        (False, torch.bfloat16, linear.half_kernel),
        (True, torch.float32, linear.half_kernel),
    ],
)
def test_bfloat16_arithmetic_is_used_only_where_the_cpu_has_it(native, dtype, expected):
    with mock.patch.multiple(linear, cpu_has_bfloat16=lambda: native, works=lambda *_: True):
        assert linear.choose_kernel(torch.randn(9, 9).bfloat16().to(dtype)) is expected


def test_a_layer_of_a_packed_model_can_be_hooked_and_replaced(checkpoint):
    model, seen = load(checkpoint("llama"), device="cpu")[0], []
    model.blocks[0].down.register_forward_hook(lambda *_: seen.append("hook"))
    model.add_module("head", torch.nn.Linear(32, tiny.VOCAB))
    model.get_submodule("head").register_forward_hook(lambda *_: seen.append("new head"))
    prefill(model, [5])
    assert seen == ["hook", "new head"]


def test_a_failure_while_packing_is_raised_and_the_other_layers_are_not_waited_for():
    model, tried = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(200))), []

    def make(path, layer):
        tried.append(path)
        if path == "199":
            raise MemoryError(path)
        time.sleep(0.1)
        return layer

    with pytest.raises(MemoryError, match="199"):
        replace_layers(model, (torch.nn.Linear,), make)
    assert len(tried) < 200
