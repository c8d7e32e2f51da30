"""Softmax and its logarithm over the last dimension, in float32."""

import math
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.ops import devices, sums
from attnpin.ops.opaque import elementwise
from attnpin.ops.reductions import row_sum


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    (chances,) = ctx.saved_tensors
    return chances * (grad - row_sum(chances * grad).unsqueeze(-1))


_softmax = operator(
    "softmax(Tensor x) -> Tensor",
    devices,
    lambda x: x.new_empty(x.shape, dtype=torch.float32),
    lambda ctx, inputs, output: ctx.save_for_backward(output),
    _backward,
)


def softmax(x: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return x.float()
    return _softmax(x.reshape(math.prod(x.shape[:-1]), x.shape[-1])).view(x.shape)


def log_softmax(x: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return x.float()
    wide = x.float()
    shifted = wide - wide.detach().amax(-1, keepdim=True)
    logs = elementwise("log", row_sum(elementwise("exp", shifted))).unsqueeze(-1)
    return shifted - (sums.expand(logs, x.shape) if sums.OPEN else logs)
