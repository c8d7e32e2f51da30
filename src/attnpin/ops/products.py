"""Matrix products in which a row's bits don't depend on the other rows."""

import math
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.ops import devices, sums


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def column_sum(x: Tensor) -> Tensor:
    """The sum over all but the last dimension, in an order that threads don't change."""
    if x.numel() == 0:  # no memory bounds the number of empty rows
        return x.new_zeros(x.shape[-1])
    x_RN = _as_rows(x)
    return _linear(x.new_ones(x_RN.shape[0]), x_RN.t(), None)


def for_each_token(weight_N: Tensor, like: Tensor) -> Tensor:
    """`weight.expand_as(like)`, whose gradient threads don't change."""
    if not (torch.is_grad_enabled() and weight_N.requires_grad):
        return weight_N
    if sums.OPEN:
        return sums.expand(weight_N, like.shape)
    return _repeat(weight_N, math.prod(like.shape[:-1])).view(like.shape)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight_NK, _ = inputs
    # A frozen layer, as under LoRA, has no use for its input.
    ctx.save_for_backward(x if weight_NK.requires_grad else None, weight_NK)


def _is_for_cublas(x: Tensor) -> bool:
    """In float32 it would follow torch's TF32 switch."""
    return x.is_cuda and x.dtype != torch.float32


def weight_gradient(grad_RN: Tensor, x_RK: Tensor) -> Tensor:
    """A sum over the batch need only repeat, which cuBLAS's does, and it may split a long one.

    The input's gradient stays ours, so that a row's does not depend on the other rows.
    """
    if _is_for_cublas(grad_RN):
        return _torch_outer(grad_RN, x_RK)
    return _linear(grad_RN.t(), x_RK.t(), None)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight_NK = ctx.saved_tensors
    needs = [*ctx.needs_input_grad, False]
    if getattr(ctx, "rows", None) is not None:
        if needs[1] and (target := sums.for_products(ctx, 1, grad.shape[:-1])):
            target.add_products(_as_rows(grad), _as_rows(x))
            needs[1] = False
        if needs[2] and (target := sums.for_rows(ctx, 2, grad.shape[:-1])):
            target.add_rows(grad)
            needs[2] = False
    return (
        _linear(grad, weight_NK.t(), None) if needs[0] else None,
        weight_gradient(_as_rows(grad), _as_rows(x)) if needs[1] else None,
        column_sum(grad) if needs[2] else None,
    )


def _batched_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    return (
        _batched(grad, b.mT) if ctx.needs_input_grad[0] else None,
        _batched(a.mT, grad) if ctx.needs_input_grad[1] else None,
    )


def _grouped_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, ends = ctx.saved_tensors
    for_weight = ctx.needs_input_grad[1]
    if for_weight and (target := sums.for_products(ctx, 1, a.shape[:1])):
        target.add_products(a, grad, ends)
        for_weight = False
    return (
        _grouped(grad, b.mT, ends) if ctx.needs_input_grad[0] else None,
        _grouped_outer(a, grad, ends) if for_weight else None,
        None,
    )


_linear = operator(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    devices,
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
    _save_linear,
    _linear_backward,
)
# As an operator, since Inductor would pad or replace a bare `mm` as its timer says. `out` keeps
# autocast away.
_torch_outer = operator(
    "torch_outer(Tensor a, Tensor b) -> Tensor",
    lambda a, b: torch.mm(a.t(), b, out=a.new_empty(a.shape[1], b.shape[1])),
    lambda a, b: a.new_empty((a.shape[1], b.shape[1])),
)
_repeat = operator(
    "repeat_rows(Tensor row, SymInt count) -> Tensor",
    lambda row, count: row.repeat(count, 1),
    lambda row, count: row.new_empty((count, row.shape[0])),
    backward=lambda ctx, grad: (column_sum(grad), None),
)
_batched = operator(
    "batched_matmul(Tensor a, Tensor b) -> Tensor",
    devices,
    lambda a, b: a.new_empty((*a.shape[:2], b.shape[2])),
    _save_inputs,
    _batched_backward,
)
_grouped = operator(
    "grouped_matmul(Tensor a, Tensor b, Tensor ends) -> Tensor",
    devices,
    lambda a, b, ends: a.new_empty((a.shape[0], b.shape[2])),
    _save_inputs,
    _grouped_backward,
)
_grouped_outer = operator(
    "grouped_outer(Tensor a, Tensor b, Tensor ends) -> Tensor",
    devices,
    lambda a, b, ends: a.new_empty((ends.shape[0], a.shape[1], b.shape[1])),
)


def _factors(a: Tensor, b: Tensor, a_terms: int, b_terms: int) -> tuple[Tensor, Tensor]:
    """Both factors, checked, in the dtype that autocast asks for."""
    dtype = devices.autocast_dtype(a)
    if dtype is not None and a.dtype in devices.FLOATS and b.dtype in devices.FLOATS:
        a, b = a.to(dtype), b.to(dtype)
    devices.check_float("the input", a)
    if a.dtype != b.dtype:
        raise TypeError(
            f"can't multiply {a.dtype} by {b.dtype}. Give both one dtype, or use autocast."
        )
    if a.device != b.device:
        raise ValueError(f"can't multiply tensors on {a.device} and {b.device}. Move one of them.")
    if a_terms != b_terms:
        raise ValueError(
            f"can't multiply shapes {tuple(a.shape)} and {tuple(b.shape)}: one has {a_terms} "
            f"terms to sum over and the other {b_terms}. Check whether one needs transposing."
        )
    return a, b


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, for a `[N, K]` weight."""
    shape = weight.shape
    if len(shape) != 2 or (bias is not None and bias.shape != shape[:1]):
        raise ValueError(
            f"weight is {tuple(shape)} and bias {None if bias is None else tuple(bias.shape)}. "
            "Pass a [N, K] weight, and a [N] bias or none."
        )
    # The usual call needs no cast and has no fault, and a layer makes seven of them.
    alike = x.dtype == weight.dtype in devices.FLOATS and x.device == weight.device
    cast = torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    if cast or not alike or x.shape[-1] != shape[1]:
        x, weight = _factors(x, weight, x.shape[-1], shape[1])
    return _linear(x, weight, None if bias is None else bias.to(x.dtype))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `torch.matmul`."""
    if b.ndim == 1:
        return linear(a, b.unsqueeze(0)).squeeze(-1)
    if b.ndim == 2:
        return linear(a, b.t())
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    a, b = _factors(a, b, a.shape[-1], b.shape[-2])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return _batched(a, b).view(*batch, a.shape[1], b.shape[2])


def grouped_matmul(a_MK: Tensor, b_XKN: Tensor, ends_X: Tensor) -> Tensor:
    """Rows `ends[x - 1]:ends[x]` of `a` times `b[x]`. Rows past the last end give zeros."""
    if a_MK.ndim != 2 or b_XKN.ndim != 3 or ends_X.shape != b_XKN.shape[:1]:
        raise ValueError(
            f"got shapes {tuple(a_MK.shape)}, {tuple(b_XKN.shape)} and {tuple(ends_X.shape)}. "
            "Pass [rows, K] inputs, [groups, K, N] weights and one end per group."
        )
    return _grouped(*_factors(a_MK, b_XKN, a_MK.shape[1], b_XKN.shape[1]), ends_X)
