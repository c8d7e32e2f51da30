"""Inside `attnpin.accumulating`, operators add a weight's gradient to integers, and return none.

An operator finds the parameter behind its weight in autograd's graph. Whatever it can't follow, or
can't tell the tokens of, gets an ordinary gradient, which the block refuses when it arrives.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnpin.compat.torch import Route, is_wanted, route_to_parameter
from attnpin.kernels.context import context
from attnpin.ops import devices
from attnpin.ops.reductions import row_sum
from attnpin.ops.runs import Rows

# The ledgers of the open blocks. Not for each thread, since a checkpoint may be recomputed on
# another, and must take the same steps there.
OPEN: list[Any] = []


class Target(NamedTuple):
    """Where the gradient of one of an operator's weights goes."""

    rows: Rows
    sums: Tensor | None  # in the weight's shape; None if another rank counts these tokens
    spoiled: Tensor
    slopes: Tensor | None  # of the weight by its parameter, element by element, unless 1

    def add_products(self, a_RM: Tensor, b_RN: Tensor, ends_X: Tensor | None = None) -> None:
        """`a.T @ b`, or that for each group's rows."""
        if self.sums is None:
            return
        sums_XMN = self.sums[None] if ends_X is None else self.sums
        if ends_X is None:
            ends_X = torch.full((1,), len(a_RM), device=a_RM.device)
        if sums_XMN.stride(2) != 1:
            sums_XMN, a_RM, b_RN = sums_XMN.mT, b_RN, a_RM
        with _contiguous(sums_XMN) as sums:
            operands = self.rows.in_runs(a_RM, b_RN, ends_X)
            devices.primitives(sums).add_products(sums, self.spoiled, *operands)

    def add_rows(
        self, terms: Tensor, factors: Tensor | None = None, targets: Tensor | None = None
    ) -> None:
        """Each token's `terms * factors`, to the whole weight or to its rows `targets`."""
        if self.sums is None or self.sums.numel() == 0:
            return
        width = self.sums.numel() if targets is None else self.sums.shape[1]
        terms_RN = terms.reshape(-1, width)
        if self.slopes is not None:
            terms_RN = terms_RN * self.slopes.flatten()
        factors_RN = None if factors is None else factors.reshape(-1, width)
        targets_R = None if targets is None else targets.flatten()
        with _contiguous(self.sums) as sums:
            add = devices.primitives(sums).add_rows
            add(sums.view(-1, width), self.spoiled, terms_RN, factors_RN, targets_R)


@contextmanager
def _contiguous(sums: Tensor) -> Iterator[Tensor]:
    copy = sums.contiguous()
    yield copy
    if copy is not sums:
        sums.copy_(copy)


def for_products(ctx: Any, index: int, leading: Sequence[int]) -> Target | None:
    """In a backward pass. `index` counts the operator's tensors, and `leading` is its rows'."""
    rows = getattr(ctx, "rows", None)
    return _target(ctx, index, rows and rows.matching(leading), as_it_is=True)


def for_rows(ctx: Any, index: int, leading: Sequence[int], as_it_is: bool = False) -> Target | None:
    """The same for `add_rows`. With `as_it_is`, the weight must have its parameter's values."""
    rows = getattr(ctx, "rows", None)
    return _target(ctx, index, rows if rows and rows.span(leading) else None, as_it_is)


def _target(ctx: Any, index: int, rows: Rows | None, as_it_is: bool) -> Target | None:
    if rows is None or torch.is_grad_enabled():
        return None
    route = route_to_parameter(ctx.next_functions[index][0])
    if route is None or not is_wanted(route) or (as_it_is and route.computes):
        return None
    if (account := rows.ledger.account_of(route.parameter)) is None:
        return None
    sums = account.sums_for(rows)
    for step in route.steps if sums is not None else ():
        sums = step(sums) if callable(step) else sums
    return Target(rows, sums, account.spoiled, _slopes(route) if route.computes else None)


def _slopes(route: Route) -> Tensor:
    held: Any = route.parameter.detach()
    values = (held.to_local() if hasattr(held, "to_local") else held).float()
    slopes = torch.ones_like(values)
    for step in route.steps:
        if callable(step):
            values, slopes = step(values), step(slopes)
        elif step == "neg":
            values, slopes = -values, -slopes
        else:
            values = values.exp()
            slopes = slopes * values
    return slopes


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.rows, ctx.shape = context.rows, x.shape
        return x.expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        own = [dim - len(ctx.shape) for dim, size in enumerate(ctx.shape) if size != 1]
        terms = grad.movedim(own, list(range(-len(own), 0)))
        copies = terms.shape[: terms.ndim - len(own)]
        if (target := for_rows(ctx, 0, copies)) is not None:
            target.add_rows(terms)
            return None, None
        rows = grad.movedim(own, list(range(len(own)))).reshape(ctx.shape.numel(), copies.numel())
        return row_sum(rows).view(ctx.shape).to(grad.dtype), None


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x.expand(shape)`. A weight's copies add to its sums, and any other's in a fixed order."""
    return x if x.shape == tuple(shape) else _Expand.apply(x, shape)
