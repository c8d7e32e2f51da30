"""The forward pass. Prefill and decode are this one kernel, with more or fewer rows in a tile."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import LN_2, dot, finite_or_zero, sum_product_rows
from attnpin.kernels.triton.geometry import keys_at, locate, query_tile, sweep, turns
from attnpin.kernels.triton.memory import (
    load_keys,
    load_tile,
    query_starts,
    statistic_offsets,
    store_tile,
)
from attnpin.kernels.triton.records import Sizes
from attnpin.kernels.triton.scores import score, weigh


@triton.jit
def _attend(state, inputs, route, first_tile, end_tile, EDGE: tl.constexpr, V: tl.constexpr):
    """Fold key tiles into each row's running maximum, denominator and numerator.

    Float addition is not associative. A row's tiles have a fixed size, start at its first visible
    key and merge left to right, and one that it can't see changes nothing, so it meets the same
    sums whatever else is in the call. Splitting keys among programs would change its low bits.
    """
    top_Q, total_Q, out_QE = state
    q_QD, k, v, queries, place, index, terms, sizes = inputs
    for tile in range(first_tile, end_tile):
        keys = keys_at(route.first + tile * V.key_tile, route.end, place, index, V)
        k_KD, v_KE = load_keys(k, v, keys, place, index, EDGE, V)
        dots_QK = dot(q_QD, tl.trans(k_KD))
        scores_QK, _ = score(dots_QK, queries, keys, place, terms, sizes, 1, EDGE, V)
        if V.plain:
            new_top_Q = tl.maximum(top_Q, tl.max(scores_QK, 1) * terms.scale_log2)
            shift_Q = finite_or_zero(new_top_Q)
            decay_Q = tl.exp2(top_Q - shift_Q)
        else:
            new_top_Q = tl.maximum(top_Q, tl.max(scores_QK, 1))
            shift_Q = finite_or_zero(new_top_Q)
            decay_Q = tl.exp(top_Q - shift_Q)
        weights_QK = weigh(scores_QK, shift_Q[:, None], terms, V)
        total_Q = tl.fma(total_Q, decay_Q, sum_product_rows(weights_QK))
        out_QE = dot(weights_QK.to(v_KE.dtype), v_KE, out_QE * decay_Q[:, None])
        top_Q = new_top_Q
    return top_Q, total_Q, out_QE


@triton.jit
def _normalise(state, sinks_H, queries, V: tl.constexpr):
    top_Q, total_Q, out_QE = state
    unseen_Q = total_Q == 0.0
    if V.plain:
        top_Q *= LN_2
    share_Q = 1.0
    if sinks_H is not None:
        sink_Q = tl.load(sinks_H + queries.head).to(tl.float32)
        shift_Q = finite_or_zero(tl.maximum(top_Q, sink_Q))
        share_Q = tl.exp(top_Q - shift_Q)
        total_Q = tl.fma(total_Q, share_Q, tl.exp(sink_Q - shift_Q))
        top_Q = shift_Q
    out_QE = tl.where(unseen_Q[:, None], 0.0, out_QE * (share_Q / total_Q)[:, None])
    return out_QE, top_Q + tl.log(total_Q)


@triton.jit
def _forward(tensors, rows, route, place, index, terms, sizes, V: tl.constexpr):
    q, k, v, out, lse, sinks_H = tensors
    q_QD = load_tile(query_starts(q, rows, place), rows.valid, V.head_dim, V.head_block, True)
    inputs = (q_QD, k, v, rows, place, index, terms, sizes)
    state = (
        tl.full((V.query_tile,), float("-inf"), tl.float32),
        tl.zeros((V.query_tile,), tl.float32),
        tl.zeros((V.query_tile, V.value_block), tl.float32),
    )
    if V.masked:
        state = _attend(state, inputs, route, 0, route.tiles, True, V)
    else:
        if V.windowed:
            state = _attend(state, inputs, route, 0, route.clear_from, True, V)
        state = _attend(state, inputs, route, route.clear_from, route.clear_to, False, V)
        state = _attend(state, inputs, route, route.clear_to, route.tiles, True, V)
    out_QE, lse_Q = _normalise(state, sinks_H, rows, V)
    store_tile(query_starts(out, rows, place), out_QE, rows.valid, V.value_dim)
    tl.store(lse + statistic_offsets(rows, place, sizes, V), lse_Q, rows.valid)


@triton.jit(do_not_specialize=Sizes._fields)
def forward_kernel(
    q,
    k,
    v,
    out,
    lse,
    sinks_H,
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
    # Sizes arrive one by one since Triton specialises on every integer inside a tuple.
    sizes = Sizes(
        batch, queries, keys, kv_heads, group, left, right, lookup_width, tiles, spare_tiles
    )
    for turn in tl.range(turns(index, sizes, V), disable_licm=True):
        place, tile = locate(turn, index, sizes, False, V)
        rows, first, last, filled = query_tile(tile, place, index, sizes, V)
        if filled:
            route = sweep(first, last, left, right, place.span.keys, V.key_tile, V.masked)
            _forward((q, k, v, out, lse, sinks_H), rows, route, place, index, terms, sizes, V)
