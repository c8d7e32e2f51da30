"""A mixture of experts whose arithmetic is the same for one token as for a thousand.

T tokens, C choices per token, X experts, R = T * C rows.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from attnpin.compat import transformers as internals
from attnpin.compat.torch import DisableTorchFunction
from attnpin.ops.products import grouped_matmul
from attnpin.ops.tables import embedding

NAME = "attnpin"


def register() -> str:
    if NAME not in ExpertsInterface():
        ExpertsInterface.register(NAME, mix_experts)
    return NAME


def mix_experts(experts: Any, hidden_TD: Tensor, chosen_TC: Tensor, weights_TC: Tensor) -> Tensor:
    """What transformers' `ExpertsInterface` calls. A choice past the last expert costs nothing."""
    tokens, choices = chosen_TC.shape
    expert_R, order_R = chosen_TC.flatten().sort(stable=True)
    every_X = torch.arange(experts.down_proj.shape[0], device=expert_R.device)
    ends_X = torch.searchsorted(expert_R, every_X, right=True).int()
    # Copy, then permute: gathering a row twice would add its gradients in no fixed order.
    rows = _permuted(hidden_TD[:, None].expand(-1, choices, -1).flatten(0, 1), order_R)
    if experts.has_gate:
        rows = internals.apply_gate(
            experts, _project(experts, "gate_up_proj", rows, expert_R, ends_X)
        )
    else:
        rows = experts.act_fn(_project(experts, "up_proj", rows, expert_R, ends_X))
    rows = _project(experts, "down_proj", rows, expert_R, ends_X)
    if getattr(experts, "has_post_expert_norm", False):
        rows = internals.apply_post_expert_norm(experts, rows, expert_R)
    rows_TCD = _permuted(rows, order_R.argsort()).view(tokens, choices, rows.shape[-1])
    return add_choices(rows_TCD, weights_TC).to(hidden_TD.dtype)


def add_choices(rows_TCD: Tensor, weights_TC: Tensor) -> Tensor:
    """In float32, one choice after another: `sum` may pick its order by the number of tokens."""
    first, *others = (rows_TCD.float() * weights_TC.float()[..., None]).unbind(1)
    for other in others:
        first = first + other
    return first


def _permuted(rows: Tensor, order_R: Tensor) -> Tensor:
    with DisableTorchFunction():  # no row comes twice, so torch's own gradient repeats
        return rows.index_select(0, order_R)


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
