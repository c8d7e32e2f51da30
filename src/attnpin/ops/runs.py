"""Which token each row of an activation is, for a pass inside `attnpin.accumulating`.

A weight's gradient is a sum over tokens. Only the tokens of one run, which is `RUN` of them counted
from their document's start, are added as floats. R rows, T tokens, C choices, X experts.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.primitives import RUN

_PAST_ANY_PLACE = 2**40


@dataclass(frozen=True)
class Rows:
    ledger: Any  # of the open block
    places: Tensor  # [batch, slots] or [R]: its run's number times RUN, plus its place in the run
    ordered: bool = True  # whether each run's rows lie together, in order
    kept: "Rows | None" = None  # those that reach the head, if only some do
    # If other ranks hold the other tokens: sends tensors' rows to the rank that adds their run.
    exchange: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]] | None = None

    def matching(self, shape: Sequence[int]) -> "Rows | None":
        """Those of an activation with these leading dimensions, if it has one row a token."""
        given, *known = (
            [size for size in each if size != 1]
            for each in (shape, self.places.shape, [self.places.numel()])
        )
        if given in known:
            return self
        return self.kept and self.kept.matching(shape)

    def span(self, shape: Sequence[int]) -> bool:
        """Whether a tensor has its own values for each token, and so no sum over them behind it."""
        rows, slots, count = len(self.places), self.places.shape[-1], self.places.numel()
        folded = len(shape) > 0 and shape[0] % max(count, 1) == 0
        apart = len(shape) > 1 and shape[0] == rows and slots in shape[1:]
        is_kept = self.kept is not None and self.kept.span(shape)
        return folded or apart or is_kept or self.matching(shape) is not None

    def only(self, places: Tensor) -> "Rows":
        return replace(self, places=places, kept=None)

    def sorted_by(self, places_TC: Tensor) -> "Rows | None":
        """Those that `routing.spread` makes."""
        if (rows := self.matching(places_TC.shape[:1])) is None:
            return None
        each_R = rows.places.flatten().to(places_TC.device).repeat_interleave(places_TC.shape[1])
        return rows.only(each_R.scatter(0, places_TC.flatten(), each_R))

    def in_chunks(self, size: int) -> list["Rows"]:
        """At least one, that cut no run in two: each of at most `size` rows, or of one run."""
        ends = (self.places // RUN).unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        cuts, taken = [0], 0
        while taken < len(ends):
            taken = max(bisect_right(ends, cuts[-1] + size), taken + 1)
            cuts.append(ends[taken - 1])
        return list(map(self.only, self.places.tensor_split(cuts[1:-1])))

    def in_runs(self, a_RM: Tensor, b_RN: Tensor, ends_X: Tensor) -> tuple[Tensor, ...]:
        """The last four arguments of `Primitives.add_products`, for whole runs."""
        places_R = self.places.flatten().to(a_RM.device)
        if self.ordered and self.exchange is None:
            return a_RM, b_RN, places_R, ends_X
        every_R, every_X = (torch.arange(len(x), device=x.device) for x in (a_RM, ends_X))
        groups_R = torch.searchsorted(ends_X.long(), every_R, right=True)
        keys_R = groups_R * _PAST_ANY_PLACE + places_R
        if self.exchange is not None:
            a_RM, b_RN, keys_R = self.exchange(places_R, (a_RM, b_RN, keys_R))
        keys_R, order_R = keys_R.sort(stable=True)
        ends_X = torch.searchsorted(keys_R, (every_X + 1) * _PAST_ANY_PLACE)
        return a_RM[order_R], b_RN[order_R], keys_R % _PAST_ANY_PLACE, ends_X


def rows_of(ledger: Any, ranks_BS: Tensor, real_BS: Tensor | None) -> Rows:
    """`ranks_BS` counts the real tokens before each in its document. Padding has its own runs."""
    real_BS = torch.ones_like(ranks_BS, dtype=torch.bool) if real_BS is None else real_BS
    within_BS = ranks_BS % RUN
    runs_BS = (real_BS & (within_BS == 0)).flatten().cumsum(0).view_as(ranks_BS) * 2
    places_BS = torch.where(real_BS, runs_BS * RUN + within_BS, (runs_BS + 1) * RUN)
    return Rows(ledger, places_BS, ordered=bool((places_BS.flatten().diff() >= 0).all()))
