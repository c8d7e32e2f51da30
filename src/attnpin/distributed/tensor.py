"""Tensor parallelism. Every linear layer is split by its outputs, so each sum stays on one rank."""

from typing import Any

import torch
from torch import Tensor

from attnpin.distributed.groups import Group, Sizes
from attnpin.distributed.hooks import Call, Steps
from attnpin.ops import devices


def gathering_input(group: Group, sizes: Sizes, call: Call) -> Steps:
    call.input = group.gather(call.input, -1, sizes)
    yield


def gathering_output(group: Group, sizes: Sizes, last: bool, call: Call) -> Steps:
    yield
    call.output = group.gather(call.output, -1, sizes, last)


def sharing_heads(group: Group, sizes: Sizes, heads: int, call: Call) -> Steps:
    """For keys or values with fewer heads than ranks: each rank gets the one that it attends to."""
    yield
    every = group.gather(call.output, -1, sizes).chunk(heads, -1)
    call.output = every[group.rank * heads // group.size].contiguous()


def looking_up(group: Group, sizes: Sizes, call: Call) -> Steps:
    """For an embedding whose rows are split."""
    table, ids, start, rows = call.module, call.input, group.start(sizes), sizes[group.rank]
    held = (ids >= start) & (ids < start + rows)
    # An id outside the vocabulary must fail, and on every rank.
    elsewhere = torch.where((ids < 0) | (ids >= sum(sizes)), rows, 0).to(ids.dtype)
    call.input = torch.where(held, ids - start, elsewhere)
    padding = table.padding_idx
    holds_padding = padding is not None and start <= padding < start + rows
    table.padding_idx = padding - start if holds_padding else None
    try:
        yield
    finally:
        table.padding_idx = padding
    call.output = group.overlay(call.output.masked_fill(~held[..., None], 0))


def completing_input(group: Group, dim: int, outputs: Sizes, call: Call) -> Steps:
    """For a layer split along its weight's `dim`, whose input's gradient would cross ranks."""
    x = call.input
    call.input = x.detach()
    yield
    if x.requires_grad:
        weight_NK = call.module.weight.detach().movedim(dim, 0)
        call.output = _CompleteInput.apply(call.output, x, weight_NK, group, outputs)


class _CompleteInput(torch.autograd.Function):
    """The ranks trade the weight's rows for its columns, so that each sum stays on one of them."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, x: Tensor, weight_NK: Tensor, group: Group, outputs: Sizes
    ) -> Tensor:
        ctx.save_for_backward(weight_NK)
        ctx.settings = group, outputs
        return out.clone()  # a view made here could not be written to

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight_NK,), (group, outputs) = ctx.saved_tensors, ctx.settings
        inputs = group.balanced(weight_NK.shape[1])
        weight_NK = group.exchange(weight_NK.to(grad.dtype), (1, inputs), (0, outputs))
        own = devices.primitives(grad).linear(group.gather(grad, -1, outputs), weight_NK.t(), None)
        return grad, group.gather(own, -1, inputs), None, None, None
