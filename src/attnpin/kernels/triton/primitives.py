"""The invariant primitives on a GPU. `attnpin.kernels.primitives` says what each one does."""

from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.primitives import (
    Activation,
    heads_inside,
    new_norm_gradients,
    new_spread_choices,
)
from attnpin.kernels.triton import activations, norms, products, rotary, routing, rows
from attnpin.kernels.triton.launch import as_matrix, ceil_div, contiguous, launch, power_of_two
from attnpin.kernels.triton.products import batched_matmul as batched_matmul
from attnpin.kernels.triton.products import grouped_matmul as grouped_matmul
from attnpin.kernels.triton.products import grouped_outer as grouped_outer
from attnpin.kernels.triton.products import linear as linear
from attnpin.kernels.triton.products import linears as linears
from attnpin.kernels.triton.stores import store as store
from attnpin.kernels.triton.sums import add_products as add_products
from attnpin.kernels.triton.sums import add_rows as add_rows
from attnpin.kernels.triton.sums import new_sums as new_sums

_GRADIENT_ROWS = 16  # for each program of a norm's backward pass


def _warps(lanes: int) -> int:
    return max(power_of_two(lanes) // 512, 1)


def _each_row(
    kernel: Any, x_RN: Tensor, tensors: tuple[Tensor | None, ...], *scalars: Any, **named: Any
) -> None:
    count, N = x_RN.shape
    chunk = min(power_of_two(N), 4096)
    arguments = (x_RN, *tensors, x_RN.stride(), N, *scalars)
    launch(kernel, count, x_RN.device, *arguments, **named, CHUNK=chunk, num_warps=_warps(chunk))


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
    tensors = (None, None, contiguous(weight_N), contiguous(bias_N), out)
    scalars = float(eps), float(weight_offset)
    _each_row(norms.norm_kernel, as_matrix(x), tensors, *scalars, CENTER=center)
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
    tensors = (second.contiguous(), total, contiguous(weight_N), None, out)
    scalars = float(eps), float(weight_offset)
    _each_row(norms.norm_kernel, as_matrix(first), tensors, *scalars, CENTER=False)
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
    dx, *sums = made = new_norm_gradients(x, weight_dtype, bias_dtype)
    N = x.shape[-1]
    count = x.numel() // max(N, 1)
    programs = ceil_div(count, _GRADIENT_ROWS)
    shares = [x.new_empty(programs, N, dtype=torch.float32) if len(y) else None for y in sums]
    given = map(contiguous, (x, grad, carried, weight_N))
    arguments = (*given, dx, *shares, count, N, float(eps), float(weight_offset), center)
    tile = _GRADIENT_ROWS, min(power_of_two(N), 256)
    launch(norms.norm_gradient_kernel, programs, x.device, *arguments, *tile, num_warps=8)
    for each, out in zip(shares, sums, strict=True):
        arguments = (each, out, programs, N, 128, 16)
        launch(norms.column_sum_kernel, ceil_div(len(out), 16), x.device, *arguments)
    return made


def _gate(gate: Tensor, up: Tensor, tensors: tuple[Tensor | None, ...], kind: Activation) -> None:
    gate_RN, up_RN = as_matrix(gate), as_matrix(up)
    count, N = gate_RN.shape
    arguments = (gate_RN, up_RN, *tensors, gate_RN.stride(), up_RN.stride(), N, kind)
    programs = count * ceil_div(N, activations.CHUNK.value)
    launch(activations.gated_kernel, programs, gate.device, *arguments)


def gated(gate: Tensor, up: Tensor, kind: Activation) -> Tensor:
    out = gate.new_empty(gate.shape)
    _gate(gate, up, (None, out, None), kind)
    return out


def gated_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], kind: Activation
) -> Tensor:
    if (out := products.gated_linear(x, weights, biases, kind)) is not None:
        return out
    gate, up = linears(x, weights, biases)
    return gated(gate, up, kind)


