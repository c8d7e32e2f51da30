"""Looking up rows of a trainable table, with a gradient that is the same on every run."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnpin.kernels.operator import operator
from attnpin.ops import devices

# On CUDA, torch adds with atomics if a table has fewer than four rows for each multiprocessor.
# Inductor does for any table.
_SMALL = 2048


def _sum_by_row(grad: Tensor, indices: Tensor, rows: int, padding_idx: int) -> Tensor:
    if rows > _SMALL:
        return torch.ops.aten.embedding_dense_backward(grad, indices, rows, padding_idx, False)
    sorted_R, order_R = indices.flatten().sort(stable=True)
    every_X = torch.arange(rows, dtype=indices.dtype, device=indices.device)
    ends_X = torch.searchsorted(sorted_R, every_X, right=True, out_int32=True)
    grad_RN = grad.reshape(len(order_R), grad.shape[-1]).index_select(0, order_R)
    ones_R1 = grad.new_ones(len(order_R), 1)
    sums_XN1 = devices.primitives(grad).grouped_outer(grad_RN, ones_R1, ends_X)
    if padding_idx >= 0:
        sums_XN1[padding_idx].zero_()
    return sums_XN1.squeeze(2)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    table, indices, ctx.padding_idx = inputs
    ctx.rows = table.shape[0]
    ctx.save_for_backward(indices)


_gradient = operator(
    "look_up_backward(Tensor grad, Tensor indices, SymInt rows, int padding_idx) -> Tensor",
    _sum_by_row,
    lambda grad, indices, rows, padding_idx: grad.new_empty((rows, grad.shape[-1])),
)
_look_up = operator(
    "look_up(Tensor table, Tensor indices, int padding_idx) -> Tensor",
    # Not a view, which autograd would forbid writing to.
    lambda table, indices, padding_idx: functional.embedding(indices, table).detach(),
    lambda table, indices, padding_idx: table.new_empty((*indices.shape, table.shape[1])),
    _save,
    lambda ctx, grad: (_gradient(grad, *ctx.saved_tensors, ctx.rows, ctx.padding_idx), None, None),
)


def _has_atomics(table: Tensor) -> bool:
    return table.is_cuda


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """As `torch.nn.functional.embedding`, which it leaves the rarer options to."""
    trained = torch.is_grad_enabled() and weight.requires_grad and weight.dtype in devices.FLOATS
    usual = max_norm is None and not scale_grad_by_freq and not sparse
    plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.ndim == 2
    if not (_has_atomics(weight) and trained and usual and plain):
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        return functional.embedding(input, weight, *options)
    return _look_up(weight, input, -1 if padding_idx is None else padding_idx % weight.shape[0])
