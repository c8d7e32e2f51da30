"""The memory-efficient CUDA kernel inside torch, through the ATen operator behind SDPA."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnpin.backends.adapting.adapter import Adapter, Result
from attnpin.backends.adapting.biases import attend_centred
from attnpin.backends.adapting.masked import BIAS_IN_Q_DTYPE, attend_masked
from attnpin.backends.adapting.spans import padded_to
from attnpin.backends.adapting.tensors import round_up
from attnpin.backends.limits import FLOATS, IN_TRAINING, OFF, AtLeast, Between, Limit, OneOf, When
from attnpin.records.call import Call
from attnpin.records.request import Request

_FOR_BFLOAT16 = When("for bfloat16", lambda r: r.dtype == torch.bfloat16)
_BIAS_ALIGNMENT = 16


class SdpaEfficient(Adapter):
    name = "sdpa_efficient"
    summary = "the memory-efficient kernel inside torch's SDPA"
    invariance = "never"
    limits = (
        Limit("device.type", OneOf("cuda"), "it has only CUDA kernels"),
        Limit("dtype", FLOATS, "it has no other kernels"),
        Limit("device.capability", Between((5, 0), (12, 1)), "torch builds it for these alone"),
        Limit("device.capability", AtLeast((8, 0)), "older GPUs lack it", _FOR_BFLOAT16),
        Limit("softcap", OFF, "the kernel has none"),
        *BIAS_IN_Q_DTYPE,
        Limit("lse", OFF, "its backward drops the gradient of lse", IN_TRAINING),
        Limit("sinks", OFF, "they are built from lse, whose gradient it drops", IN_TRAINING),
        Limit("invariant", OFF, "padding and packing move where its key tiles start"),
    )

    def attend(self, call: Call, request: Request) -> Result:
        sizes = round_up(request.head_dim), round_up(request.value_dim)
        return attend_masked(partial(attend_centred, _kernel), call, request, sizes, request.dtype)


def _kernel(call: Call, request: Request) -> Result:
    batch, queries, heads, _ = call.q.shape
    q, k, v = (_with_heads(x, heads).transpose(1, 2) for x in (call.q, call.k, call.v))
    bias, keys = call.bias, call.k.shape[1]
    if bias is not None:  # each of its rows must start on a 16-byte boundary
        bias = padded_to(bias, round_up(keys + 1, _BIAS_ALIGNMENT), 0)[..., :keys]
        bias = bias.expand(batch, heads, queries, keys)
    if request.training and request.deterministic:
        out_BHQE = _OneSplit.apply(q, k, v, bias, call.dropout_p, call.causal, call.scale)
        return out_BHQE.transpose(1, 2), None
    out_BHQE, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        q,
        k,
        v,
        bias,
        request.training or call.return_lse,
        call.dropout_p,
        call.causal,
        scale=call.scale,
    )
    return out_BHQE.transpose(1, 2), lse[..., :queries] if call.return_lse else None


def _with_heads(x_BSGD: Tensor, heads: int) -> Tensor:
    """Repeat the key and value heads, since not every torch's kernel shares them."""
    if x_BSGD.shape[2] == heads:
        return x_BSGD
    repeats = heads // x_BSGD.shape[2]
    return x_BSGD[:, :, :, None].expand(-1, -1, -1, repeats, -1).contiguous().flatten(2, 3)


class _OneSplit(torch.autograd.Function):
    """The same kernel, with a backward that doesn't split the keys between racing blocks.

    Torch's own backward does that only under its process-wide flag, and not if it is warn-only.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        dropout_p: float,
        causal: bool,
        scale: float,
    ) -> Tensor:
        out, lse, seed, offset = torch.ops.aten._scaled_dot_product_efficient_attention(
            q, k, v, bias, True, dropout_p, causal, scale=scale
        )
        ctx.save_for_backward(q, k, v, bias, out, lse, seed, offset)
        ctx.settings = dropout_p, causal, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        bias_gradient = ctx.needs_input_grad[3]
        gradients = _backward_op(grad_out, *ctx.saved_tensors, *ctx.settings, bias_gradient)
        return *gradients[:3], gradients[3] if bias_gradient else None, None, None, None


# The ATen operator's own meta function has its arguments out of step, so it can't be traced.
@torch.library.custom_op("attnpin::sdpa_efficient_backward", mutates_args=())
def _backward_op(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    causal: bool,
    scale: float,
    bias_gradient: bool,
) -> list[Tensor]:
    """Tensors are `[B, H, S, D]` here, and `[B, S, H, D]` in the ATen operator."""
    *gradients, grad_bias = torch.ops.aten._efficient_attention_backward(
        grad_out.transpose(1, 2).contiguous(),
        *(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, out.transpose(1, 2)),
        *(None, None, q.shape[2], k.shape[2], lse, dropout_p, seed, offset),
        int(causal),  # 1 is causal from the top left
        bias_gradient,
        scale=scale,
        num_splits_key=1,
    )
    gradients = [gradient.contiguous().transpose(1, 2) for gradient in gradients]
    return [*gradients, grad_bias.contiguous()] if bias_gradient else gradients


@_backward_op.register_fake
def _(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any, *rest: Any) -> list[Tensor]:
    gradients = [x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in (q, k, v)]
    return [*gradients, bias.new_empty(bias.shape)] if rest[-1] else gradients
