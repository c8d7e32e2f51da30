"""The invariant primitives on a GPU. `attnpin.kernels.primitives` says what each one does."""

import math
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.primitives import Activation
from attnpin.kernels.triton import activations, matmul, rows
from attnpin.kernels.triton.launch import as_constants, ceil_div, contiguous, launch, power_of_two
from attnpin.kernels.triton.tiles import ProductTile, product_tile


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _multiply(kernel: Any, programs: int, tile: ProductTile, *arguments: Any, **named: Any) -> None:
    options = {"TILE": as_constants(tile), "num_warps": tile.warps, "num_stages": tile.stages}
    launch(kernel, programs, arguments[0].device, *arguments, **named, **options)


def _batched(a_BMK: Tensor, b_BKN: Tensor, bias_N: Tensor | None, out: Tensor) -> Tensor:
    (batch, M, K), N = a_BMK.shape, b_BKN.shape[2]
    tile = product_tile(out.device, out.dtype, batch, M, N)
    # A lone matrix's batch stride would only make Triton compile the kernel again.
    strides = [(x.stride(0) if batch > 1 else 0, *x.stride()[1:]) for x in (a_BMK, b_BKN)]
    arguments = (a_BMK, b_BKN, contiguous(bias_N), out, *strides, M, N, K)
    programs = batch * tile.covering(M, N)
    _multiply(matmul.matmul_kernel, programs, tile, *arguments, WHOLE=tile.divides(K))
    return out


def linear(x: Tensor, weight_NK: Tensor, bias_N: Tensor | None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], weight_NK.shape[0])
    return _batched(_matrix(x)[None], weight_NK.T[None], bias_N, out)


def batched_matmul(a_BMK: Tensor, b_BKN: Tensor) -> Tensor:
    return _batched(a_BMK, b_BKN, None, a_BMK.new_empty(*a_BMK.shape[:2], b_BKN.shape[2]))


def _checked_ends(ends_X: Tensor, M: int) -> Tensor:
    ends_X = ends_X.contiguous()
    launch(matmul.check_ends_kernel, len(ends_X), ends_X.device, ends_X, M, debug=True, num_warps=1)
    return ends_X


def grouped_matmul(a_MK: Tensor, b_XKN: Tensor, ends_X: Tensor) -> Tensor:
    M, (X, K, N) = a_MK.shape[0], b_XKN.shape
    out = a_MK.new_zeros(M, N)
    tile = product_tile(out.device, out.dtype, X, ceil_div(M, max(X, 1)), N)
    programs = (M // tile.rows + X) * ceil_div(N, tile.columns) if X else 0
    tensors = (a_MK, b_XKN, _checked_ends(ends_X, M), out)
    arguments = (*tensors, a_MK.stride(), b_XKN.stride(), M, N, K, X)
    _multiply(matmul.grouped_matmul_kernel, programs, tile, *arguments, WHOLE=tile.divides(K))
    return out


def grouped_outer(a_MK: Tensor, b_MN: Tensor, ends_X: Tensor) -> Tensor:
    (M, K), N, X = a_MK.shape, b_MN.shape[1], len(ends_X)
    out = a_MK.new_empty(X, K, N)
    tile = product_tile(out.device, out.dtype, X, K, N)
    arguments = (a_MK, b_MN, _checked_ends(ends_X, M), out, a_MK.stride(), b_MN.stride(), M, N, K)
    _multiply(matmul.grouped_outer_kernel, X * tile.covering(K, N), tile, *arguments)
    return out


def _each_row(
    kernel: Any, x_RN: Tensor, tensors: tuple[Tensor | None, ...], *scalars: Any, **named: Any
) -> None:
    count, N = x_RN.shape
    chunk = min(power_of_two(N), 4096)
    arguments = (x_RN, *tensors, x_RN.stride(), N, *scalars)
    warps = max(chunk // 512, 1)
    launch(kernel, count, x_RN.device, *arguments, **named, CHUNK=chunk, num_warps=warps)


def row_sum(x_RN: Tensor) -> Tensor:
    out = x_RN.new_empty(len(x_RN), dtype=torch.float32)
    _each_row(rows.row_sum_kernel, x_RN, (out,))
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
    tensors = (contiguous(weight_N), contiguous(bias_N), out)
    _each_row(
        rows.norm_kernel, _matrix(x), tensors, float(eps), float(weight_offset), CENTER=center
    )
    return out


def _activate(x: Tensor, grad: Tensor | None, kind: Activation) -> Tensor:
    out = x.new_empty(x.shape)
    programs = ceil_div(x.numel(), activations.CHUNK.value)
    arguments = (x.contiguous(), contiguous(grad), out, x.numel(), kind)
    launch(activations.activation_kernel, programs, x.device, *arguments)
    return out


def activation(x: Tensor, kind: Activation) -> Tensor:
    return _activate(x, None, kind)


def activation_gradient(x: Tensor, grad: Tensor, kind: Activation) -> Tensor:
    return _activate(x, grad, kind)


def _by_row_or_not(temperature: float | Tensor) -> tuple[Tensor | None, float]:
    if isinstance(temperature, Tensor):
        return temperature.contiguous(), 1.0
    return None, float(temperature)


def logprobs(
    logits_RV: Tensor, tokens_R: Tensor, temperature: float | Tensor
) -> tuple[Tensor, Tensor]:
    out = logits_RV.new_empty(len(logits_RV), dtype=torch.float32)
    statistics = out.new_empty(len(out), 2)
    by_row, for_all = _by_row_or_not(temperature)
    tensors = (tokens_R.contiguous(), out, statistics, by_row)
    _each_row(rows.logprobs_kernel, logits_RV, tensors, for_all, debug=True)
    return out, statistics


def logprobs_gradient(
    logits_RV: Tensor,
    tokens_R: Tensor,
    temperature: float | Tensor,
    statistics: Tensor,
    grad_R: Tensor,
) -> Tensor:
    out = logits_RV.new_empty(logits_RV.shape)
    by_row, for_all = _by_row_or_not(temperature)
    tensors = (tokens_R.contiguous(), statistics.contiguous(), grad_R.contiguous(), out, by_row)
    _each_row(rows.logprobs_gradient_kernel, logits_RV, tensors, for_all)
    return out
