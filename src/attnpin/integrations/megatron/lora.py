"""LoRA on Megatron's shards, with the arithmetic of PEFT's, which is what an engine applies."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.megatron import class_name
from attnpin.integrations.megatron.pin import model_in

_PROJECTIONS = {
    "linear_qkv": "self_attention",
    "linear_proj": "self_attention",
    "linear_fc1": "mlp",
    "linear_fc2": "mlp",
}


def add_lora(
    model: nn.Module,
    r: int,
    alpha: float | None = None,
    targets: Collection[str] = (*_PROJECTIONS,),
) -> None:
    """Freeze a `GPTModel`, and give its projections adapters. Experts get none.

    Call it before the model is given to DDP. `update_weights` sends the adapters unmerged.

    Args:
        r: their rank.
        alpha: their result is scaled by `alpha / r`, which is 1 by default.
        targets: some of `linear_qkv`, `linear_proj`, `linear_fc1` and `linear_fc2`.
    """
    root = model_in(model)
    if type(r) is not int or r < 1:
        raise ValueError(f"r is {r!r}; it must be a positive integer.")
    if not targets or not set(targets) <= _PROJECTIONS.keys():
        raise ValueError(f"targets is {targets!r}. List some of {', '.join(_PROJECTIONS)}.")
    if any(isinstance(module, LoRA) for module in root.modules()):
        raise ValueError("The model has adapters already, and takes only one set.")
    if any(hasattr(weight, "main_grad") for weight in root.parameters()):
        raise ValueError("DDP has laid out this model's gradients already. Call add_lora first.")
    places = [
        (parent, name)
        for layer in root.decoder.layers
        for name, part in _PROJECTIONS.items()
        if name in targets and hasattr(parent := getattr(layer, part), name)
    ]
    scale = 1.0 if alpha is None else alpha / r
    made = [LoRA(getattr(parent, name), r, scale, name == "linear_fc1") for parent, name in places]
    root.requires_grad_(False)
    for (parent, name), layer in zip(places, made, strict=True):
        setattr(parent, name, layer)
    if root.pre_process:
        root.embedding.register_forward_hook(_needing_gradient)


def _needing_gradient(module: nn.Module, args: Any, output: Tensor) -> None:
    """Megatron's recomputation gives no gradient to a layer whose input needs none."""
    if torch.is_grad_enabled():
        output.requires_grad_()


class LoRA(nn.Module):
    """The factor on the side where the layer is split is split alike. Every rank has the other."""

    def __init__(self, base_layer: Any, r: int, scale: float, is_gated: bool) -> None:
        super().__init__()
        self.base_layer, self.r, self.scale, self.is_gated = base_layer, r, scale, is_gated
        inputs, outputs, weight = base_layer.input_size, base_layer.output_size, base_layer.weight
        like = {"device": weight.device, "dtype": weight.dtype}
        kind: Any = type(base_layer)
        split = partial(kind, config=base_layer.config, bias=False, tp_group=base_layer.tp_group)
        if class_name(kind) == "RowParallelLinear":
            as_torchs = partial(nn.init.uniform_, a=-1 / math.sqrt(inputs), b=1 / math.sqrt(inputs))
            options = {"init_method": as_torchs, "input_is_parallel": True, "skip_bias_add": True}
            self.lora_A = split(inputs, r, **options).to(**like)
            self.lora_B = whole = nn.Linear(r, outputs, bias=False).to(**like)
        else:
            self.lora_A = whole = nn.Linear(inputs, r, bias=False).to(**like)
            self.lora_B = split(r, outputs, init_method=nn.init.zeros_, stride=1 + is_gated)
        nn.init.zeros_(self.lora_B.to(**like).weight)
        vars(whole.weight)["sequence_parallel"] = base_layer.sequence_parallel

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        out, bias = self.base_layer(x)
        for factor in (self.lora_A, self.lora_B):
            x = factor(x) if isinstance(factor, nn.Linear) else factor(x)[0]
        return out + x * self.scale, bias

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        """The base layer is stored under the keys that it has without an adapter."""
        from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
        from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
        from megatron.core.transformer.utils import sharded_state_dict_default

        found: dict[str, Any] = {}
        tp = self.base_layer.tp_group
        for name, child in self.named_children():
            inner = f"{prefix}{name}."
            found |= sharded_state_dict_default(child, inner, sharded_offsets, metadata, tp)
            if self.is_gated and name != "lora_A":
                singly = (metadata or {}).get("singleton_local_shards", False)
                key = f"{inner}weight"
                found[key] = apply_swiglu_sharded_factory(found[key], sharded_offsets, singly)
        base = f"{prefix}base_layer."
        replace_prefix_for_sharding({k: x for k, x in found.items() if base in k}, base, prefix)
        return found
