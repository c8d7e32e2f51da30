"""Attention sinks inside `attnpin.accumulating`, on any backend: each query has its own term."""

from typing import Any

import torch
from torch import Tensor

from attnpin.dispatch import api
from attnpin.kernels.context import context
from attnpin.ops import sums
from attnpin.ops.reductions import row_sum


def attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Tensor:
    if sinks is None or not (sinks.requires_grad and torch.is_grad_enabled()):
        return api.attention(q, k, v, sinks=sinks, **options)
    out, lse = api.attention(q, k, v, sinks=sinks.detach(), return_lse=True, **options)
    return _Sinks.apply(out, lse.detach().mT, sinks)


class _Sinks(torch.autograd.Function):
    """A sink takes its share of a query's weight, and gives nothing for it."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor, sinks_H: Tensor) -> Tensor:
        ctx.rows = context.rows
        ctx.save_for_backward(out, (sinks_H.float() - lse).exp().masked_fill(lse.isinf(), 0))
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, shares = ctx.saved_tensors
        terms = -shares * row_sum(grad.float() * out.float())
        # The queries are tokens of the pass, though they may have been unpadded or exchanged.
        if (target := sums.for_rows(ctx, 2, ctx.rows.places.shape if ctx.rows else ())) is None:
            return grad, None, terms.flatten(0, -2).sum(0)
        target.add_rows(terms)
        return grad, None, None
