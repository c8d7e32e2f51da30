"""The backward pass. It recomputes each block, which bounds its memory too."""

import torch
from torch import Tensor

from attnpin.backends.reference.blocks import Block, Problem, rows_of


class Gradients:
    """Sums over blocks. Built of differentiable operators, so second derivatives work."""

    def __init__(self, problem: Problem, grad_out: Tensor, grad_lse: Tensor, wanted: list[bool]):
        self.problem = problem
        x = problem.x
        self.grad_out = problem.heads_first(grad_out, problem.queries)
        self.grad_lse = (grad_lse[None] if problem.packed else grad_lse).to(problem.dtype)
        self.q, self.k, self.v = map(
            torch.zeros_like, (problem.q_BHQD, problem.k_BGKD, problem.v_BGKE)
        )
        # Per query, summed at the end. A query that is in no block has its sink as its lse.
        self.sinks_BHQ = self.grad_lse.clone()
        self.slopes_BHQ = torch.zeros_like(self.grad_lse) if wanted[4] else None
        self.bias = None
        if x.bias is not None and wanted[5]:
            self.bias = x.bias.new_zeros(x.bias.shape, dtype=problem.dtype)

    def add(self, block: Block) -> None:
        problem, rows, columns = self.problem, block.rows, block.columns
        grad_out = self.grad_out[:, :, rows]
        grad_weights = problem.times(grad_out, problem.v_BGKE[:, :, columns].mT)
        dropped = block.weights
        if block.kept is not None:
            dropped, grad_weights = dropped * block.kept, grad_weights * block.kept
        self.v[:, :, columns] += problem.by_group(dropped).mT @ problem.by_group(grad_out)

        shared = self.grad_lse[:, :, rows] - (block.weights * grad_weights).sum(-1)
        shared = shared.masked_fill(block.lse.isneginf(), 0)
        grad_scores = block.weights * (grad_weights + shared[..., None])
        if block.sink_weight is not None:
            self.sinks_BHQ[:, :, rows] = block.sink_weight * shared
        if self.slopes_BHQ is not None:
            self.slopes_BHQ[:, :, rows] = -(grad_scores * block.distance.abs()).sum(-1)
        if self.bias is not None:
            part = rows_of(self.bias, rows)
            part += grad_scores.sum_to_size(part.shape)

        if block.squashed is not None:
            grad_scores = grad_scores * (1 - block.squashed**2)
        grad_scores = grad_scores * problem.x.scale
        q = problem.by_group(problem.q_BHQD[:, :, rows])
        self.q[:, :, rows] = problem.times(grad_scores, problem.k_BGKD[:, :, columns])
        self.k[:, :, columns] += problem.by_group(grad_scores).mT @ q

    def of_slopes(self, slopes_BHQ: Tensor, slopes: Tensor) -> Tensor:
        if slopes.ndim == 1:
            return slopes_BHQ.sum((0, 2))
        if not self.problem.packed:
            return slopes_BHQ.sum(2)
        sequences = torch.arange(slopes.shape[0], device=slopes.device)[:, None]
        member_BT = self.problem.queries.sequence == sequences
        return torch.where(member_BT[:, None], slopes_BHQ, 0).sum(2)

    def totals(self) -> list[Tensor | None]:
        x, tokens_first = self.problem.x, self.problem.tokens_first
        slopes = None
        if self.slopes_BHQ is not None and x.slopes is not None:
            slopes = self.of_slopes(self.slopes_BHQ, x.slopes).to(x.slopes.dtype)
        return [
            tokens_first(self.q, x.q),
            tokens_first(self.k, x.k),
            tokens_first(self.v, x.v),
            None if x.sinks is None else self.sinks_BHQ.sum((0, 2)).to(x.sinks.dtype),
            slopes,
            None if x.bias is None or self.bias is None else self.bias.to(x.bias.dtype),
        ]
