"""Which of torchtitan's model configs transformers has too, and under what settings."""

from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

from torchtitan.config import Configurable
from torchtitan.models import llama3, qwen3
from torchtitan.models.common.attention import (
    FlexAttention,
    FusedQKVLinear,
    GQAttention,
    QKVLinear,
    VarlenAttention,
)
from torchtitan.models.common.embedding import Embedding
from torchtitan.models.common.feed_forward import FeedForward
from torchtitan.models.common.linear import Linear
from torchtitan.models.common.moe import GroupedExperts, MoE, RoutedExperts, TokenChoiceTopKRouter
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE, RoPE
from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

from attnpin.compat.torchtitan import FORCED_BALANCE
from attnpin.integrations.torchtitan.attention import PinnedAttention
from attnpin.records.errors import InvarianceError

_ANY = ...
_REMEDY = "or pin attention alone, with PinConverter."
_ROPE = dict.fromkeys((field.name for field in fields(RoPE.Config)), _ANY)


def _free(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), _ANY)


# Each accepted module, with the values that each field may have. Fields not named must be None.
_COMMON: dict[Any, dict[str, Any]] = {
    Embedding: _free("num_embeddings embedding_dim"),
    Linear: _free("in_features out_features") | {"bias": [False]},
    RMSNorm: _free("normalized_shape eps") | {"elementwise_affine": [True]},
    FeedForward: _free("w1 w2 w3"),
    QKVLinear: _free("head_dim wq wkv"),
    FusedQKVLinear: _free("head_dim n_heads n_kv_heads wqkv"),
    # Ours takes the place of these, so how they would have tiled doesn't matter.
    FlexAttention: _free("block_size kernel_options"),
    VarlenAttention: {"window_size": [(-1, 0)]},
    PinnedAttention: {"window_size": [(-1, 0)]},
}
_BLOCK = _free("attention feed_forward attention_norm ffn_norm")
_ATTENTION = _free("n_heads n_kv_heads head_dim dim qkv_linear wo inner_attention rope")
_EXPERTS: dict[Any, dict[str, Any]] = {
    MoE: _free("num_experts routed_experts router"),
    RoutedExperts: _free("inner_experts token_dispatcher"),
    GroupedExperts: _free("dim hidden_dim num_experts"),
    TokenChoiceTopKRouter: _free("num_experts gate top_k route_norm")
    | {"score_func": ["softmax"], "route_scale": [1.0], FORCED_BALANCE: [False]},
    LocalTokenDispatcher: _free("num_experts top_k"),
    AllToAllTokenDispatcher: _free("num_experts top_k"),
}


class Family(NamedTuple):
    model: Any
    parallelize: Any
    adapter: Any  # which gives its weights transformers' names and layout
    modules: dict[Any, dict[str, Any]]


FAMILIES = {
    "llama": Family(
        llama3.Llama3Model,
        llama3.parallelize_llama,
        llama3.Llama3StateDictAdapter,
        {
            **_COMMON,
            llama3.Llama3TransformerBlock: _BLOCK,
            GQAttention: _ATTENTION,
            ComplexRoPE: _ROPE | {"scaling": ["none", "llama", "yarn"]},
        },
    ),
    "qwen3": Family(
        qwen3.Qwen3Model,
        qwen3.parallelize_qwen3,
        qwen3.Qwen3StateDictAdapter,
        {
            **_COMMON,
            **_EXPERTS,
            qwen3.Qwen3TransformerBlock: _BLOCK | _free("moe"),
            GQAttention: _ATTENTION | _free("qk_norm"),
            CosSinRoPE: _ROPE | {"scaling": ["none", "yarn"]},
        },
    ),
}


def family_of(config: Any) -> str:
    for name, family in FAMILIES.items():
        if type(config) is family.model.Config:
            return name
    raise InvarianceError(
        f"The model is a {type(config).__qualname__}, and only torchtitan's own Llama 3 and Qwen3 "
        f"are known to equal a transformers model. Use one of those, {_REMEDY}"
    )


