"""Sums whose order depends on nothing but an element's place in its row."""

import math
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.ops import devices


def _save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.length, ctx.dtype = inputs[0].shape[1], inputs[0].dtype


_row_sum = operator(
    "row_sum(Tensor x) -> Tensor",
    devices,
    lambda x: x.new_empty(x.shape[0], dtype=torch.float32),
    _save,
    lambda ctx, grad: grad.to(ctx.dtype).unsqueeze(1).expand(-1, ctx.length),
)


def row_sum(x: Tensor) -> Tensor:
    """The float32 sum over the last dimension."""
    devices.check_float("x", x)
    rows = x.shape[:-1]
    return _row_sum(x.reshape(math.prod(rows), x.shape[-1])).view(rows)
