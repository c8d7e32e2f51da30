"""torch's own elementwise functions, hidden from Inductor, whose versions round differently."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Of the result y with respect to x, where c is the scalar operand of those that have one.
_SLOPES: dict[str, Callable[[Tensor, Tensor, float], Tensor | float]] = {
    "exp": lambda x, y, c: y,
    "expm1": lambda x, y, c: y + 1,
    "log": lambda x, y, c: 1 / x,
    "log1p": lambda x, y, c: 1 / (x + 1),
    "sin": lambda x, y, c: x.cos(),
    "cos": lambda x, y, c: -x.sin(),
    "tanh": lambda x, y, c: 1 - y * y,
    "erf": lambda x, y, c: (-x * x).exp() * (2 / math.sqrt(math.pi)),
    "sqrt": lambda x, y, c: 0.5 / y,
    "reciprocal": lambda x, y, c: -y * y,
    "add": lambda x, y, c: 1.0,
    "sub": lambda x, y, c: 1.0,
    "rsub": lambda x, y, c: -1.0,
    "mul": lambda x, y, c: c,
    "div": lambda x, y, c: 1 / c,
}
UNARY = ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sqrt", "reciprocal")


def elementwise(name: str, x: Tensor, scalar: float | None = None) -> Tensor:
    """`torch.<name>(x)` or `torch.<name>(x, scalar)`, with its eager bits even when compiled."""
    if not torch.compiler.is_compiling():
        return _apply(name, x, scalar)
    # Autocast and type promotion don't reach inside a custom operator.
    return _elementwise(x.to(_apply(name, x.new_empty(0), scalar).dtype), name, scalar)


def divide(a: Tensor, b: Tensor) -> Tensor:
    return _divide(a, b) if torch.compiler.is_compiling() else a / b


def _apply(name: str, x: Tensor, scalar: float | None) -> Tensor:
    function = getattr(torch, name)
    return function(x) if scalar is None else function(x, scalar)


@torch.library.custom_op("attnpin::elementwise", mutates_args=())
def _elementwise(x: Tensor, name: str, scalar: float | None) -> Tensor:
    return _apply(name, x, scalar).contiguous()


@_elementwise.register_fake
def _(x: Tensor, name: str, scalar: float | None) -> Tensor:
    return x.new_empty(x.shape)


def _keep_elementwise(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.function, ctx.scalar = inputs
    ctx.save_for_backward(x, output)


def _elementwise_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    x, y = ctx.saved_tensors
    slope = _SLOPES[ctx.function](x.float(), y.float(), ctx.scalar)
    return (grad * slope).to(x.dtype), None, None


_elementwise.register_autograd(_elementwise_gradient, setup_context=_keep_elementwise)


@torch.library.custom_op("attnpin::divide", mutates_args=())
def _divide(a: Tensor, b: Tensor) -> Tensor:
    return (a / b).contiguous()


@_divide.register_fake
def _(a: Tensor, b: Tensor) -> Tensor:
    return (a / b).contiguous()


def _keep_divide(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(inputs[1], output)


def _divide_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    b, quotient = ctx.saved_tensors
    scaled = grad / b
    return scaled.sum_to_size(ctx.shape), (-scaled * quotient).sum_to_size(b.shape)


_divide.register_autograd(_divide_gradient, setup_context=_keep_divide)
