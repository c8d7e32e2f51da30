"""Where each tensor of a transformers Llama, Qwen or Qwen-MoE lies in a `GPTModel`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnpin.compat.megatron import class_name
from attnpin.distributed.groups import Group
from attnpin.integrations.megatron.layers.stand_in import group_of, joined
from attnpin.integrations.megatron.lora import LoRA
from attnpin.integrations.megatron.pin import real_vocabulary

ADAPTER = "default"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INV_FREQ = "model.rotary_emb.inv_freq"

# Within a layer, each of Megatron's modules that is one of transformers'.
_ALIKE = {
    "input_layernorm": "input_layernorm",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc2": "mlp.down_proj",
    "mlp.router": "mlp.gate",
}
# The dimension along which each kind of layer is split.
_SPLIT = {"ColumnParallelLinear": 0, "VocabParallelEmbedding": 0, "RowParallelLinear": 1}


class Held(NamedTuple):
    """A rank's part of one tensor."""

    weights: list[Tensor]  # one, or those of its experts
    tp: Group | None
    dim: int  # along which `tp` splits each
    rows: Tensor | None  # which of them the tensor is, once the ranks' are joined; or all
    ep: Any = None  # the process group that deals out experts, for a stack of them

    @property
    def shape(self) -> list[int]:
        shape = list(self.weights[0].shape)
        shape[self.dim] *= 1 if self.tp is None else self.tp.size
        shape[0] = shape[0] if self.rows is None else len(self.rows)
        return shape if self.ep is None else [len(self.weights) * self.ep.size(), *shape]

    @torch.no_grad()
    def whole(self) -> Tensor:
        """All ranks of its stage must ask."""
        stack = self.weights[0].detach()[None] if self.ep is None else torch.stack(self.weights)
        if self.tp is not None:
            stack = joined(self.tp, stack, 1 + self.dim)
        if self.rows is not None:
            stack = stack[:, self.rows]
        if (ep := group_of(self.ep)) is not None:
            stack = joined(ep, stack, 0)
        return stack[0] if self.ep is None else stack

    @torch.no_grad()
    def fill(self, whole: Tensor) -> None:
        stack = whole[None] if self.ep is None else whole.chunk(self.ep.size())[self.ep.rank()]
        rank, ranks = (0, 1) if self.tp is None else (self.tp.rank, self.tp.size)
        for weight, given in zip(self.weights, stack, strict=True):
            if self.rows is None:
                weight.copy_(given.chunk(ranks, self.dim)[rank])
            else:
                own = self.rows // len(weight) == rank
                weight[self.rows[own] % len(weight)] = given[own].to(weight)


Named = Iterator[tuple[str, Held]]


def held_by(model: Any) -> dict[str, Held]:
    """All of one stage's weights. A tied head is listed where it is a copy of its own."""
    found = dict(_of_model(model))
    listed = {id(x) for held in found.values() for x in held.weights}
    for name in (name for name, x in model.named_parameters() if id(x) not in listed):
        raise ValueError(
            f"The model's {name} has no place in a transformers model. For adapters that an "
            "engine can apply, use attnpin.integrations.megatron.add_lora."
        )
    return found


def stated_by(config: Any) -> dict[str, Any]:
    """What Megatron's config says of the transformers model's, beyond the weights' shapes."""
    stated = {
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_query_groups,
        "head_dim": config.kv_channels,
        "rms_norm_eps": config.layernorm_epsilon,
        "hidden_act": "silu",
        "sliding_window": None,
    }
    if config.num_moe_experts:
        stated["num_experts_per_tok"] = config.moe_router_topk
        stated["norm_topk_prob"] = not config.moe_router_pre_softmax
    return stated


def _of_model(model: Any) -> Named:
    real = torch.arange(real_vocabulary(model))
    if model.pre_process:
        yield from _of("model.embed_tokens", model.embedding.word_embeddings, real)
    for layer in model.decoder.layers:
        for name, held in _of_layer(layer):
            yield f"model.layers.{layer.layer_number - 1}.{name}", held
    if model.post_process:
        yield from _of("model.norm", model.decoder.final_layernorm)
        yield from _of("lm_head", model.output_layer, real)


def _of_layer(layer: Any) -> Named:
    config, modules = layer.config, dict(layer.named_modules())
    for ours, theirs in _ALIKE.items():
        if ours in modules:
            yield from _of(theirs, modules[ours])
    groups, width = config.num_query_groups, config.kv_channels
    each = config.num_attention_heads // groups
    rows = torch.arange(groups * (each + 2) * width).view(groups, each + 2, width)
    for name, own in zip("qkv", rows.split([each, 1, 1], 1), strict=True):
        yield from _of(f"self_attn.{name}_proj", layer.self_attention.linear_qkv, own.flatten())
    if "mlp.experts" in modules:
        yield from _of_experts(layer.mlp.experts, config.moe_ffn_hidden_size)
    else:
        halves = _gate_and_up(config.ffn_hidden_size, layer.mlp.tp_group)
        for name, own in zip(("gate", "up"), halves, strict=True):
            yield from _of(f"mlp.{name}_proj", layer.mlp.linear_fc1, own)


def _of_experts(experts: Any, width: int) -> Named:
    tp, both = group_of(experts.tp_group), _gate_and_up(width, experts.tp_group).flatten()
    for dim, (name, rows) in enumerate((("gate_up_proj", both), ("down_proj", None))):
        layers = [getattr(expert, f"linear_fc{dim + 1}") for expert in experts.local_experts]
        weights = [x for layer in layers for x in layer.parameters(recurse=False)]
        yield f"mlp.experts.{name}", Held(weights, tp, dim, rows, experts.ep_group)


def _gate_and_up(width: int, tp: Any) -> Tensor:
    """Each rank holds its rows of the gate, and then its rows of the other."""
    return torch.arange(2 * width).view(tp.size(), 2, -1).transpose(0, 1).flatten(1)


def _of(name: str, module: nn.Module, rows: Tensor | None = None) -> Named:
    if isinstance(module, LoRA):
        yield from _of(name, module.base_layer, rows)
        yield from _of(f"{name}.lora_A.{ADAPTER}", module.lora_A)
        yield from _of(f"{name}.lora_B.{ADAPTER}", module.lora_B, rows)
    dim = _SPLIT.get(class_name(type(module)) or "")
    for key, weight in module.named_parameters(recurse=False):
        tp = None if dim is None else group_of(module.tp_group)
        yield f"{name}.{key}", Held([weight], tp, dim or 0, rows)
