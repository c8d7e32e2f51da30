"""The softmax weights of one call, a block of queries at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attnpin.backends.reference.inputs import Inputs, Tokens, locate_tokens
from attnpin.records.call import UNLIMITED

SCORES_PER_BLOCK = 2**22


class Block(NamedTuple):
    """Some queries against some keys. The large tensors are `[B, H, Q, K]`."""

    rows: slice
    columns: slice
    weights: Tensor  # after softmax, before dropout
    kept: Tensor | None  # dropout's factor
    squashed: Tensor | None  # softcap's tanh
    distance: Tensor  # [B, 1, Q, K]
    sink_weight: Tensor | None  # [B, H, Q]
    lse: Tensor  # [B, H, Q]


class Problem:
    """One call in the working precision, with heads before tokens and padding zeroed."""

    def __init__(self, x: Inputs) -> None:
        self.x = x
        self.dtype = torch.promote_types(x.q.dtype, torch.float32)
        self.packed = x.cu_seqlens_q is not None
        self.queries, self.keys = locate_tokens(x)
        self.q_BHQD = self.heads_first(x.q, self.queries)
        self.k_BGKD = self.heads_first(x.k, self.keys)
        self.v_BGKE = self.heads_first(x.v, self.keys)

    def heads_first(self, tensor: Tensor, tokens: Tokens) -> Tensor:
        if self.packed:
            tensor = tensor.flatten(0, -3)[None]
        # A zero weight times NaN is NaN, so padding has to go, not just be masked.
        tensor = torch.where(tokens.real[:, :, None, None], tensor, 0)
        return tensor.transpose(1, 2).to(self.dtype).contiguous()

    def tokens_first(self, tensor_BHSD: Tensor, like: Tensor) -> Tensor:
        shape = (*like.shape[:-1], tensor_BHSD.shape[-1])
        # Always a copy: autograd forbids changing a function's output in place if it is a view.
        tensor = tensor_BHSD.transpose(1, 2).reshape(shape)
        return tensor.to(like.dtype, memory_format=torch.contiguous_format, copy=True)

    def by_group(self, tensor_BHQX: Tensor) -> Tensor:
        """Stack the query heads that share a key head, so that keys need no copies."""
        return tensor_BHQX.unflatten(1, (self.k_BGKD.shape[1], -1)).flatten(2, 3)

    def times(self, left_BHQX: Tensor, right_BGXY: Tensor) -> Tensor:
        return (self.by_group(left_BHQX) @ right_BGXY).reshape(*left_BHQX.shape[:3], -1)

    def spans(self) -> Iterator[tuple[int, int, slice]]:
        """Ranges of queries, each with the keys it might see."""
        x = self.x
        # Reading boundaries would wait for a GPU.
        if x.cu_seqlens_q is None or not x.q.is_cpu:
            yield 0, self.q_BHQD.shape[2], slice(0, self.k_BGKD.shape[2])
            return
        ends_q = x.cu_seqlens_q.tolist()
        if x.cu_seqlens_k is None:
            ends_k = [index * x.k.shape[1] for index in range(len(ends_q))]
        else:
            ends_k = x.cu_seqlens_k.tolist()
        for (start, end), columns in zip(pairwise(ends_q), pairwise(ends_k), strict=True):
            yield start, end, slice(*columns)

    def blocks(self) -> Iterator[Block]:
        """The same blocks, with the same dropout, every time."""
        generator = None
        if self.x.seed is not None and not self.x.q.is_meta:
            generator = torch.Generator(self.x.q.device).manual_seed(int(self.x.seed))
        batch, heads = self.q_BHQD.shape[:2]
        for start, end, columns in self.spans():
            scores_per_query = batch * heads * (columns.stop - columns.start)
            if scores_per_query:
                step = max(1, SCORES_PER_BLOCK // scores_per_query)
                for first in range(start, end, step):
                    yield self.block(slice(first, min(first + step, end)), columns, generator)

    def block(self, rows: slice, columns: slice, generator: torch.Generator | None) -> Block:
        x = self.x
        distance = (
            self.queries.position[:, None, rows, None] - self.keys.position[:, None, None, columns]
        )
        visible = self.visible(rows, columns, distance)
        scores = self.times(self.q_BHQD[:, :, rows], self.k_BGKD[:, :, columns].mT) * x.scale
        squashed = None
        if x.softcap:
            squashed = torch.tanh(scores / x.softcap)
            scores = squashed * x.softcap
        if x.slopes is not None:
            scores = scores - self.slopes_BHQ(x.slopes, rows)[..., None] * distance.abs()
        if x.bias is not None:
            scores = scores + rows_of(x.bias, rows).to(self.dtype)
        weights, sink_weight, lse = self.softmax(scores.masked_fill(~visible, -torch.inf))
        kept = None
        if generator is not None:
            kept = torch.empty_like(weights).bernoulli_(1 - x.dropout_p, generator=generator)
            kept /= 1 - x.dropout_p
        return Block(rows, columns, weights, kept, squashed, distance, sink_weight, lse)

    def visible(self, rows: slice, columns: slice, distance: Tensor) -> Tensor:
        x, queries, keys = self.x, self.queries, self.keys
        visible = queries.real[:, None, rows, None] & keys.real[:, None, None, columns]
        if self.packed:
            visible &= (
                queries.sequence[:, None, rows, None] == keys.sequence[:, None, None, columns]
            )
        if x.left != UNLIMITED:
            visible &= distance <= x.left
        if x.right != UNLIMITED:
            visible &= distance >= -x.right
        return visible if x.mask is None else visible & rows_of(x.mask, rows)

    def slopes_BHQ(self, slopes: Tensor, rows: slice) -> Tensor:
        if slopes.ndim == 1:
            return slopes.to(self.dtype)[None, :, None]
        # The extra row serves the rows past the last boundary.
        slopes = torch.nn.functional.pad(slopes.to(self.dtype), (0, 0, 0, 1))
        return slopes[self.queries.sequence[:, rows]].mT

    def softmax(self, scores: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The keys' weights, the sink's, and the log-sum-exp. A row of -inf has zero weights."""
        peak = scores.detach().amax(-1)
        sinks = None if self.x.sinks is None else self.x.sinks.to(self.dtype)[:, None]
        if sinks is not None:
            peak = torch.maximum(peak, sinks.detach())
        peak = peak.masked_fill(peak.isneginf(), 0)
        weights = (scores - peak[..., None]).exp()
        sink = None if sinks is None else (sinks - peak).exp()
        total = weights.sum(-1) if sink is None else weights.sum(-1) + sink
        divisor = total.masked_fill(total == 0, 1)
        sink_weight = None if sink is None else sink / divisor
        return weights / divisor[..., None], sink_weight, peak + total.log()


def rows_of(tensor_BHQK: Tensor, rows: slice) -> Tensor:
    return tensor_BHQK if tensor_BHQK.shape[2] == 1 else tensor_BHQK[:, :, rows]
