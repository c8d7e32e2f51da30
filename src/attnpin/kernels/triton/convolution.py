"""The short causal convolution, with the last inputs in registers.

A program takes one sequence and some channels through every token. Its window is a tuple of the
last KEPT + 1 inputs, of which the state holds all but the oldest.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

import triton
import triton.language as tl

from attnpin.kernels.triton.activations import slope_of, value_of
from attnpin.kernels.triton.sequences import no_document, span_of, state_of, step

BAND = tl.constexpr(128)


@triton.jit
def _program(C):
    number, bands = tl.program_id(0).to(tl.int64), (C + BAND - 1) // BAND
    return number // bands, number % bands * BAND + tl.arange(0, BAND)


@triton.jit
def _zeros(COUNT: tl.constexpr):
    rows = ()
    for _ in tl.static_range(COUNT):
        rows += (tl.zeros((BAND,), tl.float32),)
    return rows


@triton.jit
def _rows(starts, stride, valid, COUNT: tl.constexpr):
    rows = ()
    for i in tl.static_range(COUNT):
        rows += (tl.load(starts + i * tl.cast(stride, tl.int64), valid, 0.0).to(tl.float32),)
    return rows


@triton.jit
def convolution_kernel(
    x, strides, weight, weight_strides, bias, initial, initial_strides, division, out, final,
    final_strides, dout, dweights, S, C, P, W: tl.constexpr, KEPT: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    """With `dout`, `out` gets the gradient before the activation, and `dweights` `[N, W + 1, C]`
    each sequence's share of those of the weights and the bias."""
    sequence, channel = _program(C)
    batch, begin, end = span_of(division, sequence, S)
    place, reads, writes = state_of(division, sequence, begin, end, P)
    valid = channel < C
    taps = _rows(weight + channel * weight_strides[0], weight_strides[1], valid, W)
    offset = tl.zeros((BAND,), tl.float32)
    if bias is not None:
        offset = tl.load(bias + channel, valid, 0.0).to(tl.float32)
    window, shares = _zeros(KEPT + 1), _zeros(W + 1)
    if initial is not None:
        held = initial + place * initial_strides[0] + channel
        window = _zeros(1) + _rows(held, initial_strides[1], valid & reads, KEPT)
    document = no_document()
    for slot in range(begin, end):
        real, restarts, document = step(division, batch * S + slot, document)
        start = x + batch * strides[0] + slot * strides[1]
        newest = tl.load(start + channel * strides[2], valid & real, 0.0).to(tl.float32)
        moved = ()
        for i in tl.static_range(KEPT):
            moved += (tl.where(real, tl.where(restarts, 0.0, window[i + 1]), window[i]),)
        window = moved + (tl.where(real, newest, window[KEPT]),)  # noqa: RUF005
        y = offset
        for i in tl.static_range(W):
            y = tl.fma(taps[i], window[KEPT + 1 - W + i], y)
        at = (batch * S + slot) * C + channel
        if dout is None:
            if SILU:
                y = value_of(y, "silu")
        else:
            given = tl.load(dout + at, valid & real, 0.0).to(tl.float32)
            y = given * slope_of(y, "silu") if SILU else given
            added = ()
            for i in tl.static_range(W):
                added += (
                    tl.where(real, tl.fma(y, window[KEPT + 1 - W + i], shares[i]), shares[i]),
                )
            shares = added + (tl.where(real, shares[W] + y, shares[W]),)  # noqa: RUF005
        tl.store(out + at, y.to(out.dtype.element_ty), valid & real)
    if final is not None:
        tl.debug_barrier()  # it may be `initial`, which every thread must have read
        for i in tl.static_range(KEPT):
            row = final + place * final_strides[0] + i * tl.cast(final_strides[1], tl.int64)
            tl.store(row + channel, window[i + 1].to(final.dtype.element_ty), valid & writes)
    if dout is not None:
        for i in tl.static_range(W + 1):
            tl.store(dweights + (sequence * (W + 1) + i) * C + channel, shares[i], valid)


@triton.jit
def input_gradient_kernel(
    dsums, weight, weight_strides, dfinal, division, dx, dinitial, S, C, W: tl.constexpr,
    KEPT: tl.constexpr,
):  # fmt: skip
    """Takes the window's gradient back through the tokens."""
    sequence, channel = _program(C)
    batch, begin, end = span_of(division, sequence, S)
    valid = channel < C
    taps = _rows(weight + channel * weight_strides[0], weight_strides[1], valid, W)
    dwindow = _zeros(KEPT + 1)
    if dfinal is not None:
        dwindow = _zeros(1) + _rows(dfinal + sequence * KEPT * C + channel, C, valid, KEPT)
    document = no_document()
    for back in range(begin, end):
        token = batch * S + (begin + end - 1 - back)
        real, restarts, document = step(division, token, document)
        dsum = tl.load(dsums + token * C + channel, valid & real, 0.0)
        totals = ()
        for i in tl.static_range(KEPT + 1):
            total = tl.where(restarts, 0.0, dwindow[i])
            if i >= KEPT + 1 - W:
                total = tl.fma(taps[i - (KEPT + 1 - W)], dsum, total)
            totals += (total,)
        tl.store(dx + token * C + channel, totals[KEPT].to(dx.dtype.element_ty), valid & real)
        moved = _zeros(1)
        for i in tl.static_range(KEPT):
            moved += (tl.where(real, totals[i], dwindow[i + 1]),)
        dwindow = moved
    if dinitial is not None:
        for i in tl.static_range(KEPT):
            row = dinitial + (sequence * KEPT + i) * C
            tl.store(row + channel, dwindow[i + 1].to(dinitial.dtype.element_ty), valid)
