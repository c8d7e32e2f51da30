"""`attnpin.kernels.primitives.Primitives` for the CPU."""

import itertools
import math
from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor, get_num_threads

from attnpin.kernels.cpu.core import kernels, prepared, views, with_contiguous_rows
from attnpin.kernels.primitives import (
    Activation,
    heads_inside,
    new_norm_gradients,
    new_spread_choices,
)

# The order of Activation in csrc/kernels.h.
_ACTIVATIONS = {kind: code for code, kind in enumerate(get_args(Activation))}


def _as_rows(x: Tensor) -> Tensor:
    """In a form whose leading dimensions the core can fold."""
    if x.is_contiguous():
        return x
    return with_contiguous_rows(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def _as_matrix(x: Tensor) -> Tensor:
    """The core reads a matrix by rows or by columns."""
    return x if 1 in x.stride()[-2:] else x.contiguous()


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.shape[-1] == 0:
        out.zero_()
    elif out.numel():
        a, b = _as_matrix(a), _as_matrix(b)
        kernels().matmul(get_num_threads(), *views(a, b, out))


def linear(x: Tensor, weight_NK: Tensor, bias_N: Tensor | None) -> Tensor:
    out = x.new_empty((*x.shape[:-1], weight_NK.shape[0]))
    if x.numel() == 0:
        return out.zero_() if bias_N is None else out.copy_(bias_N)
    # The core folds leading dimensions itself: a reshape would double a one-token call's overhead.
    x = x if x.is_contiguous() or (x.ndim == 2 and 1 in x.stride()) else x.contiguous()
    weight_NK = weight_NK if 1 in weight_NK.stride() else weight_NK.contiguous()
    bias_N = None if bias_N is None else bias_N.contiguous()
    kernels().linear(get_num_threads(), *views(x, weight_NK, bias_N, out))
    return out


def linears(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    """One after the other: a replay calls the core at no cost."""
    return list(map(linear, itertools.repeat(x), weights, biases))


def gated_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], kind: Activation
) -> Tensor:
    return gated(linear(x, weights[0], biases[0]), linear(x, weights[1], biases[1]), kind)


