"""RMS norm and layer norm over the last dimension, in float32 with one rounding at the end."""

from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.kernels.primitives import new_norm_gradients
from attnpin.ops import devices, sums
from attnpin.ops.products import column_sum
from attnpin.ops.reductions import row_sum


def _row_mean(x: Tensor) -> Tensor:
    if x.shape[-1] == 0:  # no memory bounds the number of empty rows
        return x
    return row_sum(x).unsqueeze(-1) / x.shape[-1]


def _composed_gradients(
    x: Tensor,
    grad: Tensor,
    carried: Tensor | None,
    weight: Tensor | None,
    eps: float,
    center: bool,
    weight_offset: float,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Any, ...]:
    """What the kernel computes, in a form that has a gradient of its own."""
    wide, grad = x.float(), grad.float()
    if center:
        wide = wide - _row_mean(wide)
    inverse = torch.rsqrt(_row_mean(wide * wide) + eps)
    unit = wide * inverse
    dunit = grad if weight is None else grad * (weight.float() + weight_offset)
    dx = dunit - unit * _row_mean(dunit * unit)
    if center:
        dx = dx - _row_mean(dunit)
    dx = (dx * inverse).to(x.dtype)
    dweight = None if weight_dtype is None else column_sum(grad * unit)
    dbias = None if bias_dtype is None else column_sum(grad)
    return dx if carried is None else dx + carried, dweight, dbias


_fused_gradients = operator(
    "norm_gradients(Tensor x, Tensor grad, Tensor? carried, Tensor? weight, float eps, "
    "bool center, float weight_offset, ScalarType? weight_dtype, ScalarType? bias_dtype) "
    "-> (Tensor, Tensor, Tensor)",
    devices,
    lambda x, *rest: new_norm_gradients(x, *rest[-2:]),
)


def _gradients(
    ctx: Any, grad: Tensor, carried: Tensor | None, for_weight: bool, for_bias: bool
) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    if getattr(ctx, "rows", None) is not None:
        first = 1 if carried is None else 2  # among the operator's tensors
        if for_weight and (target := sums.for_rows(ctx, first, x.shape[:-1])):
            eps, center, _ = ctx.settings
            target.add_rows(grad, _norm(x, None, None, eps, center, 0.0, torch.float32))
            for_weight = False
        if for_bias and (target := sums.for_rows(ctx, -1, x.shape[:-1])):
            target.add_rows(grad)
            for_bias = False
    dtypes = weight.dtype if for_weight else None, ctx.bias_dtype if for_bias else None
    gradients: Any = _composed_gradients if torch.is_grad_enabled() else _fused_gradients
    dx, dweight, dbias = gradients(x, grad, carried, weight, *ctx.settings, *dtypes)
    return dx, dweight if for_weight else None, dbias if for_bias else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, *ctx.settings, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, grad, None, *ctx.needs_input_grad[1:3]), None, None, None, None


def _save_added(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, weight, eps, weight_offset, _ = inputs
    ctx.settings = eps, False, weight_offset
    ctx.save_for_backward(output[0], weight)


def _added_backward(ctx: Any, dtotal: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
    dx, dweight, _ = _gradients(ctx, grad, dtotal, ctx.needs_input_grad[2], False)
    return dx, dx, dweight, None, None, None


def _allocate_added(first: Tensor, second: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    total = first.new_empty(first.shape, dtype=torch.promote_types(first.dtype, second.dtype))
    return total, first.new_empty(first.shape, dtype=rest[-1])


# Takes two terms of one shape, and gives their sum and its RMS norm.
added_norm = operator(
    "added_norm(Tensor first, Tensor second, Tensor? weight, float eps, float weight_offset, "
    "ScalarType dtype) -> (Tensor, Tensor)",
    devices,
    _allocate_added,
    _save_added,
    _added_backward,
)
_norm = operator(
    "norm(Tensor x, Tensor? weight, Tensor? bias, float eps, bool center, float weight_offset, "
    "ScalarType dtype) -> Tensor",
    devices,
    lambda x, *rest: x.new_empty(x.shape, dtype=rest[-1]),
    _save,
    _backward,
)


def _check(name: str, parameter: Tensor | None, x: Tensor) -> None:
    if parameter is not None and parameter.shape != x.shape[-1:]:
        raise ValueError(
            f"{name} is {tuple(parameter.shape)}, but x is {tuple(x.shape)}. "
            "Pass one value for each element of x's last dimension."
        )


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Scales by `weight + weight_offset`. The result has `dtype`, or else x's."""
    if x.dtype not in devices.FLOATS or (weight is not None and weight.shape != x.shape[-1:]):
        devices.check_float("x", x)
        _check("weight", weight, x)
    return _norm(x, weight, None, eps, False, weight_offset, dtype or x.dtype)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    devices.check_float("x", x)
    _check("weight", weight, x)
    _check("bias", bias, x)
    # As torch's, which autocast widens on CUDA alone.
    widened = x.is_cuda and devices.autocast_dtype(x) is not None
    return _norm(x, weight, bias, eps, True, 0.0, torch.float32 if widened else x.dtype)
