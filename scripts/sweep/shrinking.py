"""Shrink a model type's default config by rules on the names of its settings."""

import copy
import functools
import inspect
import re
from pathlib import Path
from typing import Any

import transformers

from sweep.depth import Settings, fewer_layers
from sweep.special import ARGUMENTS, SETTINGS

VOCABULARY = 131
TEXT_TOKENS = range(12, 100)  # special tokens keep an id below these, or get one above
WIDTH, HEADS, HEAD = 64, 4, 16
WINDOW = 4
PATCH, IMAGE = 2, 8

# The first pattern that matches a whole name gives the most that the setting may be.
CEILINGS = {
    r"(unpadded_|decoder_|output_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab|\w+_vocab_size": 32,
    r"make_ngram\w+|\w*multiple_of|split_ngram_parts": 4,
    # What a token sees.
    r"sliding_window(_size)?|(attention|keep)_window_size|local_attention(_window_len)?": WINDOW,
    r"index_topk|indexer_budget|index_pool_size|floor_scale|log_scaling_n_floor": WINDOW,
    r"\w*chunk_(size|length)|rel_extent|block_size": 6,
    r"index_(block_size|topk_blocks|kpool|compression|num_\w+_tokens)|indexer_compress_ratio": 2,
    # Experts.
    r"(n_routed|num|num_local|moe_num)_experts": 8,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts": 3,
    r"n_groups?|num_expert_group|o_groups|zero_expert_num": 2,
    r"topk_group": 1,
    # Heads. An indexer sums rectified scores, which would tie at 0 if its heads were few.
    r"index(er)?_(n|num)_heads": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|d_rel": HEAD // 2,
    r"v_head_dim": 12,
    r"mamba_(n|num)_heads|n_mamba_heads": 2 * WIDTH // HEAD,
    r"linear_num_key_heads": 2,
    r"\w*(attention_|num_|n_|_value_|_kv_|resampler_)heads?|num_query_groups": HEADS,
    r"\w*head_?(dim|size)|\w*(d|dim)_head|d_kv|kv_channels|query_pre_attn_scalar": HEAD,
    r"\w*state_size|mamba_d_state|\w*_(low)?rank|hidden_size_per_layer_input": 16,
    # Images.
    r"patch_size": PATCH,
    r"(max_)?(image|img)_size": IMAGE,
    r"num_position_embeddings|num_patches|position_embedding_size": 64,
    r"pos_emb_(height|width)|posemb_grid_size|num_query_tokens|\w*_(n|num)_latents": 4,
    r"mm_tokens_per_image": 4,
    # Widths and depths.
    r"mamba_d_ssm": 2 * WIDTH,
    r"\w*(moe|expert)\w*_(size|dim)": 40,
    r"\w*intermediate_size(_mlp)?|\w*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim": 96,
    r"feed_forward_size|prompt_mid_dim": 96,
    r"\w*hidden_(size|dim)(_global)?|d_model|n_embd|\w*(emb|embed|embedding)_(dim|size)": WIDTH,
    r"\w*(proj|projection|input|output|in|out|codebook)_dim|lru_width|dim_model_base": WIDTH,
    r"\w*_channels?|num_filters|\w*(input|codebook)_size|num_embeddings": WIDTH,
    r"(num_)?(en|de)coder(_num)?_layers|\w+_num_hidden_layers|num_global_layers|layers": 2,
    r"resampler_depth|hc_sinkhorn_iters|n_layers_per_attn_res_block|\w*_pattern": 2,
    r"(attn|expert)_layer_period|\w+_every_n_layers|no_rope_layer_interval": 2,
    r"attn_layer_offset|num_res_blocks": 1,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_(source|target)_positions": 256,
    # Limits that logits and activations of about 1 would never reach.
    r"\w*(softcapping|soft_cap|softcap)|swiglu_limit": 2,
}
DROPOUT = r"\w*(dropout|pdrop|layerdrop|drop_path|jitter)\w*"
TOKEN = r"\w*_token_(ids?|index)|(im|image|slice)_\w+_id|\w*(newline|patch)_id"
PAIRED_HEADS = ("num_key_value_heads", "swa_num_key_value_heads", "num_kv_heads")


