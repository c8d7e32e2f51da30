"""Rotary embedding, a program to a token. Each product is rounded, and then their sum."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import rounded
from attnpin.kernels.triton.rows import load_row

HEADS = tl.constexpr(8)  # at a time


@triton.jit
def _rotate_heads(
    x, strides, out, heads, batch, slot, factors, HALF: tl.constexpr, D: tl.constexpr
):
    low_cos, high_cos, into_low, into_high = factors
    column = tl.arange(0, low_cos.shape[1])[None, :]
    x += batch * strides[0] + slot * strides[2]
    out += tl.program_id(0).to(tl.int64) * heads * D
    for first in range(0, heads, HEADS):
        head = (first + tl.arange(0, HEADS)).to(tl.int64)[:, None]
        source, target = x + head * strides[1] + column, out + head * D + column
        valid = (head < heads) & (column < HALF)
        low = tl.load(source, valid, 0.0).to(tl.float32)
        high = tl.load(source + HALF, valid, 0.0).to(tl.float32)
        new_low = rounded(low * low_cos, out) + rounded(high * into_low, out)
        new_high = rounded(high * high_cos, out) + rounded(low * into_high, out)
        tl.store(target, new_low.to(out.dtype.element_ty), valid)
        tl.store(target + HALF, new_high.to(out.dtype.element_ty), valid)
        for start in range(2 * HALF, D, low_cos.shape[1]):
            valid = (head < heads) & (start + column < D)
            kept = tl.load(source + start, valid, 0.0).to(tl.float32)
            tl.store(target + start, kept.to(out.dtype.element_ty), valid)


@triton.jit
def rotary_kernel(
    q,
    k,
    cos,
    sin,
    q_out,
    k_out,
    q_strides,
    k_strides,
    cos_strides,
    sin_strides,
    q_heads,
    k_heads,
    slots,
    TRANSPOSED: tl.constexpr,
    ANGLES: tl.constexpr,
    HALF: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
):
    batch, slot = (tl.program_id(0) // slots).to(tl.int64), (tl.program_id(0) % slots).to(tl.int64)
    cos += batch * cos_strides[0] + slot * cos_strides[1]
    sin += batch * sin_strides[0] + slot * sin_strides[1]
    column = tl.arange(0, BLOCK)[None, :]
    # The high half has angles of its own, or else ANGLES is HALF.
    low_cos = load_row(cos, 1, column, HALF, 0.0)
    high_cos = load_row(cos + (ANGLES - HALF), 1, column, HALF, 0.0)
    low_sin = load_row(sin, 1, column, HALF, 0.0) * -1.0  # Triton's `-x` is `0 - x`, never -0
    high_sin = load_row(sin + (ANGLES - HALF), 1, column, HALF, 0.0)
    if TRANSPOSED:
        low_sin, high_sin = high_sin, low_sin
    factors = (low_cos, high_cos, low_sin, high_sin)
    _rotate_heads(q, q_strides, q_out, q_heads, batch, slot, factors, HALF, D)
    _rotate_heads(k, k_strides, k_out, k_heads, batch, slot, factors, HALF, D)
