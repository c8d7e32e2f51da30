"""The forward pass. Prefill and decode share its code, with more or fewer rows in a tile."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import dot, finite_or_zero, sum_product_rows
from attnpin.kernels.triton.geometry import keys_at, locate, query_tile, sweep, turns
from attnpin.kernels.triton.index import packed_end
from attnpin.kernels.triton.memory import (
    load_keys,
    load_tile,
    query_starts,
    statistic_offsets,
    store_tile,
)
from attnpin.kernels.triton.records import Sizes
from attnpin.kernels.triton.scores import score, weigh
from attnpin.kernels.triton.softmax import Softmax, choose, decay, merge, normalise, of_no_keys


@triton.jit
def _close_segments(closed, running, tile, queries, route, sizes, V: tl.constexpr):
    """Each staggered row whose next segment starts at `tile` adds its last to those closed."""
    TILES: tl.constexpr = V.segment // V.key_tile
    phase = tl.cast(tile, tl.int32) % TILES
    # The rows start whole tiles apart, the last of them at `clear_from`.
    if tile >= TILES and phase <= route.clear_from:
        start_Q = (tl.maximum(queries.position - sizes.left, 0) - route.first) // V.key_tile
        closing_Q = start_Q % TILES == phase
        closed = choose(closing_Q, merge(closed, running, V), closed)
        running = choose(closing_Q, of_no_keys(V.query_tile, V), running)
    return closed, running


@triton.jit
def _fold(state, inputs, route, first_tile, end_tile, EDGE: tl.constexpr, V: tl.constexpr):
    closed, running = state
    q_QD, k, v, queries, place, index, terms, sizes = inputs
    for tile in range(first_tile, end_tile):
        if V.staggered and V.segment > 0:
            closed, running = _close_segments(closed, running, tile, queries, route, sizes, V)
        keys = keys_at(route.first + tile * V.key_tile, route.end, place, index, V)
        k_KD, v_KE = load_keys(k, v, keys, place, index, EDGE, V)
        dots_QK = dot(q_QD, tl.trans(k_KD))
        scores_QK, _ = score(dots_QK, queries, keys, place, terms, sizes, 1, EDGE, V)
        largest_Q = tl.max(scores_QK, 1)
        top_Q = tl.maximum(running.top_Q, largest_Q * terms.scale_log2 if V.plain else largest_Q)
        shift_Q = finite_or_zero(top_Q)
        decay_Q = decay(running.top_Q, shift_Q, V)
        weights_QK = weigh(scores_QK, shift_Q[:, None], terms, V)
        total_Q = tl.fma(running.total_Q, decay_Q, sum_product_rows(weights_QK))
        out_QE = dot(weights_QK.to(v_KE.dtype), v_KE, running.out_QE * decay_Q[:, None])
        running = Softmax(top_Q, total_Q, out_QE)
    return closed, running


@triton.jit
def _extend(closed, inputs, route, first_tile, end_tile, V: tl.constexpr):
    """`closed`, merged with a new softmax over these tiles."""
    state = closed, of_no_keys(V.query_tile, V)
    if V.masked:
        state = _fold(state, inputs, route, first_tile, end_tile, True, V)
    else:
        clear_from = tl.minimum(tl.maximum(route.clear_from, first_tile), end_tile)
        clear_to = tl.minimum(tl.maximum(route.clear_to, first_tile), end_tile)
        if V.windowed:
            state = _fold(state, inputs, route, first_tile, clear_from, True, V)
        state = _fold(state, inputs, route, clear_from, clear_to, False, V)
        state = _fold(state, inputs, route, clear_to, end_tile, True, V)
    closed, running = state
    return merge(closed, running, V) if V.segment > 0 else running


@triton.jit
def attend(inputs, route, first_tile, end_tile, V: tl.constexpr):
    """The softmax over a run of whole segments, which are given by their key tiles.

    Float addition is not associative. A row's keys are cut into segments, and those into tiles,
    both of a fixed size and counted from its first visible key. Each segment starts a softmax of
    its own, tiles and segments both merge left to right, and one that the row can't see changes
    nothing. So it meets the same sums whatever else is in the call, and whether its segments fall
    to one program or to many.
    """
    closed = of_no_keys(V.query_tile, V)
    if V.staggered or V.segment == 0:
        closed = _extend(closed, inputs, route, first_tile, end_tile, V)
    else:
        # With a loop of its own, `closed` is what spills if anything does, and only out here.
        TILES: tl.constexpr = V.segment // V.key_tile
        for tile in tl.range(first_tile, end_tile, TILES, disable_licm=True):
            closed = _extend(closed, inputs, route, tile, tl.minimum(tile + TILES, end_tile), V)
    return closed


@triton.jit
def _forward(tensors, rows, route, place, index, terms, sizes, V: tl.constexpr):
    q, k, v, out, lse, sinks_H = tensors
    q_QD = load_tile(query_starts(q, rows, place), rows.valid, V.head_dim, V.head_block, True)
    whole = attend((q_QD, k, v, rows, place, index, terms, sizes), route, 0, route.tiles, V)
    out_QE, lse_Q = normalise(whole, sinks_H, rows.head, V)
    store_tile(query_starts(out, rows, place), out_QE, rows.valid, V.value_dim)
    tl.store(lse + statistic_offsets(rows, place, sizes, V), lse_Q, rows.valid)


@triton.jit
def _fill_spare_tokens(out, lse, sinks_H, index, sizes, V: tl.constexpr):
    """The programs share the tokens that follow the last packed sequence, which see no key.

    Filling the results beforehand would take two more launches in each layer.
    """
    heads = sizes.kv_heads * sizes.group
    for token in range(packed_end(index) + tl.program_id(0), sizes.queries, tl.num_programs(0)):
        for first in range(0, heads, 16):
            head_Q = (first + tl.arange(0, 16)).to(tl.int64)
            valid_Q = head_Q < heads
            out_QE, lse_Q = normalise(of_no_keys(16, V), sinks_H, head_Q % heads, V)
            starts_Q = out.data + tl.cast(token, tl.int64) * out.token + head_Q * out.head
            store_tile(starts_Q, out_QE, valid_Q, V.value_dim)
            tl.store(lse + head_Q * sizes.queries + token, lse_Q, valid_Q)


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
    if V.packed:
        _fill_spare_tokens(out, lse, sinks_H, index, sizes, V)
    for turn in tl.range(turns(index, sizes, V), disable_licm=True):
        place, tile = locate(turn, index, sizes, False, V)
        rows, first, last, filled = query_tile(tile, place, index, sizes, V)
        if filled:
            route = sweep(first, last, left, right, place.span.keys, V.key_tile, V.masked)
            _forward((q, k, v, out, lse, sinks_H), rows, route, place, index, terms, sizes, V)