def gated_gradients(
    gate: Tensor, up: Tensor, grad: Tensor, kind: Activation
) -> tuple[Tensor, Tensor]:
    made = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _gate(gate, up, (grad.contiguous(), *made), kind)
    return made


def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, span: int, transposed: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    made = heads_inside(q, dtype), heads_inside(k, dtype)
    given = [x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, cos, sin)]
    # A stride that is never stepped would only make Triton compile the kernel again.
    strides = [(x.stride(0) * (len(x) > 1), *x.stride()[1:-1]) for x in given]
    (batch, heads, slots, dim), half = q.shape, span // 2
    sizes = (heads, k.shape[1], slots, transposed, cos.shape[2], half, dim, power_of_two(half))
    launch(rotary.rotary_kernel, batch * slots, q.device, *given, *made, *strides, *sizes)
    return made


def softmax(x_RN: Tensor) -> Tensor:
    out = x_RN.new_empty(x_RN.shape, dtype=torch.float32)
    _each_row(rows.softmax_kernel, x_RN, (out,))
    return out


def route(
    logits_TX: Tensor, choices: int, normalize: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, experts = logits_TX.shape
    made = (
        logits_TX.new_empty(tokens, choices, dtype=dtype),
        logits_TX.new_empty(tokens, choices, dtype=torch.long),
        logits_TX.new_empty(tokens, experts, dtype=torch.float32),
    )
    sizes = (experts, choices, normalize, power_of_two(experts), power_of_two(choices))
    arguments = (logits_TX.contiguous(), *made, *sizes)
    launch(routing.route_kernel, tokens, logits_TX.device, *arguments, num_warps=_warps(experts))
    return made


def route_gradient(
    chances_TX: Tensor, chosen_TC: Tensor, grad_TC: Tensor, normalize: bool, dtype: torch.dtype
) -> Tensor:
    (tokens, experts), out = chances_TX.shape, chances_TX.new_empty(chances_TX.shape, dtype=dtype)
    given = map(contiguous, (chances_TX, chosen_TC, grad_TC))
    arguments = (*given, out, experts, chosen_TC.shape[1], normalize, power_of_two(experts))
    launch(routing.route_gradient_kernel, tokens, out.device, *arguments, num_warps=_warps(experts))
    return out


def sort_choices(chosen_TC: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    places_TC = chosen_TC.new_empty(chosen_TC.shape, dtype=torch.long)
    ends_X = chosen_TC.new_empty(experts, dtype=torch.int32)
    arguments = (chosen_TC.contiguous(), places_TC, ends_X, chosen_TC.numel(), experts, 2048)
    launch(routing.sort_kernel, experts + 1, chosen_TC.device, *arguments, num_warps=8)
    return places_TC, ends_X


def combine_choices(
    rows_RN: Tensor, places_TC: Tensor, weights_TC: Tensor | None, dtype: torch.dtype
) -> Tensor:
    (tokens, choices), N = places_TC.shape, rows_RN.shape[1]
    out, chunk = rows_RN.new_empty(tokens, N, dtype=dtype), min(power_of_two(N), 1024)
    arguments = (*map(contiguous, (rows_RN, places_TC, weights_TC)), out, choices, N, chunk)
    launch(routing.combine_kernel, tokens * ceil_div(N, chunk), out.device, *arguments)
    return out


def spread_choices(
    x_TN: Tensor,
    places_TC: Tensor,
    weights_TC: Tensor | None,
    others_RN: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    made, N = new_spread_choices(x_TN, places_TC, weights_TC, others_RN, dtype), x_TN.shape[1]
    given = map(contiguous, (x_TN, places_TC, weights_TC, others_RN))
    arguments = (*given, *made, places_TC.shape[1], N, min(power_of_two(N), 1024))
    launch(routing.spread_kernel, places_TC.numel(), x_TN.device, *arguments)
    return made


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
