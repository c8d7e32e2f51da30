"""How nearly two results agree, bit for bit."""

from typing import NamedTuple

import torch
from torch import Tensor

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Agreement(NamedTuple):
    identical: int
    total: int
    largest_gap: float

    @property
    def exact(self) -> bool:
        return self.identical == self.total

    @property
    def share(self) -> str:
        """Rounded down, so that only exact agreement reads as 100%."""
        return "100%" if self.exact else f"{self.identical * 1000 // self.total / 10:.1f}%"


def agreement(first: Tensor, second: Tensor) -> Agreement:
    """A NaN agrees with nothing, so that a model that gives only NaNs can't pass."""
    first, second = first.detach().cpu(), second.detach().cpu()
    if first.dtype != second.dtype:
        first, second = first.double(), second.double()
    bits = _INTEGERS[first.element_size()]
    same = (first.contiguous().view(bits) == second.contiguous().view(bits)) & ~first.isnan()
    gaps = (first[~same].double() - second[~same].double()).abs()
    return Agreement(int(same.sum()), same.numel(), float(gaps.max()) if len(gaps) else 0.0)
