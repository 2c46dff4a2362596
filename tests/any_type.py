"""A tiny random model of any type in transformers, made by shrinking the type's default config."""

import re
from itertools import cycle, islice

import tiny
import torch
import transformers

LAYERS = 4
# A number takes the value of the first pattern that its field's whole name matches.
_NUMBERS = {
    r"vocab_size(_per_layer_input)?|unpadded_vocab_size": tiny.VOCAB,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": tiny.CONTEXT,
    r"(num_hidden|num|n|decoder|encoder)_layers?": LAYERS,
    r"hidden_size|d_model|n_embd|word_embed_proj_dim|embedding_size": 32,
    r"mamba_d_ssm|attention_hidden_size": 64,
    r"(n_mamba|mamba_n|mamba_num)_heads": 8,
    r".*(key_value|kv|key)_heads|num_query_groups|o_groups": 2,
    r"index.*_heads": 24,  # with few, a sparse attention's scores would tie at zero
    r"indexer_budget": 8,
    r".*heads?(?<!d_head)": 4,
    r"rotary_dim": 4,
    r"qk_head_dim|global_head_dim": 16,
    r"v_head_dim": 12,  # not the size of the keys
    r".*(head_?dim|d_head|rank|_state|state_size)|kv_channels|hidden_size_per_layer_input": 8,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|dff|block_multiple_of|ple_embed_dim": 24,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|moe_top_k|top_k_experts": 2,
    r"(num|num_local|n_routed|moe_num)_experts|zero_expert_num": 4,
    r"n_groups?|mamba_n_groups|num_expert_group|topk_group|first_k_dense_replace": 1,
    r"(max_window|num_kv_shared|num_dense)_layers|index_topk_blocks": 2,
    r"ngram_vocab_size_base|floor_scale": 20,
    # Whatever treats a long text differently must start within the tests' short ones.
    r".*(window|window_size|chunk_size|block_size)|local_attention|index_topk": 6,
}
_LEFT_OUT = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "sliding_window")
_STATES = {"layer_types": ["conv", "full_attention"] * 2}
# What the default config leaves out or switches off, and no rule can guess.
_FIELDS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "gemma3n_text": {"activation_sparsity_pattern": [0.9, 0.0] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _STATES,
    "lfm2_moe": _STATES,
    "mamba2": {"num_heads": 8},
    "rwkv": {"attention_hidden_size": 32},
}


def small_fields(config):
    fields = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and value is not None:
            inner = getattr(config, name)
            fields[name] = small_fields(inner)
            if inner.model_type:
                fields[name]["model_type"] = inner.model_type
        elif name == "rope_parameters" and "original_max_position_embeddings" in (value or ()):
            fields[name] = value | {"original_max_position_embeddings": 12}
        elif name in ("use_sliding_window", "is_decoder"):
            fields[name] = True
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            fields[name] = {"bos": tiny.BOS, "eos": tiny.EOS}.get(name[:3], 0)
        elif name in ("layer_types", "layers_block_type") and len(set(value or ())) > 1:
            fields[name] = list(islice(cycle(dict.fromkeys(value)), LAYERS))
        elif (type(value) is int and value > 1) or (value is None and name in _LEFT_OUT):
            sizes = [size for pattern, size in _NUMBERS.items() if re.fullmatch(pattern, name)]
            if sizes:
                fields[name] = sizes[0]
    if "kv_lora_rank" in fields:  # latent attention has no grouped heads
        fields["num_key_value_heads"] = 4
    return fields | _FIELDS.get(config.model_type, {})


def hf_model(model_type, **overrides):
    fields = small_fields(transformers.AutoConfig.for_model(model_type)) | overrides
    config = transformers.AutoConfig.for_model(model_type, **fields)
    auto = transformers.AutoModelForImageTextToText
    if "vision_config" not in fields:
        auto = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if (size := auto.from_config(config).num_parameters()) > 2e7:
            raise MemoryError(f"{model_type} still has {size:,} parameters")
    return tiny.with_large_weights(auto, config)
