"""Launches the attention kernels. Nothing here reads a tensor's values or waits for the device."""

import math
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.triton import index as indexing
from attnpin.kernels.triton.backward import key_gradient_kernel, query_gradient_kernel
from attnpin.kernels.triton.forward import forward_kernel
from attnpin.kernels.triton.launch import as_constants, ceil_div, contiguous, launch, power_of_two
from attnpin.kernels.triton.records import FAR, Index, Rows, Sizes, Table, Terms, Variant
from attnpin.kernels.triton.tiles import STAGGERED_ROWS, Pass, Tile, attention_tiles
from attnpin.records.call import UNLIMITED, Call

# Triton compiles a kernel again, without wide loads, for strides that aren't multiples of this.
_ALIGNMENT = 16
# A packed grid has at most this many programs more than its tokens fill; see `geometry.turns`.
_SPARE_PROGRAMS = 2048


def _width(x: Tensor) -> int:
    return max(ceil_div(x.shape[-1], _ALIGNMENT), 1) * _ALIGNMENT


def _rows(x: Tensor) -> Rows:
    """`x` where it lies if that is aligned, else a copy with zeros up to an aligned width."""
    shape, strides = x.shape, x.stride()
    token = strides[-3] if shape[-3] > 1 else 0
    head = strides[-2] if shape[-2] > 1 else 0
    batch = strides[0] if len(shape) == 4 and shape[0] > 1 else 0
    misaligned = (batch | token | head | shape[-1] | x.data_ptr()) % _ALIGNMENT
    if strides[-1] == 1 and shape[-1] and not misaligned:
        return Rows(x, batch, token, head)
    copy = x.new_zeros(*shape[:-1], _width(x))
    copy[..., : shape[-1]] = x
    return _rows(copy)


def _allocate(like: Tensor, width: int, zeroed: bool) -> Rows:
    return _rows((like.new_zeros if zeroed else like.new_empty)(*like.shape[:-1], width))


def _trimmed(rows: Rows, like: Tensor) -> Tensor:
    width = like.shape[-1]
    if rows.data.shape[-1] == width:
        return rows.data
    return rows.data[..., :width].clone(memory_format=torch.contiguous_format)


def _table(x: Tensor | None) -> Table:
    if x is None:
        return Table(None, 0, 0, 0, 0)
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]
    return Table(x, *strides)


def _terms(call: Call) -> Terms:
    slopes, scale, softcap = call.alibi_slopes, float(call.scale), float(call.softcap)
    if slopes is not None:
        slopes = slopes.float().expand(indexing.sequences(call), call.q.shape[-2]).contiguous()
    scales = (scale, scale * math.log2(math.e), scale / softcap if softcap else 0.0, softcap)
    return Terms(*scales, slopes, _table(call.mask), _table(call.bias))


def _drops_queries(call: Call) -> bool:
    """Whether some rows of the output may belong to no tile."""
    return call.cu_seqlens_q is not None or (call.key_mask is not None and call.positional)


def _window_slides(call: Call) -> bool:
    longest = min(indexing.capacity(call), indexing.longest(call.max_seqlen_k))
    return call.reach[0] != UNLIMITED and call.reach[0] + 1 < longest


def _tile(call: Call, stage: Pass, block: int, staggered: bool) -> Tile:
    tiles = attention_tiles(call.q.device, call.q.dtype, block)
    if stage == "prefill" and _typical_rows(call) <= 2 * tiles["decode"].queries:
        return tiles["decode"]
    if staggered and tiles[stage].queries > STAGGERED_ROWS:
        return tiles[stage]._replace(queries=STAGGERED_ROWS, warps=4)
    return tiles[stage]


def _variant(call: Call, stage: Pass, invariant: bool) -> tuple[Variant, Tile]:
    head_dim, value_dim = _width(call.q), _width(call.v)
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


def _programs(sizes: Sizes, variant: Variant) -> int:
    if not variant.packed:
        return sizes.tiles * sizes.kv_heads * sizes.batch
    spare = min(sizes.batch * sizes.spare_tiles * sizes.kv_heads, _SPARE_PROGRAMS)
    return sizes.tiles * sizes.kv_heads + spare if sizes.batch else 0


def _stages(call: Call, stage: Pass, variant: Variant, tile: Tile) -> int:
    if call.mask is not None or call.bias is not None:
        return 1  # prefetching their tiles too would overflow shared memory
    if stage == "key_gradient":
        return tile.stages  # it has no registers to spare for more lookups in flight
    looks_up = variant.padded or variant.page_size > 0
    # A lookup takes half of the pipeline's stages, though next to no memory.
    return 2 * tile.stages - 1 if looks_up else tile.stages


def _launch(
    kernel: Any, stage: Pass, call: Call, index: Index, *tensors: Any, invariant: bool = False
) -> None:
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
    programs, stages = _programs(sizes, variant), _stages(call, stage, variant, tile)
    arguments = (*tensors, index, _terms(call), *sizes, as_constants(variant))
    launch(kernel, programs, call.q.device, *arguments, num_warps=tile.warps, num_stages=stages)


def forward(call: Call, invariant: bool) -> tuple[Tensor, Tensor]:
    q, sinks = call.q, contiguous(call.sinks)
    *batch, queries, heads, _ = q.shape
    out = _allocate(q, _width(call.v), zeroed=_drops_queries(call))
    lse = q.new_empty(*batch, heads, queries, dtype=torch.float32)
    if _drops_queries(call):
        lse = lse.fill_(-math.inf) if sinks is None else lse.copy_(sinks[:, None])
    tensors = (_rows(q), _rows(call.k), _rows(call.v), out, lse, sinks)
    _launch(forward_kernel, "prefill", call, indexing.prepare(call), *tensors, invariant=invariant)
    return _trimmed(out, call.v), lse


def _sink_gradient(sinks_H: Tensor | None, lse: Tensor, delta: Tensor) -> Tensor:
    if sinks_H is None:
        return lse.new_zeros(lse.shape[-2])
    share = torch.exp(sinks_H.float()[:, None] - lse).masked_fill(lse == -math.inf, 0.0)
    return -(share * delta).movedim(-2, 0).flatten(1).sum(1)


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if call.block_table is not None:
        raise ValueError("Paged attention has no gradients. Gather the pages, or use no_grad().")
    q, k, v, d_out_rows = map(_rows, (call.q, call.k, call.v, d_out))
    dq = _allocate(call.q, _width(call.q), zeroed=_drops_queries(call))
    dk, dv = (_allocate(x, _width(x), zeroed=call.layout != "dense") for x in (call.k, call.v))
    lse, d_lse = lse.contiguous(), d_lse.contiguous()
    # Rows that belong to no tile keep this delta, which their sink's gradient reads.
    shift, delta = torch.empty_like(lse), -d_lse
    index = indexing.prepare(call)
    tensors = (q, k, v, _rows(out), d_out_rows, dq, lse, d_lse, shift, delta)
    _launch(query_gradient_kernel, "query_gradient", call, index, *tensors)
    _launch(
        key_gradient_kernel, "key_gradient", call, index, q, k, v, d_out_rows, dk, dv, shift, delta
    )
    gradients = _trimmed(dq, call.q), _trimmed(dk, call.k), _trimmed(dv, call.v)
    return *gradients, _sink_gradient(call.sinks, lse, delta)
