"""Attention as custom operators, for autograd and for tracing."""

from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.records.call import Call

# A tile holds at most this much of the value dimension; wider values are run in slices.
WIDEST_VALUE = 256

# Fields of `Call`, in the order in which both operators take them, after q, k and v.
_TENSORS = (
    "sinks",
    "alibi_slopes",
    "mask",
    "bias",
    "key_mask",
    "kv_lens",
    "block_table",
    "cu_seqlens_q",
    "cu_seqlens_k",
)
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, "
    + "".join(f"Tensor? {name}, " for name in _TENSORS)
    + "SymInt? max_seqlen_q, SymInt? max_seqlen_k, float scale, float softcap, "
    "SymInt left, SymInt right"
)
_TENSOR_COUNT = 3 + len(_TENSORS)


def _flatten(call: Call) -> tuple[Any, ...]:
    tensors = [getattr(call, name) for name in _TENSORS]
    bounds = (call.max_seqlen_q, call.max_seqlen_k)
    return (call.q, call.k, call.v, *tensors, *bounds, call.scale, call.softcap, *call.reach)


def _unflatten(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Call:
    *tensors, max_q, max_k, scale, softcap, left, right = rest
    named = dict(zip(_TENSORS, tensors, strict=True), max_seqlen_q=max_q, max_seqlen_k=max_k)
    return Call(q, k, v, scale, window=(left, right), softcap=softcap, **named)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    from attnpin.kernels.triton.attention import forward

    return forward(_unflatten(*arguments[:-1]), invariant=arguments[-1])


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *batch, queries, heads, _ = q.shape
    out = q.new_empty(*batch, queries, heads, v.shape[-1])
    return out, q.new_empty(*batch, heads, queries, dtype=torch.float32)


def _backward(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    """The gradients of q, k, v and, in float32, of the sinks (zeros if there are none)."""
    from attnpin.kernels.triton.attention import backward

    return backward(_unflatten(*arguments), out, lse, d_out, d_lse)


def _fake_backward(out: Tensor, lse: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *(x.new_empty(x.shape) for x in rest[2:5]), lse.new_empty(out.shape[-2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSOR_COUNT])
    ctx.scalars = inputs[_TENSOR_COUNT:-1]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    dq, dk, dv, d_sinks = _gradients(out, lse, d_out, d_lse, *tensors, *ctx.scalars)
    sinks = tensors[3]
    gradients = (dq, dk, dv, None if sinks is None else d_sinks.to(sinks.dtype))
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


_attention = operator(
    f"triton_attention({_ARGUMENTS}, bool invariant) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    _save,
    _differentiate,
)
_gradients = operator(
    "triton_attention_backward(Tensor out, Tensor lse, Tensor d_out, Tensor d_lse, "
    f"{_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)


def attention(call: Call, invariant: bool) -> tuple[Tensor, Tensor]:
    """`out` and `lse`, differentiable in q, k, v and the sinks."""
    if call.v.shape[-1] <= WIDEST_VALUE:
        return _attention(*_flatten(call), invariant)
    parts = [attention(call._replace(v=v), invariant) for v in call.v.split(WIDEST_VALUE, -1)]
    return torch.cat([out for out, _ in parts], -1), parts[0][1]
