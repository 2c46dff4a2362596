"""Tiny random checkpoints of each family, and other small stand-ins for the tests."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn

from tutorial_code.hf.model_types import TESTED_FROM
from tutorial_code.models.configs import transformers_version

# On an older release, a hybrid takes its own cache, and transformers' own LFM2 is no reference.
IS_TESTED_RELEASE = transformers_version() >= TESTED_FROM
HYBRIDS = ["lfm2"] if IS_TESTED_RELEASE else []
DEVICE = "cpu"  # where the tiny models run; conftest.py sets it from --device
VOCAB, CONTEXT, BOS, EOS = 61, 96, 1, 2
_IDS = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
_TRAINED = {"original_max_position_embeddings": 24}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= _TRAINED
_YARN = {"rope_type": "yarn", "factor": 4.0} | _TRAINED
_YARN_TUNED = _YARN | {"beta_fast": 3.0, "beta_slow": 0.25, "mscale": 2.0, "mscale_all_dim": 0.5}

SCRATCH = {
    "llama": ("llama", _LLAMA),
    "llama-tied": ("llama", _LLAMA | {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama-biases": ("llama", _LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "llama-head-dim": ("llama", _LLAMA | {"head_dim": 16, "num_key_value_heads": 1}),
    "llama-linear": ("llama", _LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "llama-llama3": ("llama", _LLAMA | {"rope_scaling": LLAMA3, "rope_theta": 50.0}),
    "llama-yarn": ("llama", _LLAMA | {"rope_scaling": _YARN}),
    "llama-yarn-tuned": ("llama", _LLAMA | {"rope_scaling": _YARN_TUNED, "rope_theta": 20.0}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 4}),
    "qwen2": ("qwen2", _LLAMA | {"sliding_window": 4}),  # unused without use_sliding_window
    "qwen2-window": ("qwen2", _LLAMA | _QWEN_WINDOW),
    "qwen3": ("qwen3", _LLAMA | _QWEN_WINDOW | {"head_dim": 16, "attention_bias": True}),
    "gpt2": ("gpt2", _SIZES),
}
_GEMMA = _LLAMA | _MIXED | {"head_dim": 8, "query_pre_attn_scalar": 5}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 2}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
_SHORT = {"original_max_position_embeddings": 80}
ADAPTED = {
    "gemma": ("gemma", _LLAMA | {"head_dim": 8}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", _GEMMA),
    "gemma3-multimodal": ("gemma3", {"text_config": _IDS | _GEMMA, "vision_config": _VISION}),
    "ministral": ("ministral", _LLAMA | _MIXED | {"head_dim": 8}),
    "phi3-longrope-short": ("phi3", _LLAMA | {"rope_scaling": LONGROPE} | _SHORT),
    "phi3": ("phi3", _LLAMA | {"sliding_window": 4}),
    "gpt_neox": ("gpt_neox", _SIZES | {"intermediate_size": 48, "rotary_pct": 0.5}),
    "opt": ("opt", _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 16}),
}
# These are not paged at every length.
OTHERS = {
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "falcon-alibi": ("falcon", _SIZES | {"alibi": True}),
    "gpt_neo": (
        "gpt_neo",
        _SIZES | {"attention_types": [[["global", "local"], 1]], "window_size": 4, "num_layers": 2},
    ),
    "lfm2": ("lfm2", _LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "phi3-longrope": (
        "phi3",
        _LLAMA | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 8},
    ),
    "openai-gpt": ("openai-gpt", _SIZES),  # it has no cache at all
    "llama-dynamic": ("llama", _LLAMA | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
}


def hf_model(family="llama", seed=0, **overrides):
    model_type, fields = (SCRATCH | ADAPTED | OTHERS)[family]
    fields = {k: v.copy() if isinstance(v, dict) else v for k, v in fields.items()}
    config = transformers.AutoConfig.for_model(model_type, **_IDS | fields | overrides)
    return with_large_weights(transformers.AutoModelForCausalLM, config, seed)


def with_large_weights(auto, config, seed=0):
    """Large enough for a wrong position or mask to show."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager")
        for name, weight in model.named_parameters():
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.add_(torch.randn_like(weight) * (0.1 if is_gain else 0.25))
    return model.to(DEVICE).eval()


def tensor(values):
    """A tensor on the tiny models' device."""
    return torch.tensor(values, device=DEVICE)


def random_ids(length, seed=0):
    return torch.randint(
        3, VOCAB, (length,), generator=torch.Generator().manual_seed(seed)
    ).tolist()


def letter_tokenizer():
    """A Metaspace tokenizer of VOCAB tokens: letters, with and without a space in front."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["<pad>", "<s>", "</s>", *letters, *(f"▁{c}" for c in letters), *"▁,.!?\n"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


class Scripted(nn.Module):
    """A model on the protocol that wants `script[position]` next, and records its calls."""

    context_length, bos_id = 10_000, BOS

    def __init__(self, script, vocab_size=VOCAB, eos_ids=(EOS,)):
        super().__init__()
        self.script, self.vocab_size, self.eos_ids = torch.tensor(script), vocab_size, eos_ids
        self.calls = []

    def forward(self, ids, positions, cache=None, keep=1):
        self.calls.append(tuple(ids.shape))
        if cache is not None:
            keys = ids[:, None, :, None].float()
            cache.update(0, keys, keys, positions)
        wanted = self.script[positions[:, -keep:] % len(self.script)]
        return 10.0 * nn.functional.one_hot(wanted, self.vocab_size)


def assert_same(got, expected):
    """Two lists of completions agree as the first promise says they must."""
    assert [c.token_ids for c in got] == [c.token_ids for c in expected]
    for one, other in zip(got, expected, strict=True):
        for name in ("prompt_ids", "text", "finish_reason", "stop_reason"):
            assert getattr(one, name) == getattr(other, name), name
        for name in ("logprobs", "sampled_logprobs"):
            torch.testing.assert_close(getattr(one, name), getattr(other, name), atol=1e-3, rtol=0)
        assert (one.top_logprobs is None) == (other.top_logprobs is None)
        for best, others in zip(one.top_logprobs or [], other.top_logprobs or [], strict=True):
            assert best == pytest.approx(others, abs=1e-3)
