"""`attnpin.kernels.primitives.Primitives` for the CPU."""

import itertools
import math
from typing import get_args

import torch
from torch import Tensor, get_num_threads

from attnpin.kernels.cpu.core import kernels, view, with_contiguous_rows
from attnpin.kernels.primitives import Activation

# The order of Activation in csrc/kernels.h.
_ACTIVATIONS = {kind: code for code, kind in enumerate(get_args(Activation))}


def _as_rows(x: Tensor) -> Tensor:
    return with_contiguous_rows(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def _as_matrix(x: Tensor) -> Tensor:
    """The core reads a matrix by rows or by columns."""
    return x if 1 in x.stride()[-2:] else x.contiguous()


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.shape[-1] == 0:
        out.zero_()
    elif out.numel():
        a, b = _as_matrix(a), _as_matrix(b)
        kernels().matmul(get_num_threads(), view(a), view(b), view(out))


def linear(x: Tensor, weight_NK: Tensor, bias_N: Tensor | None) -> Tensor:
    out = x.new_empty((*x.shape[:-1], weight_NK.shape[0]))
    if x.numel() == 0:
        return out.zero_() if bias_N is None else out.copy_(bias_N)
    # The core folds leading dimensions itself: a reshape would double a one-token call's overhead.
    x = x if x.is_contiguous() or (x.ndim == 2 and 1 in x.stride()) else x.contiguous()
    weight_NK = _as_matrix(weight_NK)
    bias_N = None if bias_N is None else bias_N.contiguous()
    kernels().linear(get_num_threads(), view(x), view(weight_NK), view(bias_N), view(out))
    return out


def batched_matmul(a_BMK: Tensor, b_BKN: Tensor) -> Tensor:
    out = a_BMK.new_empty((*a_BMK.shape[:2], b_BKN.shape[2]))
    _multiply(a_BMK, b_BKN, out)
    return out


def _groups(ends_X: Tensor, rows: int) -> list[slice]:
    bounds = [0, *ends_X.tolist()]
    if bounds != sorted(bounds) or bounds[-1] > rows:
        raise ValueError(
            f"the groups end at {bounds[1:]}, which must rise from 0 to at most {rows}, the number "
            "of rows. Pass running totals of the groups' sizes."
        )
    return [slice(begin, end) for begin, end in itertools.pairwise(bounds)]


def grouped_matmul(a_MK: Tensor, b_XKN: Tensor, ends_X: Tensor) -> Tensor:
    out = a_MK.new_zeros((a_MK.shape[0], b_XKN.shape[2]))
    for group, rows in enumerate(_groups(ends_X, a_MK.shape[0])):
        if rows.start < rows.stop:
            _multiply(a_MK[rows], b_XKN[group], out[rows])
    return out


def grouped_outer(a_MK: Tensor, b_MN: Tensor, ends_X: Tensor) -> Tensor:
    out = a_MK.new_empty((ends_X.shape[0], a_MK.shape[1], b_MN.shape[1]))
    for group, rows in enumerate(_groups(ends_X, a_MK.shape[0])):
        _multiply(a_MK[rows].t(), b_MN[rows], out[group])
    return out


def row_sum(x_RN: Tensor) -> Tensor:
    x_RN = with_contiguous_rows(x_RN)
    out = x_RN.new_empty(x_RN.shape[0], dtype=torch.float32)
    kernels().row_sum(get_num_threads(), view(x_RN), view(out))
    return out


def norm(
    x: Tensor,
    weight_N: Tensor | None,
    bias_N: Tensor | None,
    eps: float,
    center: bool,
    weight_offset: float,
    dtype: torch.dtype,
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    x = x if x.is_contiguous() else _as_rows(x)
    weight_N = None if weight_N is None else weight_N.contiguous()
    bias_N = None if bias_N is None else bias_N.contiguous()
    kernels().norm(
        get_num_threads(),
        view(x),
        view(weight_N),
        view(bias_N),
        eps,
        center,
        weight_offset,
        view(out),
    )
    return out


def _activate(x: Tensor, grad: Tensor | None, kind: Activation) -> Tensor:
    x = x.contiguous()
    out = x.new_empty(x.shape)
    kernels().activation(get_num_threads(), _ACTIVATIONS[kind], view(x), view(grad), view(out))
    return out


def activation(x: Tensor, kind: Activation) -> Tensor:
    return _activate(x, None, kind)


def activation_gradient(x: Tensor, grad: Tensor, kind: Activation) -> Tensor:
    return _activate(x, grad.contiguous(), kind)


def logprobs(logits_RV: Tensor, tokens_R: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logits_RV = with_contiguous_rows(logits_RV)
    out = logits_RV.new_empty(logits_RV.shape[0], dtype=torch.float32)
    statistics = out.new_empty(logits_RV.shape[0], 2)
    kernels().logprobs(
        get_num_threads(), view(logits_RV), view(tokens_R), temperature, view(statistics), view(out)
    )
    return out, statistics


def logprobs_gradient(
    logits_RV: Tensor, tokens_R: Tensor, temperature: float, statistics: Tensor, grad_R: Tensor
) -> Tensor:
    logits_RV = with_contiguous_rows(logits_RV)
    out = logits_RV.new_empty(logits_RV.shape)
    kernels().logprobs_backward(
        get_num_threads(),
        view(logits_RV),
        view(tokens_R),
        temperature,
        view(statistics),
        view(grad_R),
        view(out),
    )
    return out