def small_config(model_type: str, **changes: Any) -> transformers.PreTrainedConfig:
    """The type's default config, shrunk. `changes` come last, and merge into sub-configs."""
    default = transformers.AutoConfig.for_model(model_type, **ARGUMENTS.get(model_type, {}))
    settings = _merged(_shrunk(default, tokens={}), changes)
    return type(default)(**settings)


def _shrunk(config: transformers.PreTrainedConfig, tokens: dict[int, int]) -> Settings:
    default = config.to_dict()
    settings = default | fewer_layers(default)
    for key, value in settings.items():
        if isinstance(part := vars(config).get(key), transformers.PreTrainedConfig):
            settings[key] = _shrunk(part, tokens)
        else:
            settings[key] = _smaller(key, value, tokens)
    settings |= _heads(default, settings)
    if settings.get("per_layer_config"):
        settings["per_layer_config"] = {
            layer: {key: _smaller(key, value, tokens) for key, value in own.items()}
            for layer, own in settings["per_layer_config"].items()
        }
    if "image_grid_pinpoints" in settings:
        settings["image_grid_pinpoints"] = [[IMAGE, 2 * IMAGE], [IMAGE, IMAGE], [2 * IMAGE, IMAGE]]
    if "is_decoder" in settings:
        settings["is_decoder"] = True
    settings = _merged(settings, SETTINGS.get(config.model_type, {}))
    if settings.get("rope_parameters"):
        _fit_rotary(settings, settings["rope_parameters"], _has_rotary_axes(type(config)))
    return settings


def _smaller(key: str, value: Any, tokens: dict[int, int]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_smaller(key, item, tokens) for item in value)
    if type(value) not in (int, float):
        return value
    if re.fullmatch(DROPOUT, key):
        return type(value)(0)
    if re.fullmatch(TOKEN, key):
        if value < TEXT_TOKENS.start:
            return value
        return tokens.setdefault(value, TEXT_TOKENS.stop + len(tokens))
    return type(value)(min(value, _ceiling(key)))


@functools.cache
def _ceiling(key: str) -> float:
    matches = (most for pattern, most in CEILINGS.items() if re.fullmatch(pattern, key))
    return next(matches, float("inf"))


def _heads(default: Settings, settings: Settings) -> Settings:
    """Keep the relations between numbers of heads, and between their sizes."""
    changes: Settings = {}
    heads = default.get("num_attention_heads")
    for key in PAIRED_HEADS:
        if heads and default.get(key) and 1 < default[key] < heads:
            changes[key] = 2
    if default.get("head_dim", 0) is None:
        changes["head_dim"] = HEAD
    if default.get("head_dim") and default["head_dim"] == default.get("qk_rope_head_dim"):
        changes["head_dim"] = settings["qk_rope_head_dim"]
    return changes


def _fit_rotary(settings: Settings, rope: Settings, has_axes: bool) -> None:
    if "rope_type" not in rope:
        for own in filter(None, rope.values()):
            if isinstance(own, dict):
                _fit_rotary(settings, own, has_axes)
        return
    for holder in (settings, rope):
        if 0 < (holder.get("partial_rotary_factor") or 1) < 1:
            holder["partial_rotary_factor"] = 0.5
    if "original_max_position_embeddings" in rope:
        rope["original_max_position_embeddings"] = 8
    if has_axes and rope["rope_type"] != "axial":
        rotated = settings.get("qk_rope_head_dim") or HEAD * rope.get("partial_rotary_factor", 1)
        rope["mrope_section"] = [3, 3, 2] if rotated == HEAD else [2, 1, 1]


def _has_rotary_axes(config_class: type) -> bool:
    """Whether positions have several axes. Their default sizes are in the model, not the config."""
    folder = Path(inspect.getfile(config_class)).parent
    return any(b"mrope_section" in path.read_bytes() for path in folder.glob("modeling_*.py"))


def _merged(settings: Settings, changes: Settings) -> Settings:
    merged = dict(settings)
    for key, value in copy.deepcopy(changes).items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = (
            _merged(merged[key], value)
            if both and key.endswith("_config") and key != "per_layer_config"
            else value
        )
    return merged
