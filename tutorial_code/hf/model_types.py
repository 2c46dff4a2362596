"""The model types of transformers that we have compared with it, by the kind of cache they get.

A model may run on our cache with no error and still be wrong. So a type stands here only if
`tests/library/models/test_every_type.py` passes for it, and any other runs on its own cache.
"""


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These are tested on transformers 4.57 too. The other lists hold from `TESTED_FROM` on.
PAGED_ON_ANY_RELEASE = _types("""
    gemma gemma2 gemma3 gemma3_text gpt2 gpt_neox llama ministral mistral opt phi3 qwen2 qwen3
""")
TESTED_FROM = (5, 27)

# All that they keep between two tokens is keys and values.
PAGED = _types("""
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam biogpt bitnet codegen cohere cohere2
    cohere2_moe ctrl cwm deepseek_v2 deepseek_v3 diffllama dots1 ergo ernie4_5 ernie4_5_moe
    exaone exaone4 exaone_moe falcon flex_olmo flint gemma3n_text gemma4_text gemma4_unified_text
    glm glm4 glm4_moe glm4_moe_lite gpt-sw3 gpt_bigcode gpt_oss gptj granite granite_swa granitemoe
    granitemoe_swa granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3
    hyperclovax internlm3 iquestcoder jais2 jetmoe kolibri1 laguna llama4_text longcat_flash mellum
    mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl_text ministral3 mixtral
    modernbert-decoder nanochat nemotron olmo olmo2 olmo3 olmoe param2moe persimmon phi phimoe
    qwen2_moe qwen3_moe sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2
    vaultgemma youtu
""")

# They also keep recurrent states, or only those.
HYBRID = _types("""
    bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid jamba kimi_linear lara_mini lfm2
    lfm2_moe lfm3 mamba mamba2 nemotron_h olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next
""")

# Mamba 1's scan starts from an empty state whenever it is given more than one token.
TAKE_NO_CHUNKS = _types("falcon_mamba jamba mamba")

# They wrap a text model of the lists above, and take its kind.
MULTIMODAL = _types("""
    gemma4 gemma4_unified lfm2_vl llama4 llava mistral3 qwen3_5 qwen3_5_moe
""")

# On their own cache, these give a padded row the result that it has alone.
TAKE_PADS = _types("""
    axk2 bloom deepseek_v32 deepseek_v4 doge falcon glm_moe_dsa gpt_neo gpt_neox_japanese hy_v4
    inkling_text mpt phi3 phimoe qwen4_moe_text qwen4_text xglm
""")
