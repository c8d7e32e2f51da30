"""RMS norm and layer norm over the last dimension, in float32 with one rounding at the end."""

from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.ops import devices
from attnpin.ops.products import column_sum
from attnpin.ops.reductions import row_sum


def _row_mean(x: Tensor) -> Tensor:
    if x.shape[-1] == 0:  # no memory bounds the number of empty rows
        return x
    return row_sum(x).unsqueeze(-1) / x.shape[-1]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.eps, ctx.center, ctx.weight_offset, _ = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Row sums, and arithmetic that IEEE 754 fixes, so threads change nothing."""
    x, weight = ctx.saved_tensors
    x, grad = x.float(), grad.float()
    if ctx.center:
        x = x - _row_mean(x)
    inverse = torch.rsqrt(_row_mean(x * x) + ctx.eps)
    unit = x * inverse
    dunit = grad if weight is None else grad * (weight.float() + ctx.weight_offset)
    dx = dunit - unit * _row_mean(dunit * unit)
    if ctx.center:
        dx = dx - _row_mean(dunit)
    dweight = column_sum(grad * unit) if ctx.needs_input_grad[1] else None
    dbias = column_sum(grad) if ctx.needs_input_grad[2] else None
    return dx * inverse, dweight, dbias, None, None, None, None


_norm = operator(
    "norm(Tensor x, Tensor? weight, Tensor? bias, float eps, bool center, float weight_offset, "
    "ScalarType dtype) -> Tensor",
    lambda x, *rest: devices.primitives(x).norm(x, *rest),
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
