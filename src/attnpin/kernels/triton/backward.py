"""The backward pass: one kernel for the gradient of q, then one for those of k and v.

Each recomputes the weights, so that every gradient is summed by one program, in one order, with
no atomics.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import LOG2_E, dot, sum_rows
from attnpin.kernels.triton.geometry import (
    edge_count,
    edge_start,
    keys_at,
    locate,
    queries_at,
    query_tile,
    sweep,
    turns,
)
from attnpin.kernels.triton.memory import (
    key_starts,
    load_keys,
    load_tile,
    query_starts,
    statistic_offsets,
    store_tile,
)
from attnpin.kernels.triton.records import Sizes
from attnpin.kernels.triton.scores import score, weigh


@triton.jit
def _add_query_gradient(dq_QD, start, end, inputs, EDGE: tl.constexpr, V: tl.constexpr):
    q_QD, d_out_QE, shift_Q, delta_Q, k, v, queries, place, index, terms, sizes = inputs
    keys = keys_at(start, end, place, index, V)
    k_KD, v_KE = load_keys(k, v, keys, place, index, EDGE, V)
    dots_QK = dot(q_QD, tl.trans(k_KD))
    scores_QK, derivative_QK = score(dots_QK, queries, keys, place, terms, sizes, 1, EDGE, V)
    weights_QK = weigh(scores_QK, shift_Q[:, None], terms, V)
    d_scores_QK = weights_QK * (dot(d_out_QE, tl.trans(v_KE)) - delta_Q[:, None]) * derivative_QK
    return dot(d_scores_QK.to(k_KD.dtype), k_KD, dq_QD)


@triton.jit
def _query_gradient(tensors, rows, route, place, index, terms, sizes, V: tl.constexpr):
    """Also leaves each row's `shift`, for `weigh`, and `delta = out . d_out - d_lse`."""
    q, k, v, out, d_out, dq, lse, d_lse, shift, delta = tensors
    valid = rows.valid
    q_QD = load_tile(query_starts(q, rows, place), valid, V.head_dim, V.head_block, True)
    out_QE = load_tile(query_starts(out, rows, place), valid, V.value_dim, V.value_block, True)
    d_out_QE = load_tile(query_starts(d_out, rows, place), valid, V.value_dim, V.value_block, True)
    offsets = statistic_offsets(rows, place, sizes, V)
    delta_Q = sum_rows(out_QE.to(tl.float32) * d_out_QE.to(tl.float32))
    delta_Q -= tl.load(d_lse + offsets, valid, 0.0)
    lse_Q = tl.load(lse + offsets, valid, 0.0)
    unseen_Q = lse_Q == float("-inf")
    delta_Q = tl.where(unseen_Q, 0.0, delta_Q)
    shift_Q = tl.where(unseen_Q, 0.0, lse_Q * (LOG2_E if V.plain else 1.0))
    tl.store(delta + offsets, delta_Q, valid)
    tl.store(shift + offsets, shift_Q, valid)

    inputs = (q_QD, d_out_QE, shift_Q, delta_Q, k, v, rows, place, index, terms, sizes)
    dq_QD = tl.zeros((V.query_tile, V.head_block), tl.float32)
    if not V.masked:
        for clear in range(route.clear_from, route.clear_to):
            start = route.first + clear * V.key_tile
            dq_QD = _add_query_gradient(dq_QD, start, route.end, inputs, False, V)
    for edge in range(edge_count(route)):
        start = edge_start(edge, route, V.key_tile)
        dq_QD = _add_query_gradient(dq_QD, start, route.end, inputs, True, V)
    store_tile(query_starts(dq, rows, place), dq_QD * terms.scale, valid, V.head_dim)


@triton.jit(do_not_specialize=Sizes._fields)
def query_gradient_kernel(
    q,
    k,
    v,
    out,
    d_out,
    dq,
    lse,
    d_lse,
    shift,
    delta,
    index,
    terms,
    batch,
    queries,
    keys,
    kv_heads,
    group,
    left,
    right,
    lookup_width,
    tiles,
    spare_tiles,
    V: tl.constexpr,
):
    sizes = Sizes(
        batch, queries, keys, kv_heads, group, left, right, lookup_width, tiles, spare_tiles
    )
    tensors = (q, k, v, out, d_out, dq, lse, d_lse, shift, delta)
    for turn in tl.range(turns(index, sizes, V), disable_licm=True):
        place, tile = locate(turn, index, sizes, False, V)
        rows, first, last, filled = query_tile(tile, place, index, sizes, V)
        if filled:
            route = sweep(first, last, left, right, place.span.keys, V.key_tile, V.masked)
            _query_gradient(tensors, rows, route, place, index, terms, sizes, V)


