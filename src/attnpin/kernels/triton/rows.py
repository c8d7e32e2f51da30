"""Reductions over rows, a program to a row.

A row is read in chunks whose size follows its length alone. Chunks are added lane by lane, from
left to right, and the lanes are then folded in a fixed tree.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import finite_or_zero, sum_rows


@triton.jit
def _row(x, strides):
    return x + tl.program_id(0).to(tl.int64) * strides[0]


@triton.jit
def load_row(row, stride, column, N, other):
    return tl.load(row + column.to(tl.int64) * stride, column < N, other).to(tl.float32)


@triton.jit
def fold(lanes):
    return tl.sum(sum_rows(lanes[None, :]), 0)


@triton.jit
def row_sum_kernel(x, out, strides, N, CHUNK: tl.constexpr):
    row, lanes = _row(x, strides), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, N, CHUNK):
        lanes += load_row(row, strides[1], start + tl.arange(0, CHUNK), N, 0.0)
    tl.store(out + tl.program_id(0), fold(lanes))


@triton.jit
def softmax_kernel(x, out, strides, N, CHUNK: tl.constexpr):
    row = _row(x, strides)
    top = float("-inf")
    for start in range(0, N, CHUNK):
        values = load_row(row, strides[1], start + tl.arange(0, CHUNK), N, float("-inf"))
        top = tl.maximum(top, tl.max(values, 0))
    lanes = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, N, CHUNK):
        column = start + tl.arange(0, CHUNK)
        lanes += tl.exp(load_row(row, strides[1], column, N, float("-inf")) - top)
    total = fold(lanes)
    out += tl.program_id(0).to(tl.int64) * N
    for start in range(0, N, CHUNK):
        column = start + tl.arange(0, CHUNK)
        powers = tl.exp(load_row(row, strides[1], column, N, float("-inf")) - top)
        tl.store(out + column, tl.div_rn(powers, total), column < N)


@triton.jit
def _pair(statistics):
    return statistics + tl.program_id(0).to(tl.int64) * 2


@triton.jit
def _coldness(temperatures, temperature):
    if temperatures is not None:
        temperature = tl.load(temperatures + tl.program_id(0))
    return tl.div_rn(1.0, temperature)


@triton.jit
def logprobs_kernel(
    logits, tokens, out, statistics, temperatures, strides, N, temperature, CHUNK: tl.constexpr
):
    row = _row(logits, strides)
    token = tl.load(tokens + tl.program_id(0))
    known = (token >= 0) & (token < N)
    tl.device_assert(known, "attnpin: a token lies outside the vocabulary")
    coldness = _coldness(temperatures, temperature)
    top, lanes = float("-inf"), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, N, CHUNK):
        values = load_row(row, strides[1], start + tl.arange(0, CHUNK), N, float("-inf"))
        new_top = tl.maximum(top, tl.max(values, 0))
        shift = finite_or_zero(new_top)
        decay = tl.exp((top - shift) * coldness)
        lanes = tl.fma(lanes, decay, tl.exp((values - shift) * coldness))
        top = new_top
    log_total = tl.log(fold(lanes))
    chosen = tl.load(row + token * strides[1], known, float("nan")).to(tl.float32)
    tl.store(out + tl.program_id(0), (chosen - top) * coldness - log_total)
    tl.store(_pair(statistics), top)
    tl.store(_pair(statistics) + 1, log_total)


@triton.jit
def logprobs_gradient_kernel(
    logits,
    tokens,
    statistics,
    grad,
    out,
    temperatures,
    strides,
    N,
    temperature,
    CHUNK: tl.constexpr,
):
    row = _row(logits, strides)
    token = tl.load(tokens + tl.program_id(0))
    top, log_total = tl.load(_pair(statistics)), tl.load(_pair(statistics) + 1)
    coldness = _coldness(temperatures, temperature)
    factor = tl.load(grad + tl.program_id(0)).to(tl.float32) * coldness
    out += tl.program_id(0).to(tl.int64) * N
    for start in range(0, N, CHUNK):
        column = start + tl.arange(0, CHUNK)
        chances = tl.exp(
            tl.fma(load_row(row, strides[1], column, N, 0.0) - top, coldness, -log_total)
        )
        gradient = (tl.where(column == token, 1.0, 0.0) - chances) * factor
        tl.store(out + column, gradient.to(out.dtype.element_ty), column < N)
