"""Activations that give an element the same bits wherever it lies in a tensor."""

from typing import Any, get_args

from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.kernels.primitives import Activation
from attnpin.ops import devices

KINDS: tuple[Activation, ...] = get_args(Activation)


def _allocate(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Activation], output: Tensor) -> None:
    x, ctx.kind = inputs
    ctx.save_for_backward(x)


_gradient = operator(
    "activation_gradient(Tensor x, Tensor grad, str kind) -> Tensor",
    devices,
    _allocate,
)
_activation = operator(
    "activation(Tensor x, str kind) -> Tensor",
    devices,
    _allocate,
    _save,
    lambda ctx, grad: (_gradient(*ctx.saved_tensors, grad, ctx.kind), None),
)


def _save_gated(ctx: Any, inputs: tuple[Tensor, Tensor, Activation], output: Tensor) -> None:
    gate, up, ctx.kind = inputs
    ctx.save_for_backward(gate, up)


_gated_gradients = operator(
    "gated_gradients(Tensor gate, Tensor up, Tensor grad, str kind) -> (Tensor, Tensor)",
    devices,
    lambda gate, up, *_: (_allocate(gate), _allocate(up)),
)
# `activation(gate, kind) * up`, for two tensors of one shape and dtype.
gated = operator(
    "gated(Tensor gate, Tensor up, str kind) -> Tensor",
    devices,
    _allocate,
    _save_gated,
    lambda ctx, grad: (*_gated_gradients(*ctx.saved_tensors, grad, ctx.kind), None),
)


def activation(x: Tensor, kind: Activation) -> Tensor:
    devices.check_float("x", x)
    if kind not in KINDS:
        raise ValueError(f"kind is {kind!r}. Use one of {', '.join(KINDS)}.")
    return _activation(x, kind)
