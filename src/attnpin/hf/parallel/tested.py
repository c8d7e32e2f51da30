"""The model types whose heads and MLP columns stay split, as their own plans have it.

`make test-all` holds each to one process's bits. To add one, list it here and run that.
"""

_NAMES = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba beam codegen cohere
    cohere2 cohere2_moe cohere_compass_text cwm deepseek_v2 deepseek_v3 deepseek_v32 dots1
    dots3_note_text ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flint gemma gemma2 gemma3_text
    gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt_neox gpt_oss
    gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium
    hrm_text hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2 kimi_linear kolibri1
    laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4_text longcat_flash mellum mimo_v2_flash
    minicpm3 minicpm5_moe ministral ministral3 mistral mixtral nanochat nemotron nemotron_h olmo
    olmo2 olmo3 olmo_hybrid param2moe phi qwen2 qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_vl_text sarvam_mla
    sarvam_moe seed_oss smollm3 solar_open starcoder2 vaultgemma youtu
"""
SPLIT_HEADS = frozenset(_NAMES.split())
