"""Rotary embedding of queries and keys together."""

from typing import Any

from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.kernels.primitives import heads_inside
from attnpin.ops import devices


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, _, cos, sin, ctx.span, ctx.transposed, _ = inputs
    ctx.dtype = q.dtype
    ctx.save_for_backward(cos, sin)


def _backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
    turned_back = rotate(dq, dk, *ctx.saved_tensors, ctx.span, not ctx.transposed, ctx.dtype)
    return *turned_back, None, None, None, None, None


# As `Primitives.rotate`. q and k have one dtype, and the tables get no gradient.
rotate = operator(
    "rotate(Tensor q, Tensor k, Tensor cos, Tensor sin, int span, bool transposed, "
    "ScalarType dtype) -> (Tensor, Tensor)",
    devices,
    lambda q, k, *rest: (heads_inside(q, rest[-1]), heads_inside(k, rest[-1])),
    _save,
    _backward,
)
