"""Operators that save launches where nothing needs a gradient, as in a decoding step."""

from torch import Tensor, nn

from attnpin.kernels.operator import operator
from attnpin.ops import devices


def _product(x: Tensor, weight_NK: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight_NK.shape[0]))


linears = operator(
    "linears(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor[]",
    devices,
    lambda x, weights, biases: [_product(x, weight) for weight in weights],
)
gated_linear = operator(
    "gated_linear(Tensor x, Tensor[] weights, Tensor?[] biases, str kind) -> Tensor",
    devices,
    lambda x, weights, *_: _product(x, weights[0]),
)
store = operator(
    "store(Tensor k, Tensor v, Tensor places, Tensor(a!) keys, Tensor(b!) values) -> ()",
    devices,
    lambda *_: None,
    backward=None,
)


def joint_operands(
    x: Tensor, held: list[dict[str, Tensor | None]]
) -> tuple[Tensor, list[Tensor], list[Tensor | None]] | None:
    """For linear layers that hold these parameters, cast as `linear` would. None if they must run
    apart, which also leaves any fault to `linear`'s messages."""
    if type(x) is not Tensor or x.dtype not in devices.FLOATS or not (x.ndim and x.numel()):
        return None
    dtype, weights, biases = devices.autocast_dtype(x), [], []
    allowed = (x.dtype,) if dtype is None else devices.FLOATS
    for each in held:
        weight, bias = each.get("weight"), each.get("bias", x)
        if type(weight) is not nn.Parameter or weight.dtype not in allowed:
            return None
        if weight.shape[1:] != x.shape[-1:] or weight.device != x.device:
            return None
        if bias is not None and (type(bias) is not nn.Parameter or bias.shape != weight.shape[:1]):
            return None
        weights.append(weight.to(dtype or x.dtype))
        biases.append(None if bias is None else bias.to(dtype or x.dtype))
    return x.to(dtype or x.dtype), weights, biases