def settings_of(config: Any, family: str) -> dict[str, Any]:
    """Those of the transformers model that computes the same. Refuses a config that has none."""
    _check_modules(config, FAMILIES[family].modules)
    attention = config.first_attention
    for field in ("n_heads", "n_kv_heads", "head_dim", "rope"):
        _common(config, GQAttention, field)
    if family == "qwen3":
        for name, node, *_ in config.traverse(GQAttention.Config):
            if node.qk_norm is None:
                raise InvarianceError(f"{name}.qk_norm is None, but Qwen3 has one. Set it.")
    settings = {
        "model_type": family,
        "vocab_size": config.vocab_size,
        "hidden_size": config.dim,
        "num_hidden_layers": len(config.layers),
        "num_attention_heads": attention.n_heads,
        "num_key_value_heads": attention.n_kv_heads or attention.n_heads,
        "head_dim": attention.head_dim or config.dim // attention.n_heads,
        "intermediate_size": _common(config, FeedForward, "w1.out_features"),
        "rms_norm_eps": _common(config, RMSNorm, "eps"),
        "tie_word_embeddings": config.enable_weight_tying,
        "max_position_embeddings": attention.rope.max_seq_len,
        "rope_parameters": _rope_parameters(attention.rope),
        "hidden_act": "silu",
        "use_sliding_window": False if family == "qwen3" else None,
    }
    if any(layer.moe is not None for layer in config.layers):
        settings |= {
            "model_type": "qwen3_moe",
            "mlp_only_layers": [n for n, layer in enumerate(config.layers) if layer.moe is None],
            "num_experts": _common(config, GroupedExperts, "num_experts"),
            "moe_intermediate_size": _common(config, GroupedExperts, "hidden_dim"),
            "num_experts_per_tok": _common(config, TokenChoiceTopKRouter, "top_k"),
            "norm_topk_prob": _common(config, TokenChoiceTopKRouter, "route_norm"),
        }
    return {name: value for name, value in settings.items() if value is not None}


def _rope_parameters(rope: Any) -> dict[str, Any]:
    scaling: dict[str, Any] = {"rope_type": "default"}
    if rope.scaling == "llama":
        same = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        scaling = {name: getattr(rope, name) for name in same}
        scaling |= {"rope_type": "llama3", "factor": float(rope.scaling_factor)}
    elif rope.scaling == "yarn" and rope.rope_factor > 1:
        scaling = {name: getattr(rope, name) for name in ("beta_fast", "beta_slow", "truncate")}
        scaling |= {
            "rope_type": "yarn",
            "factor": float(rope.rope_factor),
            "original_max_position_embeddings": rope.original_seq_len,
            "attention_factor": 1.0,  # torchtitan's only turns
        }
    return scaling | {"rope_theta": float(rope.theta)}


def _check_modules(config: Any, accepted: dict[Any, dict[str, Any]]) -> None:
    by_config = {module.Config: allowed for module, allowed in accepted.items()}
    for name, node, parent, _ in config.traverse(Configurable.Config, recurse=True):
        if parent is None:
            continue
        if type(node) not in by_config:
            raise InvarianceError(
                f"{name} is a {type(node).__qualname__}, which is not known to compute what "
                f"transformers does. Leave out the converter or override that made it, {_REMEDY}"
            )
        for field in fields(node):
            allowed = (by_config[type(node)] | _free("param_init")).get(field.name, [None])
            if allowed is not _ANY and (value := getattr(node, field.name)) not in allowed:
                raise InvarianceError(
                    f"{name}.{field.name} is {value!r}, which the transformers model can't follow. "
                    f"Set it to {' or '.join(map(repr, allowed))}, {_REMEDY}"
                )


def _common(config: Any, module: Any, field: str) -> Any:
    """What all such modules have there. None if there is no such module."""
    found = [(name, attrgetter(field)(node)) for name, node, *_ in config.traverse(module.Config)]
    for name, value in found:
        if value != found[0][1]:
            raise InvarianceError(
                f"{name}.{field} is {value!r} and {found[0][0]}.{field} is {found[0][1]!r}, but "
                f"transformers has one setting for both. Make them equal, {_REMEDY}"
            )
    return found[0][1] if found else None
