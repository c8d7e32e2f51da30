"""Softmax and its logarithm over the last dimension, in float32."""

from torch import Tensor

from attnpin.ops.opaque import divide, elementwise
from attnpin.ops.reductions import row_sum


def _shifted(x: Tensor) -> Tensor:
    wide = x.float()
    return wide - wide.detach().amax(-1, keepdim=True)


def softmax(x: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return x.float()
    powers = elementwise("exp", _shifted(x))
    return divide(powers, row_sum(powers).unsqueeze(-1))


def log_softmax(x: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return x.float()
    shifted = _shifted(x)
    return shifted - elementwise("log", row_sum(elementwise("exp", shifted))).unsqueeze(-1)
