"""A mixture of experts whose arithmetic is the same for one token as for a thousand.

T tokens, C choices per token, X experts, R = T * C rows.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from attnpin.compat import transformers as internals
from attnpin.compat.torch import DisableTorchFunction
from attnpin.hf import fusion
from attnpin.kernels.context import context
from attnpin.ops import routing
from attnpin.ops.products import grouped_matmul
from attnpin.ops.sums import OPEN
from attnpin.ops.tables import embedding
from attnpin.records.threads import Setting

NAME = "attnpin"


def register() -> str:
    if NAME not in ExpertsInterface():
        ExpertsInterface.register(NAME, mix_experts)
    return NAME


def mix_experts(experts: Any, hidden_TD: Tensor, chosen_TC: Tensor, weights_TC: Tensor) -> Tensor:
    """What transformers' `ExpertsInterface` calls. A choice past the last expert costs nothing."""
    with DisableTorchFunction():
        places_TC, ends_X = routing.sort_choices(chosen_TC, experts.down_proj.shape[0])
        rows = routing.spread(hidden_TD, places_TC)
        tokens = context.rows.sorted_by(places_TC) if OPEN and context.rows else None
    if OPEN and not torch.compiler.is_compiling():
        with Setting(context, rows=tokens):
            rows = _run_experts(experts, rows, ends_X)
    else:
        rows = _run_experts(experts, rows, ends_X)
    with DisableTorchFunction():
        return routing.combine(rows, places_TC, weights_TC, hidden_TD.dtype)


def _run_experts(experts: Any, rows: Tensor, ends_X: Tensor) -> Tensor:
    has_norm = getattr(experts, "has_post_expert_norm", False)
    expert_R: Any = None
    if experts.has_bias or has_norm:
        every_R = torch.arange(rows.shape[0], device=rows.device, dtype=ends_X.dtype)
        expert_R = torch.searchsorted(ends_X, every_R, right=True)
    if experts.has_gate:
        rows = fusion.apply_gate(experts, _project(experts, "gate_up_proj", rows, expert_R, ends_X))
    else:
        rows = experts.act_fn(_project(experts, "up_proj", rows, expert_R, ends_X))
    rows = _project(experts, "down_proj", rows, expert_R, ends_X)
    return internals.apply_post_expert_norm(experts, rows, expert_R) if has_norm else rows


def add_choices(rows_TCD: Tensor, weights_TC: Tensor) -> Tensor:
    """In float32, as `mix_experts` does, for rows that are in their tokens' order."""
    places_TC = torch.arange(weights_TC.numel(), device=rows_TCD.device).view(weights_TC.shape)
    return routing.combine(rows_TCD.flatten(0, 1), places_TC, weights_TC, torch.float32)


def _project(experts: Any, name: str, rows: Tensor, expert_R: Tensor, ends_X: Tensor) -> Tensor:
    weight = getattr(experts, name)
    with DisableTorchFunction():
        weight_XKN = weight if experts.is_transposed else weight.transpose(1, 2)
        rows = grouped_matmul(rows.to(weight.dtype), weight_XKN, ends_X)
        if not experts.has_bias:
            return rows
        # Unlike indexing, this adds up its gradient in a fixed order.
        bias = embedding(expert_R.clamp(max=len(weight) - 1), getattr(experts, f"{name}_bias"))
    return rows + bias
