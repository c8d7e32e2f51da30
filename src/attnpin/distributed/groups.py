"""Differentiable collectives that move values and never add them, so that no bit changes.

Each backward pass is the exact transpose of its forward pass, as if every rank's loss were a term
of one sum. So a tensor that all ranks hold has a gradient that is a share on each, no model code
needs to know where it meets a split tensor, and only `averaged` ever completes a gradient.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, distributed

from attnpin.distributed.internals import all_gather

Sizes = Sequence[int]  # one for each rank


class Group:
    """The ranks along one or more dimensions of a mesh."""

    def __init__(self, process_group: Any) -> None:
        self.process_group = process_group
        self.size: int = process_group.size()
        self.rank: int = process_group.rank()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def chunks(self, total: int) -> list[int]:
        """As DTensor deals out a dimension: the last ranks may get less, or nothing."""
        most = math.ceil(total / self.size)
        return [max(0, min(most, total - rank * most)) for rank in range(self.size)]

    def balanced(self, total: int) -> list[int]:
        return [total // self.size + (rank < total % self.size) for rank in range(self.size)]

    def start(self, sizes: Sizes) -> int:
        return sum(sizes[: self.rank])

    def own(self, x: Tensor, dim: int, sizes: Sizes) -> Tensor:
        return x.narrow(dim, self.start(sizes), sizes[self.rank])

    def gather(self, x: Tensor, dim: int, sizes: Sizes, last: bool = False) -> Tensor:
        """Every rank's `x`, joined along `dim`.

        `last` says that nothing split follows. All ranks then get one gradient, and keep it.
        """
        if x.shape[dim] != sizes[self.rank]:
            raise ValueError(
                f"Rank {distributed.get_rank()} should hold {sizes[self.rank]} of {sum(sizes)} "
                f"values along dimension {dim}, but its tensor is {list(x.shape)}. The model has "
                "changed since attnpin.parallelize, which must come after every other change."
            )
        return _Gather.apply(x, self, dim % x.ndim, sizes, last)

    def all_to_all(self, rows: Tensor, sent: Sizes, received: Sizes) -> Tensor:
        return _AllToAll.apply(rows, self, sent, received)

    def exchange(self, x: Tensor, deal: tuple[int, Sizes], join: tuple[int, Sizes]) -> Tensor:
        """Turn a split along one dimension, `join`, into a split along another, `deal`."""
        pieces = x.split(list(deal[1]), deal[0])
        shape = pieces[self.rank].shape
        shapes = [(*shape[: join[0]], size, *shape[join[0] + 1 :]) for size in join[1]]
        received = [math.prod(one) for one in shapes]
        flat = torch.cat([piece.flatten() for piece in pieces])
        flat = self.all_to_all(flat, [piece.numel() for piece in pieces], received)
        return torch.cat(list(map(Tensor.view, flat.split(received), shapes)), join[0])

    def overlay(self, x: Tensor) -> Tensor:
        """Each value from the one rank at which it isn't +0."""
        return _Overlay.apply(x, self)

    def collect(self, number: int, device: torch.device) -> list[int]:
        return self.gather(torch.tensor([int(number)], device=device), 0, [1] * self.size).tolist()

    def broadcast(self, x: Tensor) -> None:
        distributed.broadcast(x, group=self.process_group, group_src=0)


def averaged(x: Tensor, groups: Sequence[Group], ranks: int) -> Tensor:
    """`x`, whose gradient will be added up over `groups` and divided by `ranks`."""
    return _Averaged.apply(x, groups, ranks) if x.requires_grad and torch.is_grad_enabled() else x


def owners(sizes: Sizes, indices: Tensor) -> Tensor:
    """The rank that holds each index. Those past the end fall to the last rank."""
    ends = torch.tensor(list(accumulate(sizes))[:-1], device=indices.device, dtype=indices.dtype)
    return torch.bucketize(indices, ends, right=True)


def _summed(x: Tensor, groups: Sequence[Group]) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    for group in groups:
        distributed.all_reduce(x, group=group.process_group)
    return x


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int, sizes: Sizes, last: bool) -> Tensor:
        ctx.settings = group, dim, sizes, last
        if short := max(sizes) - x.shape[dim]:
            x = torch.cat([x, x.new_zeros((*x.shape[:dim], short, *x.shape[dim + 1 :]))], dim)
        pieces = x.new_empty((group.size, *x.shape))
        all_gather(pieces.view(-1), x.contiguous().view(-1), group=group.process_group)
        return torch.cat([pieces[rank].narrow(dim, 0, n) for rank, n in enumerate(sizes)], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group, dim, sizes, last = ctx.settings
        if last:
            return group.own(grad, dim, sizes) * group.size, None, None, None, None
        # A reduce-scatter whose order of addition is ours, and not the library's.
        shares = group.exchange(grad[None], (dim + 1, sizes), (0, [1] * group.size))
        return shares.sum(0), None, None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group, sent: Sizes, received: Sizes) -> Tensor:
        ctx.settings = group, sent, received
        arrived = rows.new_empty((sum(received), *rows.shape[1:]))
        distributed.all_to_all_single(
            arrived, rows.contiguous(), list(received), list(sent), group=group.process_group
        )
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group, sent, received = ctx.settings
        return group.all_to_all(grad, received, sent), None, None, None


class _Overlay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        # As bytes, since adding floats would turn -0 into +0.
        return _summed(x.contiguous().view(torch.uint8), [group]).view(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, [ctx.group]), None


class _Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Sequence[Group], ranks: int) -> Tensor:
        ctx.settings = groups, ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        groups, ranks = ctx.settings
        grad = (grad / ranks).contiguous()
        for group in groups:
            distributed.all_reduce(grad, group=group.process_group)
        return grad, None, None
