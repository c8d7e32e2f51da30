"""Megatron's two linear layers, on its own shards. No sum of the forward pass crosses ranks.

K inputs and N outputs.
"""

from typing import Any

import torch
from torch import Tensor

from attnpin.distributed.groups import Group, summed
from attnpin.integrations.megatron.layers.stand_in import (
    StandIn,
    group_of,
    joined,
    replicated,
    unwatched,
)
from attnpin.invariance.refusals import Refusal
from attnpin.ops.products import column_sum, linear, weight_gradient


class Column(StandIn):
    @unwatched
    def compute(
        self,
        input_: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        layer, group = self.module, group_of(self.module.tp_group)
        if output_dtype is not None:
            raise Refusal(f"is asked for {output_dtype} results, unlike a sampler's. Cast them.")
        weight = layer.weight if weight is None else weight
        bias, left = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)
        if group is None:
            return linear(input_, weight, bias), left
        # Each rank has its own rows for an expert, as it has its own part of a sequence.
        split = layer.sequence_parallel or layer.is_expert
        out = _ByOutputs.apply(input_, weight, bias, group, split, layer.allreduce_dgrad)
        gathers = layer.gather_output if runtime_gather_output is None else runtime_gather_output
        return replicated(group, out, -1) if gathers else out, left


class Row(StandIn):
    @unwatched
    def compute(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        from megatron.core.tensor_parallel import scatter_to_tensor_model_parallel_region as scatter

        layer, group = self.module, group_of(self.module.tp_group)
        if group is None:
            out = linear(input_, layer.weight)
        else:
            x = input_ if layer.input_is_parallel else scatter(input_, layer.tp_group)
            out = _ByInputs.apply(
                x, layer.weight, group, layer.sequence_parallel or layer.is_expert
            )
        if layer.skip_bias_add or layer.bias is None:
            return out, layer.bias
        return out + layer.bias, None


class _ByOutputs(torch.autograd.Function):
    """A sequence that is `split` is gathered again for the gradient, and not kept."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight_NK: Tensor,
        bias: Tensor | None,
        group: Group,
        split: bool,
        adds: bool,
    ) -> Tensor:
        ctx.settings = group, split, adds
        ctx.save_for_backward(x if weight_NK.requires_grad else None, weight_NK)
        return linear(joined(group, x, 0) if split else x, weight_NK, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight_NK), (group, split, adds) = ctx.saved_tensors, ctx.settings
        needs, dx, dweight = ctx.needs_input_grad, None, None
        if needs[0]:
            dx = linear(grad, weight_NK.t())
            if split:
                sizes = group.balanced(len(dx))
                shares = group.all_to_all(dx, sizes, sizes)
                dx = shares.unflatten(0, (group.size, sizes[0])).sum(0)
            elif adds:
                dx = summed(dx, [group])
        if needs[1]:
            dweight = _outer(grad, joined(group, x, 0) if split else x)
        return dx, dweight, column_sum(grad) if needs[2] else None, None, None, None


class _ByInputs(torch.autograd.Function):
    """Megatron adds the ranks' partial sums. Here they trade inputs for rows, and each borrows the
    whole weight for its own rows. The gradients need only the shard, so only that is kept.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_NK: Tensor, group: Group, split: bool) -> Tensor:
        ctx.settings = group, split
        ctx.save_for_backward(x if weight_NK.requires_grad else None, weight_NK)
        sizes = group.balanced(len(x))
        own = group.exchange(x, (0, sizes), (x.ndim - 1, [x.shape[-1]] * group.size))
        out = linear(own, joined(group, weight_NK, 1))
        return out if split else joined(group, out, 0, sizes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight_NK), (group, split) = ctx.saved_tensors, ctx.settings
        grad, needs = joined(group, grad, 0) if split else grad, ctx.needs_input_grad
        dx = linear(grad, weight_NK.t()) if needs[0] else None
        return dx, _outer(grad, x) if needs[1] else None, None, None


def _outer(grad: Tensor, x: Tensor) -> Tensor:
    return weight_gradient(grad.flatten(0, -2), x.flatten(0, -2))
