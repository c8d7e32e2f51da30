"""Any call on a kernel of FlashAttention's kind: dense or packed inputs, and no mask.

Nothing here waits for the device, so no shape depends on a mask's or a boundary's value.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from attnpin.backends.adapting.adapter import Result, hide_rows, zero_rows
from attnpin.backends.adapting.spans import (
    real_keys_BK,
    real_queries_BQ,
    rows_inside,
    sequence_of_rows,
)
from attnpin.backends.adapting.tensors import as_int32, with_widths, without_pages
from attnpin.padding import packing, pad, take_rows
from attnpin.records.call import NO_WINDOW, Call
from attnpin.records.request import Request

# Takes a dense call, or a packed one with int32 boundaries and both `max_seqlen`s. It may leave
# rows past the last boundary uninitialised, and give a row that sees no key an lse of +inf.
FlashKernel = Callable[[Call, Request], Result]


def attend_varlen(
    kernel: FlashKernel, call: Call, request: Request, widths: tuple[int, int]
) -> Result:
    fitted = with_widths(without_pages(call), *widths)
    if call.cu_seqlens_q is not None:
        out, lse = _packed(kernel, _with_packed_keys(fitted), request)
    elif call.layout == "dense" and not needs_varlen(call, request):
        out, lse = _mended(kernel(fitted, request))
    else:
        out, lse = _batched(kernel, _with_packed_keys(fitted), request, real_queries_BQ(fitted))
    return out[..., : call.v.shape[-1]], lse


def needs_varlen(call: Call, request: Request) -> bool:
    """Whether the dense and cache functions must be avoided even where the layout suits them.

    They pick splits and tiles by batch size and length, so an invariant policy uses one function
    for every layout. FlashAttention 2's also cut a window's right side at K, which hides keys
    from a query that stands before the first key.
    """
    return request.invariant or (call.reach[1] != 0 and call.reach != NO_WINDOW)


def attend_in_cache(kernel: Callable[[Call], Result], call: Call) -> Result:
    """Run a kernel that reads a cached or paged call's keys where they lie. No gradients."""
    fitted = with_widths(call, call.q.shape[-1], call.v.shape[-1])._replace(
        kv_lens=as_int32(call.kv_lens),
        block_table=as_int32(call.block_table),
        cu_seqlens_q=as_int32(call.cu_seqlens_q),
        max_seqlen_q=_bound(call.max_seqlen_q, call.q.shape[0]),
    )
    out, lse = _mended(kernel(fitted))
    result = out, lse if call.return_lse else None
    if call.cu_seqlens_q is None:
        return result
    return hide_rows(result, ~rows_inside(call.cu_seqlens_q, call.q.shape[0])[None])


def _with_packed_keys(call: Call) -> Call:
    if call.cu_seqlens_k is not None:
        return call
    batch, slots = call.k.shape[:2]
    real_BK = real_keys_BK(call)
    if real_BK is None:
        k, v, cu_seqlens = call.k.flatten(0, 1), call.v.flatten(0, 1), _evenly(call.k, batch, slots)
    else:
        indices, cu_seqlens = packing(real_BK)
        k, v = take_rows(call.k, indices), take_rows(call.v, indices)
    return call._replace(
        k=k, v=v, cu_seqlens_k=cu_seqlens, max_seqlen_k=slots, key_mask=None, kv_lens=None
    )


def _batched(kernel: FlashKernel, call: Call, request: Request, real_BQ: Tensor | None) -> Result:
    """Queries `[B, Q, H, D]` against packed keys."""
    batch, queries = call.q.shape[:2]
    if real_BQ is None or queries == 1:
        q = call.q if real_BQ is None else zero_rows(call.q, real_BQ)
        every = call._replace(
            q=q.flatten(0, 1), cu_seqlens_q=_evenly(q, batch, queries), max_seqlen_q=queries
        )
        out, lse = _packed(kernel, every, request, all_queries_inside=True)
        lse = None if lse is None else lse.unflatten(1, (batch, queries)).transpose(0, 1)
        result = out.unflatten(0, (batch, queries)), lse
    else:
        # Without the padded queries, the kernel's bottom-right alignment counts real keys only.
        indices, cu_seqlens = packing(real_BQ)
        real = call._replace(
            q=take_rows(call.q, indices), cu_seqlens_q=cu_seqlens, max_seqlen_q=queries
        )
        out, lse = _packed(kernel, real, request)
        lse = None if lse is None else pad(lse.T, indices, batch, queries).mT
        result = pad(out, indices, batch, queries), lse
    return result if real_BQ is None else hide_rows(result, ~real_BQ[:, None])


def _packed(
    kernel: FlashKernel, call: Call, request: Request, all_queries_inside: bool = False
) -> Result:
    cu_seqlens_q, cu_seqlens_k = as_int32(call.cu_seqlens_q), as_int32(call.cu_seqlens_k)
    assert cu_seqlens_q is not None
    assert cu_seqlens_k is not None
    q, k, v = call.q, call.k, call.v
    if request.training:
        # The gradients of rows that meet no row of the other side are left uninitialised.
        q = zero_rows(q, _paired(cu_seqlens_q, q.shape[0], cu_seqlens_k))
        paired_T = _paired(cu_seqlens_k, k.shape[0], cu_seqlens_q)
        k, v = zero_rows(k, paired_T), zero_rows(v, paired_T)
    longest_q = _bound(call.max_seqlen_q, q.shape[0])
    longest_k = _bound(call.max_seqlen_k, k.shape[0])
    if request.invariant or not all_queries_inside:
        # Told 1, FlashAttention assumes exactly one query a sequence, and splits the keys.
        longest_q = max(longest_q, 2)
    if call.reach[1] != 0:
        longest_k = max(longest_k, longest_q)  # see `needs_varlen`
    packed = call._replace(
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=longest_q,
        max_seqlen_k=longest_k,
    )
    result = _mended(kernel(packed, request))
    if all_queries_inside:
        return result
    return hide_rows(result, ~rows_inside(cu_seqlens_q, q.shape[0])[None])


def _mended(result: Result) -> Result:
    out, lse = result
    return out, None if lse is None else lse.masked_fill(lse == torch.inf, -torch.inf)


def _bound(given: int | None, rows: int) -> int:
    """An upper bound on the longest sequence. The exact figure would need a wait."""
    return rows if given is None else max(1, min(given, rows))


def _evenly(like: Tensor, batch: int, length: int) -> Tensor:
    return torch.arange(batch + 1, dtype=torch.int32, device=like.device) * length


def _paired(cu_seqlens: Tensor, rows: int, other_cu_seqlens: Tensor) -> Tensor:
    """The rows inside a sequence that isn't empty on the other side."""
    return (
        rows_inside(cu_seqlens, rows)
        & (other_cu_seqlens.diff() > 0)[sequence_of_rows(cu_seqlens, rows)]
    )
