"""Attention on the C++ core, with its gradients."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from attnpin.kernels.cpu import primitives
from attnpin.kernels.cpu.core import kernels, views, with_contiguous_rows
from attnpin.kernels.operator import operator
from attnpin.records.call import Call

# The order of Attention in csrc/kernels.h.
_TENSORS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? slopes, Tensor? mask, Tensor? bias, "
    "Tensor? key_mask, Tensor? kv_lens, Tensor? block_table, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k"
)
_SETTINGS = (
    "SymInt max_seqlen_q, SymInt max_seqlen_k, SymInt left, SymInt right, float scale, "
    "float softcap"
)
_TENSOR_COUNT = _TENSORS.count(",") + 1


def _row_shape(q: Tensor) -> tuple[int, ...]:
    """`[B, H, Q]` or `[H, T]`."""
    *batch, queries, heads, _ = q.shape
    return (*batch, heads, queries)


def _for_core(tensors: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    q, k, v, *others = tensors
    if q.stride(-1) == k.stride(-1) == v.stride(-1) == 1:
        return tensors
    return with_contiguous_rows(q), with_contiguous_rows(k), with_contiguous_rows(v), *others


def _allocate(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`out`, `lse`, and what only the backward pass reads: `out` unrounded, and row statistics.

    An operator can't return None, so what isn't wanted is an empty vector.
    """
    with_lse, training = rest[-2:]
    rows, shape = _row_shape(q), (*q.shape[:-1], v.shape[-1])
    rounds = training and q.dtype != torch.float32
    return (
        q.new_empty(shape),
        q.new_empty(rows if with_lse else 0, dtype=torch.float32),
        q.new_empty(shape if rounds else 0, dtype=torch.float32),
        q.new_empty((*rows, 2) if training else 0, dtype=torch.float32),
    )


def _forward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors, (with_lse, training) = _for_core(inputs[:_TENSOR_COUNT]), inputs[-2:]
    out, lse, unrounded, statistics = _allocate(*inputs)
    rounds = unrounded.ndim > 1
    kernels().attention(
        get_num_threads(),
        views(*tensors),
        inputs[_TENSOR_COUNT:-2],
        *views(
            unrounded if rounds else out,
            lse if with_lse else None,
            statistics if training else None,
        ),
    )
    if rounds:
        out.copy_(unrounded)
    return out, lse, unrounded, statistics


def _allocate_gradients(
    out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None, *inputs: Any
) -> tuple[Tensor, ...]:
    q, k, v = inputs[:3]
    dsinks = q.new_empty(q.shape[-2], dtype=torch.float32)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), dsinks


def _gradients(
    out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None, *inputs: Any
) -> tuple[Tensor, ...]:
    q, k, v, sinks = inputs[:4]
    if statistics.ndim == 1:  # a graph traced without gradients is being differentiated
        out, _, unrounded, statistics = _forward(*inputs, False, True)
        out = out if q.dtype == torch.float32 else unrounded
    tensors, dout = _for_core(inputs[:_TENSOR_COUNT]), with_contiguous_rows(dout)
    sums = [x.new_empty(x.shape, dtype=torch.float32) for x in (q, k, v)]
    sink_shares = None if sinks is None else q.new_empty(_row_shape(q), dtype=torch.float32)
    kernels().attention_backward(
        get_num_threads(),
        views(*tensors),
        inputs[_TENSOR_COUNT:],
        *views(out, statistics, dout, dlse, *sums, sink_shares),
    )
    if sink_shares is None:
        dsinks = q.new_zeros(q.shape[-2], dtype=torch.float32)
    else:
        dsinks = primitives.row_sum(sink_shares.movedim(-2, 0).flatten(1))
    # Popping frees each float32 sum as soon as it is rounded.
    return (*(sums.pop(0).to(q.dtype) for _ in range(3)), dsinks)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, _, unrounded, statistics = output
    ctx.save_for_backward(
        unrounded if unrounded.ndim > 1 else out, statistics, *inputs[:_TENSOR_COUNT]
    )
    ctx.settings, ctx.with_lse = inputs[_TENSOR_COUNT:-2], inputs[-2]
    ctx.mark_non_differentiable(unrounded, statistics)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> tuple[Any, ...]:
    out, statistics, *tensors = ctx.saved_tensors
    if dout is None:
        dout = torch.zeros_like(out, dtype=tensors[0].dtype)
    dlse = dlse if ctx.with_lse else None
    dq, dk, dv, dsinks = _attention_backward(out, statistics, dout, dlse, *tensors, *ctx.settings)
    rest = (None,) * (_TENSOR_COUNT - 4 + len(ctx.settings) + 2)
    return dq, dk, dv, None if tensors[3] is None else dsinks, *rest


_FOUR_TENSORS = "(Tensor, Tensor, Tensor, Tensor)"
_attention = operator(
    f"cpu_attention({_TENSORS}, {_SETTINGS}, bool with_lse, bool training) -> {_FOUR_TENSORS}",
    _forward,
    _allocate,
    _save,
    _backward,
)
_attention_backward = operator(
    "cpu_attention_backward(Tensor out, Tensor statistics, Tensor dout, Tensor? dlse, "
    f"{_TENSORS}, {_SETTINGS}) -> {_FOUR_TENSORS}",
    _gradients,
    _allocate_gradients,
)


def attention(call: Call, training: bool) -> tuple[Tensor, Tensor | None]:
    """`out` and `lse`. `training` only makes the backward pass cheaper; it changes no bits."""
    q, sinks, slopes, mask, bias = call.q, call.sinks, call.alibi_slopes, call.mask, call.bias
    if slopes is not None:
        sequences = q.shape[0] if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1
        slopes = slopes.float().expand(sequences, -1)
    if mask is not None or bias is not None:
        pages = 1 if call.block_table is None else call.block_table.shape[1]
        shape = (*_row_shape(q), call.k.shape[1] * pages)
        mask = None if mask is None else mask.expand(shape)
        if bias is not None:
            bias = (bias.float() if bias.dtype.itemsize != 2 else bias).expand(shape)
    out, lse, _, _ = _attention(
        q,
        call.k,
        call.v,
        None if sinks is None else sinks.float(),
        slopes,
        mask,
        bias,
        call.key_mask,
        call.kv_lens,
        call.block_table,
        call.cu_seqlens_q,
        call.cu_seqlens_k,
        -1 if call.max_seqlen_q is None else call.max_seqlen_q,
        -1 if call.max_seqlen_k is None else call.max_seqlen_k,
        *call.reach,
        call.scale,
        call.softcap,
        call.return_lse,
        training,
    )
    return out, lse if call.return_lse else None
