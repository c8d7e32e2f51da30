"""Launches the attention kernels. Nothing here reads a tensor's values or waits for the device."""

import math
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.triton import index as indexing
from attnpin.kernels.triton.backward import key_gradient_kernel, query_gradient_kernel
from attnpin.kernels.triton.forward import forward_kernel
from attnpin.kernels.triton.launch import as_constants, ceil_div, contiguous, launch
from attnpin.kernels.triton.plans import (
    ALIGNMENT,
    Plan,
    aligned_width,
    plan_for,
    programs,
    splits_and_slots,
)
from attnpin.kernels.triton.records import Index, Parts, Rows, Table, Terms
from attnpin.kernels.triton.split import MERGED_ROWS, merge_kernel, split_kernel
from attnpin.records.call import Call


def _rows(x: Tensor) -> Rows:
    """`x` where it lies if that is aligned, else a copy with zeros up to an aligned width."""
    shape, strides = x.shape, x.stride()
    token = strides[-3] if shape[-3] > 1 else 0
    head = strides[-2] if shape[-2] > 1 else 0
    batch = strides[0] if len(shape) == 4 and shape[0] > 1 else 0
    misaligned = (batch | token | head | shape[-1] | x.data_ptr()) % ALIGNMENT
    if strides[-1] == 1 and shape[-1] and not misaligned:
        return Rows(x, batch, token, head)
    copy = x.new_zeros(*shape[:-1], aligned_width(x))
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


def _skips_rows(plan: Plan) -> bool:
    """Whether the forward pass's programs may leave rows unwritten."""
    return plan.variant.padded_queries or not plan.sizes.batch


def _launch(kernel: Any, plan: Plan, call: Call, *given: Any, splits: int = 1) -> None:
    arguments = (*given, _terms(call), *plan.sizes, as_constants(plan.variant))
    options = {"num_warps": plan.warps, "num_stages": plan.stages}
    launch(kernel, programs(plan, splits), call.q.device, *arguments, **options)


def _forward_whole(call: Call, plan: Plan, index: Index, lse: Tensor) -> Rows:
    sinks = contiguous(call.sinks)
    out = _allocate(call.q, aligned_width(call.v), zeroed=_skips_rows(plan))
    if _skips_rows(plan):
        lse = lse.fill_(-math.inf) if sinks is None else lse.copy_(sinks[:, None])
    qkv = map(_rows, (call.q, call.k, call.v))
    _launch(forward_kernel, plan, call, *qkv, out, lse, sinks, index)
    return out


def _forward_split(
    call: Call, plan: Plan, index: Index, lse: Tensor, splits: int, slots: int
) -> Rows:
    rows, out = lse.numel(), _allocate(call.q, aligned_width(call.v), zeroed=False)
    parts = Parts(
        (lse.new_zeros if _skips_rows(plan) else lse.new_empty)(rows, dtype=torch.int32),
        lse.new_empty(rows, slots),
        lse.new_empty(rows, slots),
        lse.new_empty(rows, slots, plan.variant.value_block),
    )
    qkv = map(_rows, (call.q, call.k, call.v))
    _launch(split_kernel, plan, call, *qkv, parts, splits, slots, index, splits=splits)
    sizes = (rows, *lse.shape[-2:], slots)
    arguments = (parts, out, lse, contiguous(call.sinks), index, *sizes, as_constants(plan.variant))
    launch(merge_kernel, ceil_div(rows, MERGED_ROWS.value), lse.device, *arguments)
    return out


def forward(call: Call, invariant: bool) -> tuple[Tensor, Tensor]:
    *batch, queries, heads, _ = call.q.shape
    lse = call.q.new_empty(*batch, heads, queries, dtype=torch.float32)
    index = indexing.prepare(call)
    plan = plan_for(call, "prefill", index, invariant)
    splits, slots = splits_and_slots(call, plan)
    if splits > 1:
        out = _forward_split(call, plan, index, lse, splits, slots)
    else:
        out = _forward_whole(call, plan, index, lse)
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
    drops_queries = call.cu_seqlens_q is not None or (call.key_mask is not None and call.positional)
    dq = _allocate(call.q, aligned_width(call.q), zeroed=drops_queries)
    dk, dv = (
        _allocate(x, aligned_width(x), zeroed=call.layout != "dense") for x in (call.k, call.v)
    )
    lse, d_lse = lse.contiguous(), d_lse.contiguous()
    # Rows that belong to no tile keep this delta, which their sink's gradient reads.
    shift, delta = torch.empty_like(lse), -d_lse
    index = indexing.prepare(call)
    tensors = (q, k, v, _rows(out), d_out_rows, dq, lse, d_lse, shift, delta)
    _launch(query_gradient_kernel, plan_for(call, "query_gradient", index), call, *tensors, index)
    key_tensors = (q, k, v, d_out_rows, dk, dv, shift, delta)
    _launch(key_gradient_kernel, plan_for(call, "key_gradient", index), call, *key_tensors, index)
    gradients = _trimmed(dq, call.q), _trimmed(dk, call.k), _trimmed(dv, call.v)
    return *gradients, _sink_gradient(call.sinks, lse, delta)
