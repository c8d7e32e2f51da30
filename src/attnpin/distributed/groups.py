"""Differentiable collectives that move values and never add them, so that no bit changes.

Each backward pass is the exact transpose of its forward pass, as if every rank's loss were a term
of one sum. So a tensor that all ranks hold has a gradient that is a share on each, no model code
needs to know where it meets a split tensor, and only `averaged` ever completes a gradient.
Shares are added as floats, so `attnpin.accumulating` takes another way: see `Group.completing`.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, distributed

from attnpin.compat.distributed import all_gather, all_sum, all_to_all

Sizes = Sequence[int]  # one for each rank


class Group:
    """The ranks along one or more dimensions of a mesh."""

    completes = False

    def __init__(self, process_group: Any) -> None:
        self.process_group = process_group
        self.size: int = process_group.size()
        self.rank: int = process_group.rank()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    @contextmanager
    def completing(self) -> Iterator[None]:
        """Meanwhile, a tensor that all ranks hold has its complete gradient on each.

        The backward pass then only moves values too. But whatever takes such a tensor into split
        work must say so: by `own`, by `picked_from`, or as `tensor.completing_input` does.
        """
        try:
            self.completes = True
            yield
        finally:
            self.completes = False

    def chunks(self, total: int) -> list[int]:
        """As DTensor deals out a dimension: the last ranks may get less, or nothing."""
        most = math.ceil(total / self.size)
        return [max(0, min(most, total - rank * most)) for rank in range(self.size)]

    def balanced(self, total: int) -> list[int]:
        return [total // self.size + (rank < total % self.size) for rank in range(self.size)]

    def start(self, sizes: Sizes) -> int:
        return sum(sizes[: self.rank])

    def own(self, x: Tensor, dim: int, sizes: Sizes) -> Tensor:
        if self.completes and x.requires_grad:
            return _Own.apply(x, self, dim, sizes)
        return x.narrow(dim, self.start(sizes), sizes[self.rank])

    def picked_from(self, x: Tensor) -> Tensor:
        """`x`, of which each value is about to be used by one rank alone."""
        return _PickedFrom.apply(x, self) if self.completes else x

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

    def gather_objects(self, mine: Any) -> list[Any]:
        everyone = [None] * self.size
        distributed.all_gather_object(everyone, mine, group=self.process_group)
        return everyone

    def broadcast(self, x: Tensor) -> None:
        distributed.broadcast(x, group=self.process_group, group_src=0)


def averaged(tensors: Sequence[Tensor], groups: Sequence[Group], ranks: int) -> Sequence[Tensor]:
    """The same, but their gradients will be added over `groups`, at once, and divided by `ranks`.

    They must have one dtype, and all need gradients.
    """
    return _Averaged.apply(groups, ranks, *tensors)


def owners(sizes: Sizes, indices: Tensor) -> Tensor:
    """The rank that holds each index. Those past the end fall to the last rank."""
    ends = list(accumulate(sizes))[:-1]  # as a tensor, they would be copied from the host
    return sum((indices >= end for end in ends), torch.zeros_like(indices))


def summed(x: Tensor, groups: Sequence[Group]) -> Tensor:
    """For gradients and integers alone."""
    for group in groups:
        x = all_sum(x, group.process_group)
    return x


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int, sizes: Sizes, last: bool) -> Tensor:
        ctx.settings = group, dim, sizes, last
        if short := max(sizes) - x.shape[dim]:
            x = torch.cat([x, x.new_zeros((*x.shape[:dim], short, *x.shape[dim + 1 :]))], dim)
        pieces = all_gather(x.flatten(), group.process_group).view(group.size, *x.shape)
        return torch.cat([pieces[rank].narrow(dim, 0, n) for rank, n in enumerate(sizes)], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group, dim, sizes, last = ctx.settings
        if group.completes:
            return group.own(grad, dim, sizes), None, None, None, None
        if last:
            return group.own(grad, dim, sizes) * group.size, None, None, None, None
        # A reduce-scatter whose order of addition is ours, and not the library's.
        shares = group.exchange(grad[None], (dim + 1, sizes), (0, [1] * group.size))
        return shares.sum(0), None, None, None, None


class _Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int, sizes: Sizes) -> Tensor:
        ctx.group, ctx.settings = group, (dim, sizes)
        return x.narrow(dim, group.start(sizes), sizes[group.rank])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.group.gather(grad, *ctx.settings), None, None, None


class _PickedFrom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.overlay(grad), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group, sent: Sizes, received: Sizes) -> Tensor:
        ctx.settings = group, sent, received
        return all_to_all(rows, list(received), list(sent), group.process_group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group, sent, received = ctx.settings
        return group.all_to_all(grad, received, sent), None, None, None


class _Overlay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        # As bytes, since adding floats would turn -0 into +0.
        return summed(x.contiguous().view(torch.uint8), [group]).view(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad if ctx.group.completes else summed(grad, [ctx.group]), None


class _Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, groups: Sequence[Group], ranks: int, *tensors: Tensor) -> Any:
        ctx.settings = groups, ranks
        ctx.set_materialize_grads(False)  # an unused weight keeps a gradient of None
        return tuple(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        groups, ranks = ctx.settings
        given = [grad for grad in grads if grad is not None]
        if not given:
            return None, None, *grads
        flat = summed(torch.cat([grad.flatten() for grad in given]).div_(ranks), groups)
        parts = iter(flat.split([grad.numel() for grad in given]))
        return None, None, *(grad if grad is None else next(parts).view_as(grad) for grad in grads)