def store(k_THD: Tensor, v_THD: Tensor, places_T: Tensor, keys: Tensor, values: Tensor) -> None:
    for pages, new in ((keys, k_THD), (values, v_THD)):
        if pages.is_contiguous():  # in a form that a replay can hand to the core
            pages.flatten(0, 1).index_copy_(0, places_T, new)
        else:
            pages[places_T // pages.shape[1], places_T % pages.shape[1]] = new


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


def new_sums(like: Tensor, shape: Sequence[int]) -> Tensor:
    return prepared(like.new_empty(shape, dtype=torch.long)).zero_()


def add_products(
    sums_XMN: Tensor, spoiled: Tensor, a_RM: Tensor, b_RN: Tensor, places_R: Tensor, ends_X: Tensor
) -> None:
    a_RM, b_RN = with_contiguous_rows(a_RM), with_contiguous_rows(b_RN)
    tensors = views(sums_XMN, spoiled, a_RM, b_RN, places_R, ends_X)
    kernels().add_products(get_num_threads(), *tensors)


def add_rows(
    sums_XN: Tensor,
    spoiled: Tensor,
    terms_RN: Tensor,
    factors_RN: Tensor | None,
    targets_R: Tensor | None,
) -> None:
    terms_RN = with_contiguous_rows(terms_RN)
    factors_RN = None if factors_RN is None else with_contiguous_rows(factors_RN)
    kernels().add_rows(get_num_threads(), *views(sums_XN, spoiled, terms_RN, factors_RN, targets_R))


def row_sum(x_RN: Tensor) -> Tensor:
    x_RN = with_contiguous_rows(x_RN)
    out = x_RN.new_empty(x_RN.shape[0], dtype=torch.float32)
    kernels().row_sum(get_num_threads(), *views(x_RN, out))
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
    tensors = views(x, weight_N, bias_N, None, None, out)
    kernels().norm(get_num_threads(), eps, center, weight_offset, *tensors)
    return out


def added_norm(
    first: Tensor,
    second: Tensor,
    weight_N: Tensor | None,
    eps: float,
    weight_offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    total = first.new_empty(first.shape, dtype=torch.promote_types(first.dtype, second.dtype))
    out = first.new_empty(first.shape, dtype=dtype)
    first, second = first.contiguous(), second.contiguous()
    weight_N = None if weight_N is None else weight_N.contiguous()
    tensors = views(total, weight_N, None, first, second, out)
    kernels().norm(get_num_threads(), eps, False, weight_offset, *tensors)
    return total, out


def norm_gradients(
    x: Tensor,
    grad: Tensor,
    carried: Tensor | None,
    weight_N: Tensor | None,
    eps: float,
    center: bool,
    weight_offset: float,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dweight, dbias = made = new_norm_gradients(x, weight_dtype, bias_dtype)
    x, grad, carried = _as_rows(x), _as_rows(grad), None if carried is None else _as_rows(carried)
    weight_N = None if weight_N is None else weight_N.contiguous()
    sums = (None if weight_dtype is None else dweight, None if bias_dtype is None else dbias)
    tensors = views(x, weight_N, grad, carried, dx, *sums)
    kernels().norm_backward(get_num_threads(), eps, center, weight_offset, *tensors)
    return made


def gated(gate: Tensor, up: Tensor, kind: Activation) -> Tensor:
    out = gate.new_empty(gate.shape)
    if not (gate.is_contiguous() and up.is_contiguous()):
        gate, up = _as_rows(gate), _as_rows(up)
    kernels().gated(get_num_threads(), _ACTIVATIONS[kind], *views(gate, up, out, None, None))
    return out


def gated_gradients(
    gate: Tensor, up: Tensor, grad: Tensor, kind: Activation
) -> tuple[Tensor, Tensor]:
    made = gate.new_empty(gate.shape), up.new_empty(up.shape)
    given = _as_rows(gate), _as_rows(up), _as_rows(grad)
    kernels().gated(get_num_threads(), _ACTIVATIONS[kind], *views(*given, *made))
    return made


def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, span: int, transposed: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    made = heads_inside(q, dtype), heads_inside(k, dtype)
    if not q.stride(-1) == k.stride(-1) == cos.stride(-1) == sin.stride(-1) == 1:
        q, k, cos, sin = map(with_contiguous_rows, (q, k, cos, sin))
    kernels().rotate(get_num_threads(), span, transposed, *views(q, k, cos, sin, *made))
    return made


def _powers(x_RN: Tensor) -> Tensor:
    """By torch's `exp`, which this numerics version's softmax has always had."""
    wide_RN = x_RN.float()
    return (wide_RN - wide_RN.amax(-1, keepdim=True)).exp().contiguous()


def softmax(x_RN: Tensor) -> Tensor:
    powers_RN = _powers(x_RN)
    return powers_RN.div_(row_sum(powers_RN)[:, None])


def route(
    logits_TX: Tensor, choices: int, normalize: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    chances_TX = _powers(logits_TX)
    weights_TC = logits_TX.new_empty((len(logits_TX), choices), dtype=dtype)
    chosen_TC = weights_TC.new_empty(weights_TC.shape, dtype=torch.long)
    kernels().route(get_num_threads(), normalize, *views(chances_TX, weights_TC, chosen_TC))
    return weights_TC, chosen_TC, chances_TX


def route_gradient(
    chances_TX: Tensor, chosen_TC: Tensor, grad_TC: Tensor, normalize: bool, dtype: torch.dtype
) -> Tensor:
    out = chances_TX.new_empty(chances_TX.shape, dtype=dtype)
    chances_TX, grad_TC = _as_rows(chances_TX), _as_rows(grad_TC)
    tensors = views(chances_TX, grad_TC, chosen_TC, out)
    kernels().route_backward(get_num_threads(), normalize, *tensors)
    return out


def sort_choices(chosen_TC: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    places_TC = chosen_TC.new_empty(chosen_TC.shape, dtype=torch.long)
    ends_X = chosen_TC.new_empty(experts, dtype=torch.int32)
    chosen_TC = chosen_TC.contiguous()
    kernels().sort_choices(*views(chosen_TC, places_TC, ends_X))
    return places_TC, ends_X


def combine_choices(
    rows_RN: Tensor, places_TC: Tensor, weights_TC: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = rows_RN.new_empty((len(places_TC), rows_RN.shape[1]), dtype=dtype)
    rows_RN, weights_TC = _as_rows(rows_RN), None if weights_TC is None else _as_rows(weights_TC)
    kernels().combine_choices(get_num_threads(), *views(out, rows_RN, places_TC, weights_TC))
    return out


def spread_choices(
    x_TN: Tensor,
    places_TC: Tensor,
    weights_TC: Tensor | None,
    others_RN: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    out, dots_TC = made = new_spread_choices(x_TN, places_TC, weights_TC, others_RN, dtype)
    x_TN, weights_TC = _as_rows(x_TN), None if weights_TC is None else _as_rows(weights_TC)
    others_RN = None if others_RN is None else _as_rows(others_RN)
    tensors = views(x_TN, out, places_TC, weights_TC, others_RN, dots_TC)
    kernels().spread_choices(get_num_threads(), *tensors)
    return made


def _activate(x: Tensor, grad: Tensor | None, kind: Activation) -> Tensor:
    x = x.contiguous()
    out = x.new_empty(x.shape)
    kernels().activation(get_num_threads(), _ACTIVATIONS[kind], *views(x, grad, out))
    return out


def activation(x: Tensor, kind: Activation) -> Tensor:
    return _activate(x, None, kind)


def activation_gradient(x: Tensor, grad: Tensor, kind: Activation) -> Tensor:
    return _activate(x, grad.contiguous(), kind)


def logprobs(logits_RV: Tensor, tokens_R: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logits_RV = with_contiguous_rows(logits_RV)
    out = logits_RV.new_empty(logits_RV.shape[0], dtype=torch.float32)
    statistics = out.new_empty(logits_RV.shape[0], 2)
    given, made = views(logits_RV, tokens_R), views(statistics, out)
    kernels().logprobs(get_num_threads(), *given, temperature, *made)
    return out, statistics


def logprobs_gradient(
    logits_RV: Tensor, tokens_R: Tensor, temperature: float, statistics: Tensor, grad_R: Tensor
) -> Tensor:
    logits_RV = with_contiguous_rows(logits_RV)
    out = logits_RV.new_empty(logits_RV.shape)
    given, others = views(logits_RV, tokens_R), views(statistics, grad_R, out)
    kernels().logprobs_backward(get_num_threads(), *given, temperature, *others)
    return out
