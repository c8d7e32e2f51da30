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
    lambda x, grad, kind: devices.primitives(x).activation_gradient(x, grad, kind),
    _allocate,
)
_activation = operator(
    "activation(Tensor x, str kind) -> Tensor",
    lambda x, kind: devices.primitives(x).activation(x, kind),
    _allocate,
    _save,
    lambda ctx, grad: (_gradient(*ctx.saved_tensors, grad, ctx.kind), None),
)


def activation(x: Tensor, kind: Activation) -> Tensor:
    devices.check_float("x", x)
    if kind not in KINDS:
        raise ValueError(f"kind is {kind!r}. Use one of {', '.join(KINDS)}.")
    return _activation(x, kind)
