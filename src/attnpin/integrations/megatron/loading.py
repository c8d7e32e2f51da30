"""A `GPTModel` from a transformers model."""

from typing import Any

import torch
from torch import nn

from attnpin.integrations.megatron.names import ADAPTER, held_by, stated_by
from attnpin.integrations.megatron.pin import model_in
from attnpin.integrations.megatron.spec import invariant_spec

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
_ROTARY = ("default", "llama3")  # whose frequencies say it all


def from_transformers(source: Any, *, vp_stage: int | None = None, **settings: Any) -> Any:
    """This rank's part of a Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE, as a `GPTModel` to pin.

    Args:
        source: the loaded transformers model, whose dtype is kept.
        vp_stage: which of this rank's stages to build, in an interleaved pipeline.
        settings: for `TransformerConfig`. The mesh's sizes are those of `parallel_state`.
    """
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

    _check_family(source)
    theirs, rotary = source.config, source.config.rope_parameters
    config = TransformerConfig(**_sizes_of(source) | _mesh() | settings)
    stage = {"ignore_virtual": False, "vp_stage": vp_stage}
    model = GPTModel(
        config,
        invariant_spec(config, vocab_size=theirs.vocab_size, vp_stage=vp_stage),
        theirs.vocab_size + -theirs.vocab_size % config.tensor_model_parallel_size,
        theirs.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(**stage),
        post_process=parallel_state.is_pipeline_last_stage(**stage),
        share_embeddings_and_output_weights=_is_tied(source),
        position_embedding_type="rope",
        rotary_base=rotary["rope_theta"],
        vp_stage=vp_stage,
    )
    load_transformers(model, source)
    return model if config.use_cpu_initialization else model.cuda()


def load_transformers(model: nn.Module, source: Any) -> None:
    """Copy a transformers model's weights and rotary frequencies into this rank's `GPTModel`.

    Adapters are left alone. If this raises, nothing has changed.
    """
    root = model_in(model)
    _check_family(source)
    held = {name: x for name, x in held_by(root).items() if f".{ADAPTER}." not in name}
    layers = tuple(f"model.layers.{layer.layer_number - 1}." for layer in root.decoder.layers)
    given = {k: x for k, x in source.state_dict().items() if k in held or k.startswith(layers)}
    ours = stated_by(root.config) | {"tied": root.share_embeddings_and_output_weights}
    theirs = {name: getattr(source.config, name, x) for name, x in ours.items()}
    ours |= {name: x.shape for name, x in held.items()}
    theirs |= {name: list(x.shape) for name, x in given.items()} | {"tied": _is_tied(source)}
    for name in ours | theirs:
        if (one := theirs.get(name, "absent")) != (other := ours.get(name, "absent")):
            raise ValueError(
                f"{name} is {one} in the transformers model, and {other} in Megatron's, so the two "
                "would compute other things. Nothing was loaded."
            )
    for name, part in held.items():
        part.fill(given[name])
    rotary = root.rotary_pos_emb
    rotary.inv_freq = source.model.rotary_emb.inv_freq.to(rotary.inv_freq, copy=True)


def _check_family(source: Any) -> None:
    config: Any = getattr(source, "config", None)
    if getattr(config, "model_type", None) not in _FAMILIES or "lm_head" not in source._modules:
        raise ValueError(
            f"source is a {type(source).__name__}. Pass a bare causal model of one of these types: "
            f"{', '.join(_FAMILIES)}."
        )
    if (kind := config.rope_parameters["rope_type"]) not in _ROTARY:
        raise ValueError(f"The model's rope_type is {kind!r}; it must be one of {_ROTARY}.")


def _is_tied(source: Any) -> bool:
    return source.lm_head.weight is source.model.embed_tokens.weight


def _sizes_of(source: Any) -> dict[str, Any]:
    config, attention = source.config, source.model.layers[0].self_attn
    found = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": attention.head_dim,
        "layernorm_epsilon": config.rms_norm_eps,
        "add_qkv_bias": attention.q_proj.bias is not None,
        "qk_layernorm": hasattr(attention, "q_norm"),
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": source.dtype,
        "pipeline_dtype": source.dtype,
        "bf16": source.dtype == torch.bfloat16,
        "fp16": source.dtype == torch.float16,
        "use_cpu_initialization": not torch.cuda.is_available(),
    }
    sparse = [int(hasattr(layer.mlp, "experts")) for layer in source.model.layers]
    if not any(sparse):
        return found
    return found | {
        "num_moe_experts": config.num_experts,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_layer_freq": 1 if all(sparse) else sparse,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not config.norm_topk_prob,
        "moe_token_dispatcher_type": "alltoall",
    }


def _mesh() -> dict[str, Any]:
    from megatron.core import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        raise ValueError("Megatron has no mesh. Call parallel_state.initialize_model_parallel.")
    kinds = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "context")
    return {
        f"{kind}_parallel_size": getattr(parallel_state, f"get_{kind}_parallel_world_size")()
        for kind in (*kinds, "expert_model", "expert_tensor")
    }
