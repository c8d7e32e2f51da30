"""Activations and their derivatives. Every element goes through the same instructions."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import rounded
from attnpin.kernels.triton.rows import load_row

CHUNK = tl.constexpr(1024)

# gelu_tanh(x) is x * sigmoid(x * (_LINEAR + _CUBIC * x * x)).
_LINEAR = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(0.07135481627260025)


@triton.jit
def _sigmoid(x):
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1.0 + small)


@triton.jit
def _normal_cdf(x):
    return tl.fma(tl.erf(x * 0.7071067811865476), 0.5, 0.5)


@triton.jit
def _softplus(x):
    # log(1 + small) loses what 1 + small rounded off; the last term puts it back.
    small = tl.exp(-tl.abs(x))
    rounded = 1.0 + small
    return tl.maximum(x, 0.0) + (tl.log(rounded) + (small - (rounded - 1.0)) / rounded)


@triton.jit
def value_of(x, KIND: tl.constexpr):
    if KIND == "sigmoid":
        y = _sigmoid(x)
    elif KIND == "silu":
        y = x * _sigmoid(x)
    elif KIND == "gelu":
        y = x * _normal_cdf(x)
    elif KIND == "gelu_tanh":
        y = x * _sigmoid(x * tl.fma(x * x, _CUBIC, _LINEAR))
    else:
        tl.static_assert(KIND == "softplus", "unknown activation")
        y = _softplus(x)
    return y


@triton.jit
def slope_of(x, KIND: tl.constexpr):
    if KIND == "sigmoid":
        slope = _sigmoid(x) * _sigmoid(-x)
    elif KIND == "silu":
        slope = _sigmoid(x) * tl.fma(x, _sigmoid(-x), 1.0)
    elif KIND == "gelu":
        slope = tl.fma(x * 0.3989422804014327, tl.exp(-0.5 * x * x), _normal_cdf(x))
    elif KIND == "gelu_tanh":
        inner = x * tl.fma(x * x, _CUBIC, _LINEAR)
        bell = _sigmoid(inner) * _sigmoid(-inner)
        bend = tl.where(bell == 0.0, 0.0, bell * x * tl.fma(x * x, 3 * _CUBIC, _LINEAR))
        slope = _sigmoid(inner) + bend
    else:
        tl.static_assert(KIND == "softplus", "unknown activation")
        slope = _sigmoid(x)
    return slope


@triton.jit
def activation_kernel(x, grad, out, count, KIND: tl.constexpr):
    """The activation of `x`, or if there is a `grad`, the gradient of `x`."""
    offsets = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    valid = offsets < count
    values = tl.load(x + offsets, valid, 0.0).to(tl.float32)
    if grad is None:
        result = value_of(values, KIND)
    else:
        result = slope_of(values, KIND) * tl.load(grad + offsets, valid, 0.0).to(tl.float32)
    tl.store(out + offsets, result.to(out.dtype.element_ty), valid)


@triton.jit
def gated_kernel(gate, up, grad, out, dup, gate_strides, up_strides, N, KIND: tl.constexpr):
    """`activation(gate) * up`, or if there is a `grad`, the gradients of `gate` and `up`."""
    chunks = tl.cdiv(N, CHUNK)
    row = (tl.program_id(0) // chunks).to(tl.int64)
    column = tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)
    gates = load_row(gate + row * gate_strides[0], gate_strides[1], column, N, 0.0)
    ups = load_row(up + row * up_strides[0], up_strides[1], column, N, 0.0)
    values = rounded(value_of(gates, KIND), gate)
    if grad is None:
        result = values * ups
    else:
        given = load_row(grad + row * N, 1, column, N, 0.0)
        result = slope_of(gates, KIND) * rounded(given * ups, gate)
        tl.store(dup + row * N + column, (given * values).to(dup.dtype.element_ty), column < N)
    tl.store(out + row * N + column, result.to(out.dtype.element_ty), column < N)