@triton.jit
def _add_key_gradients(state, head, start, end, inputs, EDGE: tl.constexpr, V: tl.constexpr):
    dk_KD, dv_KE = state
    k_KD, v_KE, keys, q, d_out, shift, delta, place, index, terms, sizes = inputs
    number = start + tl.arange(0, V.query_tile)
    valid = number < end
    rows = queries_at(number, tl.full((1,), head, tl.int32), valid, place, index, V)
    q_QD = load_tile(query_starts(q, rows, place), valid, V.head_dim, V.head_block, EDGE)
    d_out_QE = load_tile(query_starts(d_out, rows, place), valid, V.value_dim, V.value_block, EDGE)
    offsets = statistic_offsets(rows, place, sizes, V)
    shift_Q = tl.load(shift + offsets, valid, 0.0)
    delta_Q = tl.load(delta + offsets, valid, 0.0)
    dots_KQ = dot(k_KD, tl.trans(q_QD))
    scores_KQ, derivative_KQ = score(dots_KQ, rows, keys, place, terms, sizes, 0, EDGE, V)
    weights_KQ = weigh(scores_KQ, shift_Q[None, :], terms, V)
    dv_KE = dot(weights_KQ.to(v_KE.dtype), d_out_QE, dv_KE)
    d_scores_KQ = weights_KQ * (dot(v_KE, tl.trans(d_out_QE)) - delta_Q[None, :]) * derivative_KQ
    return dot(d_scores_KQ.to(k_KD.dtype), q_QD, dk_KD), dv_KE


@triton.jit
def _key_gradients(tensors, tile, place, index, terms, sizes, V: tl.constexpr):
    q, k, v, d_out, dk, dv, shift, delta = tensors
    span, group = place.span, sizes.group
    own = keys_at(tile * V.key_tile, span.keys, place, index, V)
    k_KD, v_KE = load_keys(k, v, own, place, index, True, V)
    # Seen from a key the window is mirrored, and positions become query numbers.
    first = own.start - (span.keys - span.queries)
    last = tl.minimum(first + V.key_tile, span.queries) - 1
    route = sweep(first, last, sizes.right, sizes.left, span.queries, V.query_tile, V.masked)
    inputs = (k_KD, v_KE, own, q, d_out, shift, delta, place, index, terms, sizes)
    state = (
        tl.zeros((V.key_tile, V.head_block), tl.float32),
        tl.zeros((V.key_tile, V.value_block), tl.float32),
    )
    # Each loop runs over the group's heads too, so that its pipeline is filled only once.
    if not V.masked:
        for clear in range(route.clear_from * group, route.clear_to * group):
            head = place.kv_head * group + clear % group
            start = route.first + clear // group * V.query_tile
            state = _add_key_gradients(state, head, start, route.end, inputs, False, V)
    # Without a mask the edges are few, and what is hoisted out of their loop spills.
    for edge in tl.range(edge_count(route) * group, disable_licm=not V.masked):
        head = place.kv_head * group + edge % group
        start = edge_start(edge // group, route, V.query_tile)
        state = _add_key_gradients(state, head, start, route.end, inputs, True, V)
    dk_KD, dv_KE = state
    store_tile(key_starts(dk, own, place, index, V), dk_KD * terms.scale, own.valid, V.head_dim)
    store_tile(key_starts(dv, own, place, index, V), dv_KE, own.valid, V.value_dim)


@triton.jit(do_not_specialize=Sizes._fields)
def key_gradient_kernel(
    q,
    k,
    v,
    d_out,
    dk,
    dv,
    shift,
    delta,
    index,
    terms,
    batch,
    queries,
    keys,
    kv_heads,
    group,
    left,
    right,
    lookup_width,
    tiles,
    spare_tiles,
    V: tl.constexpr,
):
    sizes = Sizes(
        batch, queries, keys, kv_heads, group, left, right, lookup_width, tiles, spare_tiles
    )
    for turn in tl.range(turns(index, sizes, V), disable_licm=True):
        place, tile = locate(turn, index, sizes, True, V)
        if tile < tl.cdiv(place.span.keys, V.key_tile):
            _key_gradients(
                (q, k, v, d_out, dk, dv, shift, delta), tile, place, index, terms, sizes, V
            )
