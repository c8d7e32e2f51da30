"""Invariant stand-ins for torch's operators, with torch's signatures.

Each returns None for arguments that it can't make invariant. A reduction is accepted over the last
dimension only, since any other may run across tokens.
"""

from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.torch import base_of
from attnpin.invariance.refusals import Refusal, dropout_refusal
from attnpin.ops import norms, probabilities, products
from attnpin.ops.activations import activation
from attnpin.ops.opaque import divide, elementwise
from attnpin.ops.reductions import row_sum

Dims = int | tuple[int, ...] | list[int] | None


def _is_last(x: Tensor, dim: Dims) -> bool:
    if isinstance(dim, (tuple, list)):
        dim = dim[0] if len(dim) == 1 else None
    return x.ndim > 1 and isinstance(dim, int) and dim in (-1, x.ndim - 1)


def _is_weight(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) or isinstance(base_of(x), nn.Parameter)


def _result_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """On a GPU, autocast runs reductions and powers in float32."""
    if dtype is not None:
        return dtype
    return torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return products.linear(input, weight, bias) if weight.ndim == 2 else None


def matmul(input: Tensor, other: Tensor) -> Tensor | None:
    # A batched product of two activations is attention by another name: padding lengthens its sums.
    if other.ndim <= 2 or other.shape[-2] == 1 or _is_weight(input) or _is_weight(other):
        return products.matmul(input, other)
    return None


