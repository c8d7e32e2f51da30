"""The recurrence of the gated delta rule and Mamba-2, with a tile of the state in registers.

A program takes one sequence, one head and some of the state's columns (or, for the gradients of q
and k, some of its rows) through every token. The gradients' formulas are those of
csrc/recurrent/scan_backward.h. Their kernels take contiguous float32 tensors.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import sum_rows
from attnpin.kernels.triton.sequences import no_document, span_of, state_of, step

# The decay's gradient is a running sum, which starts afresh this often.
CHECKPOINT = tl.constexpr(64)


@triton.jit
def _program(H, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Its sequence, its head, and its share of WIDTH."""
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    number = tl.program_id(0).to(tl.int64)
    return number // tiles // H, number // tiles % H, number % tiles * TILE + tl.arange(0, TILE)


@triton.jit
def _load(x, strides, batch, slot, head, index, valid):
    start = x + batch * strides[0] + slot * strides[1] + head * strides[2]
    return tl.load(start + index.to(tl.int64) * strides[3], valid, 0.0).to(tl.float32)


@triton.jit
def _unit(x):
    return x * tl.div_rn(1.0, tl.sqrt_rn(sum_rows((x * x)[None, :]) + 1e-6))


@triton.jit
def _decay(g):
    return tl.where(g < -60.0, 0.0, tl.exp(g))


@triton.jit
def _state(states, strides, place, head, row, column):
    start = states + place * strides[0] + head * strides[1]
    return start + row.to(tl.int64) * strides[2] + column


