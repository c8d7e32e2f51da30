"""The operators that torch has too, with its signatures."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from attnpin.ops import devices, norms, probabilities, products
from attnpin.ops.activations import activation
from attnpin.ops.opaque import elementwise


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    _check_factors(input=input, weight=weight)
    if bias is not None:
        devices.check_float("bias", bias)
    if weight.ndim == 1 and bias is None:
        return products.matmul(input, weight)
    return products.linear(input, weight, bias)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """As `torch.matmul`."""
    _check_factors(input=input, other=other)
    return products.matmul(input, other)


def grouped_matmul(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor) -> Tensor:
    """As `torch.nn.functional.grouped_mm`: rows `offs[i - 1]:offs[i]` times `mat_b[i]`.

    `mat_a` is `[rows, K]` and `mat_b` is `[groups, K, N]`. Rows past the last offset give zeros.
    """
    _check_factors(mat_a=mat_a, mat_b=mat_b)
    devices.check_tensor("offs", offs)
    if offs.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"offs is {offs.dtype}. Pass int32 or int64 running totals.")
    return products.grouped_matmul(mat_a, mat_b, offs)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
    rows, weight, _ = _flattened(input, normalized_shape, weight, None)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return norms.rms_norm(rows, weight, eps).view(input.shape)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    rows, weight, bias = _flattened(input, normalized_shape, weight, bias)
    return norms.layer_norm(rows, weight, bias, eps).view(input.shape)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """As `torch.nn.functional.silu`."""
    return input.copy_(activation(input.clone(), "silu")) if inplace else activation(input, "silu")


def sigmoid(input: Tensor) -> Tensor:
    """As `torch.sigmoid`."""
    return activation(input, "sigmoid")


def gelu(input: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """As `torch.nn.functional.gelu`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}. Use 'none' or 'tanh'.")
    return activation(input, "gelu_tanh" if approximate == "tanh" else "gelu")


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """As `torch.nn.functional.softplus`."""
    if beta == 1 and threshold == 20:  # past 20, float32 can't tell softplus from its input
        return activation(input, "softplus")
    devices.check_float("input", input)
    scaled = input.float() * beta
    smooth = elementwise("div", activation(scaled, "softplus"), beta)
    return torch.where(scaled > threshold, input, smooth.to(input.dtype))


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.softmax`."""
    return _along(probabilities.softmax, input, dim, dtype)


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.log_softmax`."""
    return _along(probabilities.log_softmax, input, dim, dtype)


def _check_factors(**named: Tensor) -> None:
    for name, x in named.items():
        devices.check_float(name, x)
        if x.ndim == 0:
            raise ValueError(f"{name} is a scalar, with nothing to sum over. Multiply with *.")


def _flattened(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """All three, with the normalised dimensions as one."""
    devices.check_float("input", x)
    if not isinstance(normalized_shape, (tuple, list)):
        raise TypeError(
            f"normalized_shape is a {type(normalized_shape).__name__}. Pass a tuple of the "
            "input's last sizes, such as input.shape[-1:]."
        )
    shape = tuple(normalized_shape)
    if not shape or tuple(x.shape[-len(shape) :]) != shape:
        raise ValueError(
            f"normalized_shape is {shape}, but input is {tuple(x.shape)}. Pass its last sizes."
        )
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            devices.check_float(name, parameter)
            if tuple(parameter.shape) != shape:
                raise ValueError(
                    f"{name} is {tuple(parameter.shape)}. Give it normalized_shape, {shape}."
                )
    weight, bias = (None if p is None else p.flatten() for p in (weight, bias))
    return x.flatten(-len(shape)), weight, bias


def _along(
    function: Callable[[Tensor], Tensor], x: Tensor, dim: int, dtype: torch.dtype | None
) -> Tensor:
    devices.check_tensor("input", x)
    # As torch's, which autocast widens on CUDA alone.
    if dtype is None and x.is_cuda and devices.autocast_dtype(x) is not None:
        dtype = torch.float32
    x = x if dtype is None else x.to(dtype)
    devices.check_float("input", x)
    result = function(torch.atleast_1d(x).movedim(dim, -1)).movedim(-1, dim)
    return result.to(x.dtype).contiguous().view(x.shape)