def addmm(input: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if beta == 1 and alpha == 1 and b.ndim == 2 and input.shape == b.shape[1:]:
        return products.linear(a, b.T, input)
    product = products.matmul(a, b) if _is_weight(input) else matmul(a, b)
    if product is None:
        return None
    product = multiply(product, alpha)
    return product if beta == 0 else multiply(input, beta).to(product.dtype) + product


def einsum(equation: str, *operands: Any) -> Tensor | None:
    """Only the product of two stacks of weights, by which adapters on experts are made."""
    if len(operands) == 1:
        operands = tuple(operands[0])
    given, _, wanted = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not all(map(_is_weight, operands)):
        return None
    left, right = given.split(",")
    stack = [axis for axis in left if axis in right and axis in wanted]
    summed = [axis for axis in left if axis in right and axis not in wanted]
    rows, columns = [a for a in left if a not in right], [a for a in right if a not in left]
    if [len(axes) for axes in (stack, summed, rows, columns)] != [1] * 4 or len(wanted) != 3:
        return None
    a = operands[0].permute([left.index(axis) for axis in stack + rows + summed])
    b = operands[1].permute([right.index(axis) for axis in stack + summed + columns])
    return products.matmul(a, b).permute([(stack + rows + columns).index(axis) for axis in wanted])


def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor | None:
    return norms.layer_norm(input, weight, bias, eps) if len(normalized_shape) == 1 else None


def rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    if len(normalized_shape) != 1:
        return None
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return norms.rms_norm(input, weight, eps, dtype=input.dtype)


def _over_last(rows: Tensor, x: Tensor, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    rows = rows.to(_result_dtype(x, dtype))
    return rows.unsqueeze(-1) if keepdim else rows


def total(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor | None:
    return _over_last(row_sum(input), input, keepdim, dtype) if _is_last(input, dim) else None


def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor | None:
    if not _is_last(input, dim):
        return None
    return _over_last(elementwise("div", row_sum(input), input.shape[-1]), input, keepdim, dtype)


def norm(
    input: Tensor,
    ord: Any = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    p: Any = None,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    order = ord if p is None else p
    if order not in (None, 1, 2, "fro") or not _is_last(input, dim):
        return None
    if order == 1:
        return _over_last(row_sum(input.abs()), input, keepdim, dtype)
    wide = input.float()
    squares = row_sum(wide * wide)
    zero = squares == 0  # where a root's slope is infinite, and torch takes the norm's as 0
    roots = elementwise("sqrt", squares.masked_fill(zero, 1)).masked_fill(zero, 0)
    return _over_last(roots, input, keepdim, dtype)


def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor | None:
    if not _is_last(input, dim) or input.shape[-1] == 0:
        return None
    wide = input.float()
    peaks = wide.detach().amax(-1, True).nan_to_num(0, 0, 0)
    logs = elementwise("log", row_sum(elementwise("exp", wide - peaks)))
    return _over_last(logs + peaks[..., 0], input, keepdim, None)


def softmax(
    input: Tensor, dim: Dims = None, dtype: torch.dtype | None = None, _stacklevel: int = 3
) -> Tensor | None:
    if not _is_last(input, dim):
        return None
    return probabilities.softmax(input).to(_result_dtype(input, dtype))


def log_softmax(
    input: Tensor, dim: Dims = None, dtype: torch.dtype | None = None, _stacklevel: int = 3
) -> Tensor | None:
    if not _is_last(input, dim):
        return None
    return probabilities.log_softmax(input).to(_result_dtype(input, dtype))


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """A GPU's `topk` picks its method by the number of rows, and with it the order of ties."""
    if not _is_last(input, dim):
        return None
    indices = input.detach().sort(dim=-1, descending=largest, stable=True).indices[..., :k]
    indices = indices.contiguous()
    return torch.return_types.topk((input.gather(-1, indices), indices))


def maximum(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return input.max(dim)
    return input.max(dim, keepdim) if _is_last(input, dim) else None


def minimum(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return input.min(dim)
    return input.min(dim, keepdim) if _is_last(input, dim) else None


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor | None:
    return input.amax(-1, keepdim) if _is_last(input, dim) else None


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.copy_(activation(input.clone(), "silu")) if inplace else activation(input, "silu")


def sigmoid(input: Tensor) -> Tensor:
    return activation(input, "sigmoid")


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return activation(input, "gelu_tanh" if approximate == "tanh" else "gelu")


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor | None:
    return activation(input, "softplus") if beta == 1 and threshold == 20 else None


def power(input: Any, exponent: Any) -> Tensor | None:
    """Those that a product or a square root gives. The rest differ between vector and tail."""
    if not isinstance(input, Tensor) or isinstance(exponent, Tensor):
        return None
    wide = input.float()
    if exponent in (1, 2, 3):
        wide = wide if exponent == 1 else wide * wide if exponent == 2 else wide * wide * wide
    elif exponent in (0.5, -0.5, -1):
        wide = wide if exponent == -1 else elementwise("sqrt", wide)
        wide = wide if exponent > 0 else elementwise("reciprocal", wide)
    else:
        return None
    return wide.to(_result_dtype(input, None))


def square(input: Tensor) -> Tensor | None:
    return power(input, 2)


def rsqrt(input: Tensor) -> Tensor | None:
    return power(input, -0.5)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, *_: Any, **named: Any) -> Tensor:
    if p > 0 and named.get("train", training):
        raise dropout_refusal(p)
    return input


def own_attention(*args: Any, **kwargs: Any) -> None:
    raise Refusal(
        "computes attention itself, bypassing the pinned backend. Have it look up its function in "
        "transformers' ALL_ATTENTION_FUNCTIONS."
    )


def _with_scalar(x: Any, other: Any) -> bool:
    """Inductor and eager torch round a Python number differently when it meets 16 bits."""
    narrow = isinstance(x, Tensor) and x.dtype in (torch.bfloat16, torch.float16)
    return narrow and isinstance(other, (int, float))


def multiply(input: Any, other: Any) -> Any:
    if _with_scalar(other, input):
        input, other = other, input
    return elementwise("mul", input, other) if _with_scalar(input, other) else input * other


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    parts = [abs * elementwise(name, angle) for name in ("cos", "sin")]
    return torch.view_as_complex(torch.stack(parts, -1))


def multiply_complex(input: Any, other: Any) -> Tensor:
    """torch fuses a multiply and an add for some elements, and not for others."""
    if not (isinstance(input, Tensor) and input.is_complex()):
        input, other = other, input
    a, b = torch.view_as_real(input.resolve_conj()).unbind(-1)
    if isinstance(other, Tensor) and other.is_complex():
        c, d = torch.view_as_real(other.resolve_conj()).unbind(-1)
    elif isinstance(other, complex):
        c, d = other.real, other.imag  # type: ignore[assignment]
    else:
        return torch.view_as_complex(torch.stack([a * other, b * other], -1))
    return torch.view_as_complex(torch.stack([a * c - b * d, a * d + b * c], -1))


def add(input: Any, other: Any, *, alpha: float = 1) -> Any:
    other = other if alpha == 1 else multiply(other, alpha)
    if _with_scalar(other, input):
        input, other = other, input
    return elementwise("add", input, other) if _with_scalar(input, other) else input + other


def subtract(input: Any, other: Any, *, alpha: float = 1) -> Any:
    other = other if alpha == 1 else multiply(other, alpha)
    if _with_scalar(other, input):
        return elementwise("rsub", other, input)
    return elementwise("sub", input, other) if _with_scalar(input, other) else input - other


def subtract_from(input: Any, other: Any) -> Any:
    return subtract(other, input)


def quotient(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        return None
    if not isinstance(input, Tensor):
        return multiply(elementwise("reciprocal", other), input)
    return divide(input, other) if isinstance(other, Tensor) else elementwise("div", input, other)


def quotient_of(input: Any, other: Any) -> Any:
    return quotient(other, input)