@triton.jit
def scan_kernel(
    inputs, strides, skip, initial, initial_strides, division, out, errors, final, final_strides,
    scale, S, H, G, P, K: tl.constexpr, V: tl.constexpr, ALL_ROWS: tl.constexpr,
    TILE: tl.constexpr, NORMALIZE: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """`inputs` are q, k, v, g and beta. Writes `out`, or for the backward pass `v - r`."""
    sequence, head, column = _program(H, V, TILE)
    batch, begin, end = span_of(division, sequence, S)
    place, reads, writes = state_of(division, sequence, begin, end, P)
    row, group = tl.arange(0, ALL_ROWS), head // (H // G)
    inside = (column < V)[:, None] & (row < K)[None, :]
    state_VK = tl.zeros((TILE, ALL_ROWS), tl.float32)
    if initial is not None:
        held = _state(initial, initial_strides, place, head, row[None, :], column[:, None])
        state_VK = tl.load(held, inside & reads, 0.0)
    document = no_document()
    for slot in range(begin, end):
        real, restarts, document = step(division, batch * S + slot, document)
        rows, columns = real & (row < K), real & (column < V)
        k = _load(inputs[1], strides[1], batch, slot, group, row, rows)
        v = _load(inputs[2], strides[2], batch, slot, head, column, columns)
        decay = _decay(_load(inputs[3], strides[3], batch, slot, head, row, rows))
        beta = _load(inputs[4], strides[4], batch, slot, head, head * 0, real)
        if NORMALIZE:
            k = _unit(k)
        decayed_VK = tl.where(restarts, 0.0, state_VK) * decay[None, :]
        error = v
        if DELTA:
            error = v - sum_rows(decayed_VK * k[None, :])
        updated_VK = tl.fma((error * beta)[:, None], k[None, :], decayed_VK)
        state_VK = tl.where(real, updated_VK, state_VK)
        at = ((batch * S + slot) * H + head) * V + column
        if out is None:
            tl.store(errors + at, error, columns)
        else:
            q = _load(inputs[0], strides[0], batch, slot, group, row, rows)
            if NORMALIZE:
                q = _unit(q)
            y = sum_rows(state_VK * q[None, :]) * scale
            if skip is not None:
                y = tl.fma(tl.load(skip + head), v, y)
            tl.store(out + at, y.to(out.dtype.element_ty), columns)
    if final is not None:
        tl.debug_barrier()  # it may be `initial`, which every thread must have read
        held = _state(final, final_strides, place, head, row[None, :], column[:, None])
        tl.store(held, state_VK, inside & writes)


@triton.jit
def _vector(x, token, heads, head, index, real, WIDTH: tl.constexpr):
    return tl.load(x + (token * heads + head) * WIDTH + index, real & (index < WIDTH), 0.0)


@triton.jit
def _decay_at(g, token, H, head, row, real, DECAYS: tl.constexpr):
    return _decay(_vector(g, token, H, head, row % DECAYS, real, DECAYS))


@triton.jit
def value_gradient_kernel(
    q, k, g, beta, dout, dfinal, division, du, dinitial, S, H, G, K: tl.constexpr, V: tl.constexpr,
    DECAYS: tl.constexpr, ALL_ROWS: tl.constexpr, TILE: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    sequence, head, column = _program(H, V, TILE)
    batch, begin, end = span_of(division, sequence, S)
    row, group = tl.arange(0, ALL_ROWS), head // (H // G)
    inside = (column < V)[:, None] & (row < K)[None, :]
    in_state = ((sequence * H + head) * K + row[None, :]) * V + column[:, None]
    future_VK = tl.zeros((TILE, ALL_ROWS), tl.float32)
    if dfinal is not None:
        future_VK = tl.load(dfinal + in_state, inside, 0.0)
    document = no_document()
    for back in range(begin, end):
        token = batch * S + (begin + end - 1 - back)
        real, restarts, document = step(division, token, document)
        q_K = _vector(q, token, G, group, row, real, K)
        k_K = _vector(k, token, G, group, row, real, K)
        dout_V = _vector(dout, token, H, head, column, real, V)
        future_VK = tl.fma(dout_V[:, None], q_K[None, :], tl.where(restarts, 0.0, future_VK))
        du_V = sum_rows(future_VK * k_K[None, :])
        tl.store(du + (token * H + head) * V + column, du_V, real & (column < V))
        if DELTA:
            dr_V = du_V * -tl.load(beta + token * H + head, real, 0.0)
            future_VK = tl.fma(tl.where(real, dr_V, 0.0)[:, None], k_K[None, :], future_VK)
        future_VK *= _decay_at(g, token, H, head, row, real, DECAYS)[None, :]
    if dinitial is not None:
        tl.store(dinitial + in_state, future_VK, inside)


@triton.jit
def key_gradient_kernel(
    q, k, g, update, dr, dout, initial, dfinal, division, checkpoints, later, dq, dk, dg, S, H, G,
    K: tl.constexpr, V: tl.constexpr, DECAYS: tl.constexpr, ALL_COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Back for `later`, which is `F u`, then forward. dq and dk lack each token's own part."""
    sequence, head, row = _program(H, K, TILE)
    batch, begin, end = span_of(division, sequence, S)
    column, group = tl.arange(0, ALL_COLUMNS), head // (H // G)
    inside = (row < K)[:, None] & (column < V)[None, :]
    in_head = (head * K + row[:, None]) * V + column[None, :]
    size = tl.cast(H, tl.int64) * K * V
    checkpoints += batch * ((S + CHECKPOINT - 1) // CHECKPOINT) * size
    future_KV = tl.zeros((TILE, ALL_COLUMNS), tl.float32)
    if dfinal is not None:
        future_KV = tl.load(dfinal + sequence * size + in_head, inside, 0.0)
    document = no_document()
    for back in range(begin, end):
        slot = begin + end - 1 - back
        token = batch * S + slot
        real, restarts, document = step(division, token, document)
        future_KV = tl.where(restarts, 0.0, future_KV)
        dk_K = sum_rows(future_KV * _vector(update, token, H, head, column, real, V)[None, :])
        tl.store(later + (token * H + head) * K + row, dk_K, real & (row < K))
        q_K = _vector(q, token, G, group, row, real, K)
        dout_V = _vector(dout, token, H, head, column, real, V)
        future_KV = tl.fma(q_K[:, None], dout_V[None, :], future_KV)
        if dr is not None:
            k_K = _vector(k, token, G, group, row, real, K)
            dr_V = _vector(dr, token, H, head, column, real, V)
            future_KV = tl.fma(k_K[:, None], dr_V[None, :], future_KV)
        future_KV *= _decay_at(g, token, H, head, row, real, DECAYS)[:, None]
        if slot % CHECKPOINT == 0:
            tl.store(checkpoints + slot // CHECKPOINT * size + in_head, future_KV, inside)
    tl.debug_barrier()  # a thread reads below what another has written
    state_KV = tl.zeros((TILE, ALL_COLUMNS), tl.float32)
    if initial is not None:
        state_KV = tl.load(initial + sequence * size + in_head, inside, 0.0)
    dg_K = sum_rows(future_KV * state_KV)
    document = no_document()
    for forth in range(begin, end):
        slot = tl.cast(forth, tl.int64)
        token = batch * S + slot
        real, restarts, document = step(division, token, document)
        if slot % CHECKPOINT == 0:
            kept_KV = tl.load(checkpoints + slot // CHECKPOINT * size + in_head, inside, 0.0)
            dg_K = sum_rows(kept_KV * state_KV)
        at, rows = (token * H + head) * K + row, real & (row < K)
        q_K = _vector(q, token, G, group, row, real, K)
        k_K = _vector(k, token, G, group, row, real, K)
        decay_K = _decay_at(g, token, H, head, row, real, DECAYS)
        state_KV = tl.where(restarts, 0.0, state_KV) * decay_K[:, None]
        dg_K = tl.where(restarts | (decay_K == 0.0), 0.0, dg_K)
        dq_K = sum_rows(state_KV * _vector(dout, token, H, head, column, real, V)[None, :])
        past_K = tl.zeros((TILE,), tl.float32)
        if dr is not None:
            past_K = sum_rows(state_KV * _vector(dr, token, H, head, column, real, V)[None, :])
        later_K = tl.load(later + at, rows, 0.0)
        tl.store(dg + at, dg_K, rows)
        tl.store(dq + at, dq_K, rows)
        tl.store(dk + at, past_K + later_K, rows)
        dg_K = tl.where(real, tl.fma(k_K, later_K - past_K, dg_K - q_K * dq_K), dg_K)
        update_V = _vector(update, token, H, head, column, real, V)
        state_KV = tl.fma(k_K[:, None], update_V[None, :], state_KV)
