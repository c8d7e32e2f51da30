"""Looking up rows of a trainable table, with a gradient that is the same on every run."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnpin.kernels.context import context
from attnpin.kernels.operator import operator
from attnpin.ops import devices, sums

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
    ctx.length = table.shape[0]
    ctx.save_for_backward(indices)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    if (target := sums.for_rows(ctx, 0, indices.shape, as_it_is=True)) is None:
        return _gradient(grad, indices, ctx.length, ctx.padding_idx), None, None
    target.add_rows(grad.masked_fill((indices == ctx.padding_idx)[..., None], 0), None, indices)
    return None, None, None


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
    _backward,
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
    usual = max_norm is None and not scale_grad_by_freq and not sparse
    plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.ndim == 2
    if not ((sums.OPEN or _has_atomics(weight)) and _is_trained(weight) and usual and plain):
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        return functional.embedding(input, weight, *options)
    rows = context.rows
    if rows is not None and input.shape == (1, *rows.places.shape[1:]):
        # Positions that the batch shares, whose gradients would be added as floats.
        input = input.expand(rows.places.shape) if input.ndim == 2 else input
    return _look_up(weight, input, -1 if padding_idx is None else padding_idx % weight.shape[0])


def _index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    rows = input.movedim(dim, 0)
    table = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    found = _look_up(table, index.reshape(-1), -1)
    return found.view(len(found), *rows.shape[1:]).movedim(0, dim).contiguous()


def _by_places(func: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For any operator that only picks values: have it pick their places."""
    places = torch.arange(input.numel(), device=input.device).view(input.shape)
    return _look_up(input.reshape(-1, 1), func(places, *args, **kwargs), -1).squeeze(-1)


LOOK_UPS = frozenset({"embedding", "index_select", "gather", "take_along_dim"})


def look_up_for(func: Any, name: str, args: Any) -> Callable[..., Tensor] | None:
    """Ours in place of one of torch's `LOOK_UPS`, if its gradient would be added with atomics."""
    if name == "embedding":
        return embedding if func is functional.embedding else None
    table = args[0] if args else None
    if type(table) not in (Tensor, torch.nn.Parameter) or not _has_atomics(table):  # type: ignore[arg-type]
        return None
    if not _is_trained(args[0]) or args[0].ndim == 0:
        return None
    if name == "index_select":
        return _index_select
    # The places of an activation would take twice its memory.
    return partial(_by_places, func) if isinstance(table, torch.nn.Parameter) else None


def _is_trained(table: Tensor) -> bool:
    return torch.is_grad_enabled() and table.requires_grad and table.dtype in devices.FLOATS
