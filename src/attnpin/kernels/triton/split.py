"""The forward pass in two kernels, for calls with too few rows to fill the GPU.

The first shares out each tile's segments among programs, which store a softmax for each: a part.
The second merges a row's parts in the order in which one program would have met them.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.forward import attend
from attnpin.kernels.triton.geometry import Place, locate, query_tile, sweep, turns
from attnpin.kernels.triton.index import packed_end
from attnpin.kernels.triton.memory import (
    load_tile,
    query_starts,
    statistic_offsets,
    store_tile,
)
from attnpin.kernels.triton.records import Sizes
from attnpin.kernels.triton.softmax import Softmax, merge, normalise, of_no_keys

MERGED_ROWS = tl.constexpr(4)


@triton.jit
def _store_parts(tensors, share, rows, route, place, index, terms, sizes, V: tl.constexpr):
    """Where segments outnumber slots, the first part takes in the excess: only a run that starts
    with the first segment can be merged early."""
    q, k, v, parts = tensors
    split, splits, slots = share
    TILES: tl.constexpr = V.segment // V.key_tile
    segments = tl.cdiv(route.tiles, TILES)
    count = tl.minimum(segments, slots)
    row_Q = statistic_offsets(rows, place, sizes, V)
    if split == 0:
        tl.store(parts.counts_R + row_Q, count, rows.valid)
    if split < count:
        q_QD = load_tile(query_starts(q, rows, place), rows.valid, V.head_dim, V.head_block, True)
        inputs = (q_QD, k, v, rows, place, index, terms, sizes)
        for slot in tl.range(split, count, splits, disable_licm=True):
            last = slot + segments - count
            first_tile = tl.where(slot == 0, 0, last * TILES)
            part = attend(inputs, route, first_tile, tl.minimum((last + 1) * TILES, route.tiles), V)
            entry_Q = row_Q * slots + slot
            tl.store(parts.tops_RP + entry_Q, part.top_Q, rows.valid)
            tl.store(parts.totals_RP + entry_Q, part.total_Q, rows.valid)
            starts_Q = parts.outs_RPE + entry_Q * V.value_block
            store_tile(starts_Q, part.out_QE, rows.valid, V.value_block)


@triton.jit(do_not_specialize=("splits", "slots", *Sizes._fields))
def split_kernel(
    q,
    k,
    v,
    parts,
    splits,
    slots,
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
    # The grid is that of a call with a key/value head for each split of each real one.
    lanes = kv_heads * splits
    grid = Sizes(batch, queries, keys, lanes, group, left, right, lookup_width, tiles, spare_tiles)
    for turn in tl.range(turns(index, grid, V), disable_licm=True):
        lane, tile = locate(turn, index, grid, False, V)
        place = Place(lane.sequence, lane.kv_head % kv_heads, lane.span, lane.lookup_row)
        rows, first, last, filled = query_tile(tile, place, index, sizes, V)
        if filled:
            route = sweep(first, last, left, right, place.span.keys, V.key_tile, V.masked)
            share = (lane.kv_head // kv_heads, splits, slots)
            _store_parts((q, k, v, parts), share, rows, route, place, index, terms, sizes, V)


@triton.jit(do_not_specialize=("rows", "heads", "queries", "slots"))
def merge_kernel(parts, out, lse, sinks_H, index, rows, heads, queries, slots, V: tl.constexpr):
    """Writes every row. Offsets fit in 32 bits, since the parts' size is bounded."""
    row_Q = tl.program_id(0) * MERGED_ROWS + tl.arange(0, MERGED_ROWS)
    valid_Q = row_Q < rows
    counted_Q = valid_Q & (row_Q % queries < packed_end(index)) if V.packed else valid_Q
    # Bad boundaries may leave a count unwritten.
    count_Q = tl.minimum(tl.load(parts.counts_R + row_Q, counted_Q, 0), slots)
    whole = of_no_keys(MERGED_ROWS, V)
    # Unrolled, so that several parts are on their way while one is merged.
    for slot in tl.range(tl.max(count_Q, 0), loop_unroll_factor=8):
        entry_Q, filled_Q = row_Q * slots + slot, slot < count_Q
        starts_Q = parts.outs_RPE + entry_Q * V.value_block
        part = Softmax(
            tl.load(parts.tops_RP + entry_Q, filled_Q, float("-inf")),
            tl.load(parts.totals_RP + entry_Q, filled_Q, 0.0),
            load_tile(starts_Q, filled_Q, V.value_block, V.value_block, True),
        )
        whole = merge(whole, part, V)
    head_Q, sequence_Q = row_Q // queries % heads, row_Q // queries // heads
    out_QE, lse_Q = normalise(whole, sinks_H, head_Q, V)
    starts_Q = out.data + sequence_Q * out.batch + (row_Q % queries) * out.token + head_Q * out.head
    store_tile(starts_Q, out_QE, valid_Q, V.value_dim)
    tl.store(lse + row_Q, lse_Q, valid_Q)
