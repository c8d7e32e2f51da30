"""Chooses a call's tiles, variant and grid, from its shapes and settings alone."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnpin.kernels.triton import index as indexing
from attnpin.kernels.triton.launch import ceil_div, power_of_two
from attnpin.kernels.triton.records import FAR, SEGMENT, Index, Sizes, Variant
from attnpin.kernels.triton.tiles import STAGGERED_ROWS, Pass, Tile, attention_tiles
from attnpin.records.call import UNLIMITED, Call

# Triton compiles a kernel again, without wide loads, for strides that aren't multiples of this.
ALIGNMENT = 16
# A packed grid has at most this many programs more than its tokens fill; see `geometry.turns`.
_SPARE_PROGRAMS = 2048
# Keys are split until there are this many programs: two rounds of two on a large GPU's
# multiprocessors. More would cost short sequences, whose other programs find nothing to do.
_ENOUGH_PROGRAMS = 512
# Of one sequence and key/value head. Prefill has more, and writing out its parts wouldn't pay.
_MOST_SPLIT_ROWS = 128
# The most that the parts may take, however many keys a page table has room for.
_SCRATCH_BYTES = 32 << 20


class Plan(NamedTuple):
    """How one pass over a call is launched."""

    variant: Variant
    sizes: Sizes
    warps: int
    stages: int


def aligned_width(x: Tensor) -> int:
    return max(ceil_div(x.shape[-1], ALIGNMENT), 1) * ALIGNMENT


def _longest_keys(call: Call) -> int:
    return min(indexing.capacity(call), indexing.longest(call.max_seqlen_k))


def _window_slides(call: Call) -> bool:
    return call.reach[0] != UNLIMITED and call.reach[0] + 1 < _longest_keys(call)


def _most_visible(call: Call) -> int:
    """The most keys that one row can see."""
    return min(_longest_keys(call), FAR if UNLIMITED in call.reach else sum(call.reach) + 1)


def _tile(call: Call, stage: Pass, block: int, staggered: bool) -> Tile:
    tiles = attention_tiles(call.q.device, call.q.dtype, block)
    if stage == "prefill" and _typical_rows(call) <= 2 * tiles["decode"].queries:
        return tiles["decode"]
    if staggered and tiles[stage].queries > STAGGERED_ROWS:
        return tiles[stage]._replace(queries=STAGGERED_ROWS, warps=4)
    return tiles[stage]


def _variant(call: Call, stage: Pass, invariant: bool) -> tuple[Variant, Tile]:
    head_dim, value_dim = aligned_width(call.q), aligned_width(call.v)
    blocks = power_of_two(head_dim), power_of_two(value_dim)
    windowed = _window_slides(call)
    tile = _tile(call, stage, max(blocks), staggered=windowed and invariant)
    extras = call.softcap or call.alibi_slopes is not None or call.bias is not None
    variant = Variant(
        head_dim,
        value_dim,
        *blocks,
        tile.queries,
        tile.keys,
        segment=SEGMENT if stage == "prefill" and _most_visible(call) > SEGMENT else 0,
        packed=call.cu_seqlens_q is not None,
        page_size=0 if call.block_table is None else max(call.k.shape[1], 1),
        padded=call.key_mask is not None,
        padded_queries=call.key_mask is not None and call.positional,
        windowed=windowed,
        staggered=windowed and invariant,
        # Without tensor cores a mask costs next to nothing, and one loop compiles faster.
        masked=call.mask is not None or call.q.dtype == torch.float32,
        softcap=call.softcap != 0.0,
        plain=not extras and call.scale > 1e-30,
    )
    return variant, tile


def _group(call: Call) -> int:
    return call.q.shape[-2] // max(call.k.shape[-2], 1)


def _longest_queries(call: Call) -> int:
    if call.cu_seqlens_q is None:
        return call.q.shape[1]
    return min(call.q.shape[0], indexing.longest(call.max_seqlen_q))


def _typical_rows(call: Call) -> int:
    """Of one sequence and key/value head. A guess will do: tiles of any height give equal bits."""
    if call.cu_seqlens_q is not None and call.block_table is not None:
        return call.q.shape[0] * _group(call) // max(indexing.sequences(call), 1)
    return _longest_queries(call) * _group(call)


def _tile_counts(call: Call, stage: Pass, variant: Variant) -> tuple[int, int]:
    """`Sizes.tiles` and `Sizes.spare_tiles`: enough for any lengths that the indices may hold."""
    queries, group, spare = call.q.shape[-3], _group(call), 1
    if stage == "key_gradient":
        rows, tile = call.k.shape[-3], variant.key_tile
    else:
        rows, tile = queries * group, variant.query_tile
    if variant.staggered:
        # Each phase may have one query more than its share, and end with a partial tile.
        phases = min(_longest_queries(call), variant.key_tile)
        spare += phases + ceil_div(phases * group, tile)
    if variant.packed:
        return rows // tile, spare
    if not variant.staggered:
        return ceil_div(rows, tile), 0
    return queries if queries <= variant.key_tile and group <= tile else rows // tile + spare, 0


def programs(plan: Plan, splits: int = 1) -> int:
    variant, sizes, lanes = plan.variant, plan.sizes, plan.sizes.kv_heads * splits
    if not variant.packed:
        return sizes.tiles * lanes * sizes.batch
    spare = min(sizes.batch * sizes.spare_tiles * lanes, _SPARE_PROGRAMS)
    return sizes.tiles * lanes + spare if sizes.batch else 0


def _stages(call: Call, stage: Pass, variant: Variant, tile: Tile) -> int:
    if call.mask is not None or call.bias is not None:
        return 1  # prefetching their tiles too would overflow shared memory
    if stage == "key_gradient":
        return tile.stages  # it has no registers to spare for more lookups in flight
    looks_up = variant.padded or variant.page_size > 0
    # A lookup takes half of the pipeline's stages, though next to no memory.
    return 2 * tile.stages - 1 if looks_up else tile.stages


def plan_for(call: Call, stage: Pass, index: Index, invariant: bool = False) -> Plan:
    variant, tile = _variant(call, stage, invariant)
    batch, queries, keys = indexing.sequences(call), call.q.shape[-3], indexing.capacity(call)
    if queries * _group(call) + keys >= FAR:
        raise ValueError(
            f"{queries} queries and {keys} keys are too many for the triton backend, which "
            f"numbers up to {FAR} in a sequence. Split the call."
        )
    left, right = (FAR if reach == UNLIMITED else min(reach, FAR) for reach in call.reach)
    sizes = Sizes(
        batch,
        queries,
        keys,
        call.k.shape[-2],
        _group(call),
        left,
        right,
        0 if index.lookup is None else index.lookup.shape[1],
        *_tile_counts(call, stage, variant),
    )
    return Plan(variant, sizes, tile.warps, _stages(call, stage, variant, tile))


def splits_and_slots(call: Call, plan: Plan) -> tuple[int, int]:
    """How many programs share a tile's keys, and how many parts each row has room for.

    Neither changes a bit. They follow from shapes alone, so a graph may replay with any lengths.
    """
    variant, sizes = plan.variant, plan.sizes
    # Only past that many queries do staggered rows share a tile, and then not their segments.
    rows_disagree = variant.staggered and _longest_queries(call) > variant.key_tile
    decodes = sizes.batch and _typical_rows(call) <= _MOST_SPLIT_ROWS
    if not (decodes and variant.segment) or rows_disagree:
        return 1, 1
    rows = math.prod(call.q.shape[:-1])
    room = _SCRATCH_BYTES // max(4 * rows * (variant.value_block + 2), 1)
    slots = min(ceil_div(_most_visible(call), variant.segment), room)
    busy = max(min(sizes.batch * sizes.kv_heads, rows), ceil_div(rows, variant.query_tile), 1)
    return min(ceil_div(_ENOUGH_PROGRAMS, busy), slots), slots
