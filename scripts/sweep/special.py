"""What the general rules of shrinking can't know about a model type.

Some defaults can't be built, and some leave out a kind of layer that checkpoints have.
"""

from typing import Any

Table = dict[str, dict[str, Any]]

_LINEAR_THEN_FULL = ["linear_attention", "full_attention"]
_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
_GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 40}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": _SLIDING_THEN_FULL * 2,
}
_GEMMA4_LAYERS = _SHARED_KEYS | {"per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}}
_MINICPM = {"insert_layer_id": 0, "image_token_id": 120, "video_token_id": 121}
_OMNI = {"vision_start_token_id": 120, "vision_end_token_id": 121}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}

# Given to the default config, before it is shrunk.
ARGUMENTS: Table = {
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "glm_moe_dsa": {"index_topk_freq": 2},
    "qwen2": _WINDOWS,
    "qwen3": _WINDOWS,
}

# Applied after shrinking, to a config or sub-config of that type.
SETTINGS: Table = {
    "apertus1p5": {
        "image_token_offset": 115,
        "audio_token_offset": 123,
        "vision_config": {"codebook_size": 8, "base_channels": 32},
        "audio_config": {"codebook_size": 8, "num_filters": 4},
    },
    "aria": {
        "projector_patch_to_query_dict": {16: 4},
        "max_value_projector_patch_to_query_dict": 4,
    },
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 120}, "vq_config": {"base_channels": 32}},
    "cohere_compass_text": {
        "layer_types": _SLIDING_THEN_FULL,
        "rope_parameters": dict.fromkeys(_SLIDING_THEN_FULL, _ROTARY),
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 2.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 3},
    "deepseek_v2": {"num_experts_per_tok": 3, "first_k_dense_replace": 1},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}
    },
    "diffusion_gemma_text": _GEMMA4_EXPERTS,
    "dory": {
        "num_hidden_layers": 4,
        "layer_types": _SLIDING_THEN_FULL * 2,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "initializer_range": 0.5,  # its gains are divided by this
    },
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 3},
    "emu3": {"vocabulary_map": {"<image>": 120}, "vq_config": {"base_channels": 32}},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": _SHARED_KEYS
    | {"intermediate_size": [96] * 4, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA4_LAYERS | _GEMMA4_EXPERTS | {"enable_moe_block": True},
    "gemma4_unified_text": _GEMMA4_LAYERS,
    "gemma4_unified_vision": {"output_proj_dims": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1] * 4,
    },
    "granitemoehybrid": {"layer_types": _LINEAR_THEN_FULL},
    "hrm_text": {"num_layers_per_stack": 1, "L_cycles": 1, "num_hidden_layers": 4},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "inkling2_loop_text": {
        "num_hidden_layers": 4,
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "loop_num_passes": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "janus": {"vq_config": {"base_channels": 32}},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "num_dense_layers": 1,
    },
    "llama4_vision_model": {"intermediate_size": 256},
    "mamba2": {"num_heads": 8},
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        "index_n_heads": 2,
    },
    "mllama_vision_model": {"vision_output_dim": 128},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"out_hidden_size": 256},
    "muse_spark_audio": {"patch_sizes": [4, 2], "hidden_sizes": [16, 32], "depths": [1, 1]},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h_omni": {"image_token_id": 120},
    "qwen2_5_omni_thinker": _OMNI,
    "qwen2_5_vl_vision": {"window_size": 8},
    "qwen3_omni_moe_thinker": _OMNI,
    "qwen4_exp_text": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [16, 48], "hash_seed": 0},
    "step3p5": {"sliding_window": 4},
    "vipllava": {"vision_feature_layer": [-2, -1]},
    "xlstm": {"qk_dim_factor": 1.0, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
}
