"""Compare a sampler's logprobs with a trainer's, in the same way for every trainer."""

import math
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from attnpin.records.errors import InvarianceError

OnMismatch = Literal["raise", "warn", "log"]


class Ratios(NamedTuple):
    """`Ratios()` has compared nothing."""

    low: float = math.inf  # the extremes of the trainer's logprob less the sampler's
    high: float = -math.inf
    identical: int = 0
    total: int = 0

    @classmethod
    def of(
        cls, sampled_T: Tensor, scored_T: Tensor, gather: Callable[[Tensor], Tensor] = lambda x: x
    ) -> "Ratios":
        """`gather` joins the ranks' rows, so that all of them raise or none does."""
        if sampled_T.shape != scored_T.shape:
            raise ValueError(
                f"The sampler's logprobs are {tuple(sampled_T.shape)} and the trainer's "
                f"{tuple(scored_T.shape)}. Give one of each for every sampled token."
            )
        gaps_T = (scored_T.detach().double() - sampled_T.double()).flatten()
        gaps_T = gaps_T.nan_to_num(math.inf, math.inf, -math.inf)
        extremes = gaps_T.aminmax() if len(gaps_T) else gaps_T.new_tensor(cls()[:2])
        mine = torch.stack([*extremes, (gaps_T == 0).sum(), gaps_T.new_tensor(len(gaps_T))])
        lows, highs, identical, totals = gather(mine[None]).T.tolist()
        return cls(min(lows), max(highs), int(sum(identical)), int(sum(totals)))

    def joined(self, other: "Ratios") -> "Ratios":
        extremes = min(self.low, other.low), max(self.high, other.high)
        return Ratios(*extremes, self.identical + other.identical, self.total + other.total)

    @property
    def gap(self) -> float:
        return max(0.0, -self.low, self.high)

    def metrics(self) -> dict[str, float]:
        """For a trainer's log. Join the steps first: an average of extremes would hide them."""
        extremes = (self.low, self.high) if self.total else (0, 0)
        least, most = torch.tensor(extremes, dtype=torch.float64).exp().tolist()
        return {
            "attnpin/identical": self.identical / self.total if self.total else 1.0,
            "attnpin/logprob_gap": self.gap,
            "attnpin/ratio_min": least,
            "attnpin/ratio_max": most,
        }

    def check(self, on_mismatch: OnMismatch, step: int | None, model: str = "model") -> None:
        """`model` is what the user calls it."""
        if self.identical == self.total or on_mismatch == "log":
            return
        message = (
            f"{'' if step is None else f'At step {step}, '}{self.total - self.identical} of "
            f"{self.total} logprobs differ between sampling and training, by up to "
            f"{self.gap:.3g}. Run attnpin.verify({model}) to find the module, and check that "
            "nothing changes the weights, adapters or temperature in between."
        )
        if on_mismatch == "raise":
            raise InvarianceError(message)
        warnings.warn(message, stacklevel=2)


def check_on_mismatch(on_mismatch: object, name: str = "on_mismatch") -> None:
    if on_mismatch not in get_args(OnMismatch):
        raise ValueError(f"{name} is {on_mismatch!r}; it must be 'raise', 'warn' or 'log'.")
