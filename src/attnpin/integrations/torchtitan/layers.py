"""The layers in which torchtitan's arithmetic differs from transformers'. A pin does the rest.

B batch, L length, N heads, H a head's width, T tokens, C choices for each, X experts, R = T * C.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchtitan.models.common.moe import GroupedExperts, MoE
from torchtitan.protocols.module import Module
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from attnpin.compat.torch import DisableTorchFunction
from attnpin.ops import routing
from attnpin.ops.activations import gated
from attnpin.ops.products import grouped_matmul
from attnpin.ops.rotary import rotate


class Rotary(Module):
    """Turns the halves of a head, rounding as transformers does.

    Llama 3 keeps each pair side by side. Moving them apart here gives the queries and keys that
    transformers gets from its reordered weights, and so the same order of terms in their product.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        head_dim: int
        interleaved: bool
        rope_parameters: dict  # transformers'

    frequencies: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("frequencies", torch.empty(0), persistent=False)
        self.init_states()

    def init_states(self, *, buffer_device: torch.device | None = None) -> None:
        device = buffer_device or self.frequencies.device
        self.frequencies = frequencies_of(self.config).to(device)

    def forward(self, q_BLNH: Tensor, k_BLNH: Tensor, positions_BL: Tensor) -> tuple[Tensor, ...]:
        with DisableTorchFunction():
            both = [q_BLNH, k_BLNH]
            if self.config.interleaved:
                both = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in both]
            angles = positions_BL[..., None].float() * self.frequencies.float()
            tables = (x.to(q_BLNH.dtype) for x in (angles.cos(), angles.sin()))
            by_head = (x.transpose(1, 2) for x in both)
            turned = rotate(*by_head, *tables, q_BLNH.shape[-1], False, q_BLNH.dtype)
            return tuple(x.transpose(1, 2) for x in turned)


def frequencies_of(config: Rotary.Config) -> Tensor:
    """By transformers' own code, and on a CPU, as for a model that it loads."""
    scaling = config.rope_parameters
    longest = scaling.get("factor", 1) * scaling.get("original_max_position_embeddings", 1)
    theirs = LlamaConfig(
        head_dim=config.head_dim,
        rope_parameters=dict(scaling),
        max_position_embeddings=int(longest),  # it warns of any other, and reads none
    )
    with torch.device("cpu"):
        return LlamaRotaryEmbedding(theirs).inv_freq


class Mixture(MoE):
    """Routes, and adds up a token's results, as a pinned Qwen3-MoE does."""

    @dataclass(kw_only=True, slots=True)
    class Config(MoE.Config):
        pass

    def forward(self, x_BLD: Tensor) -> Tensor:
        router, x_TD = self.router, x_BLD.flatten(0, 1)
        logits_TX = router.gate(x_TD)
        with DisableTorchFunction():
            weights_TC, chosen_TC = routing.route(
                logits_TX, router.top_k, router.route_norm, logits_TX.dtype
            )
            places_TC, ends_X = routing.sort_choices(chosen_TC, logits_TX.shape[1])
            rows_RD = routing.spread(x_TD, places_TC)
        rows_RD = self.routed_experts.inner_experts(rows_RD, ends_X)
        with DisableTorchFunction():
            return routing.combine(rows_RD, places_TC, weights_TC, x_BLD.dtype).view(x_BLD.shape)


class Experts(GroupedExperts):
    """In the weights' dtype, where torchtitan's always compute in bfloat16."""

    @dataclass(kw_only=True, slots=True)
    class Config(GroupedExperts.Config):
        pass

    def forward(self, rows_RD: Tensor, ends_X: Tensor) -> Tensor:
        with DisableTorchFunction():
            gate, up = (grouped_matmul(rows_RD, w.mT, ends_X) for w in (self.w1_EFD, self.w3_EFD))
            return grouped_matmul(gated(gate, up, "silu"), self.w2_EDF.mT, ends_X)
