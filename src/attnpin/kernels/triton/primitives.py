"""The invariant primitives on a GPU. `attnpin.kernels.primitives` says what each one does."""

from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.primitives import Activation
from attnpin.kernels.triton import activations, rows
from attnpin.kernels.triton.launch import as_matrix, ceil_div, contiguous, launch, power_of_two
from attnpin.kernels.triton.products import batched_matmul as batched_matmul
from attnpin.kernels.triton.products import grouped_matmul as grouped_matmul
from attnpin.kernels.triton.products import grouped_outer as grouped_outer
from attnpin.kernels.triton.products import linear as linear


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
        rows.norm_kernel, as_matrix(x), tensors, float(eps), float(weight_offset), CENTER=center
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
