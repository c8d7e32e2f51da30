"""Draw each row's next token from a random stream of its own."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Seeds = Sequence[int] | Tensor

# Weights become integers, whose sums have no order to depend on. A token under 2**-40 of the
# likeliest is never drawn, and 2**23 tokens fit in 63 bits.
_WEIGHT_SCALE = 2.0**40
_TRIES = 8  # each fails less than once in 64, for a vocabulary of 2**18


def fresh_seeds(prompts: int) -> Tensor:
    """From torch's own generator, so that `torch.manual_seed` repeats a run."""
    return torch.randint(2**63 - 1, (prompts,), device="cpu")


class Streams:
    """One for each sample of each prompt. Their bits are made ahead, and drawn on the device."""

    def __init__(self, seeds: Seeds, samples: int, device: torch.device) -> None:
        self.sources = [
            np.random.PCG64(np.random.SeedSequence(seed % 2**64, spawn_key=(n,)))
            for seed in _integers(seeds)
            for n in range(samples)
        ]
        self.used_B = torch.zeros(len(self.sources), dtype=torch.long, device=device)
        self.bits_BL = self.used_B.new_empty(len(self.sources), 0)

    def draw(
        self, scores_RV: Tensor, rows_R: Tensor, step: int, counts_R: Tensor | None = None
    ) -> Tensor:
        """A token from the softmax of each row, by inverting its cumulative distribution.

        A row's stream moves on only where `counts_R` is true, if that is given.
        """
        weights_RV = (scores_RV - scores_RV.amax(-1, keepdim=True)).exp_().mul_(_WEIGHT_SCALE)
        totals_RV = weights_RV.nan_to_num_(0).long().cumsum_(-1)
        self._make_ahead(2 * (step + _TRIES))  # a step draws at most twice, and seldom tries again
        places_RK = self.used_B[rows_R, None] + torch.arange(_TRIES, device=rows_R.device)
        bits_RK = self.bits_BL[rows_R[:, None], places_RK.clamp_(max=self.bits_BL.shape[1] - 1)]
        targets_R1, tries_R = below(totals_RV[:, -1:].clamp(min=1), bits_RK)
        self.used_B[rows_R] += tries_R if counts_R is None else tries_R * counts_R
        tokens_R = torch.searchsorted(totals_RV, targets_R1, right=True)[:, 0]
        return tokens_R.clamp_(max=scores_RV.shape[1] - 1)  # for a row of NaNs

    def _make_ahead(self, count: int) -> None:
        if count > (held := self.bits_BL.shape[1]):
            more = np.stack([source.random_raw(max(count, held)) for source in self.sources])
            more_BL = torch.from_numpy(more.view(np.int64)).to(self.bits_BL.device)
            self.bits_BL = torch.cat([self.bits_BL, more_BL], 1)


def below(bounds_R1: Tensor, bits_RK: Tensor) -> tuple[Tensor, Tensor]:
    """What NumPy's `integers(bound)` makes of these 64 bits, past 2**32, and how many it takes.

    That is the high half of `bits * bound`. It passes over bits whose low half is under
    `2**64 % bound`, which would favour some results.
    """
    half_R1 = (2**63 - 1) - (2**63 - 1) // bounds_R1 * bounds_R1 + 1
    lows_RK = bits_RK * bounds_R1  # as int64, so one from 2**63 on is negative
    fair_RK = (lows_RK < 0) | (lows_RK >= (half_R1 - bounds_R1 + half_R1) % bounds_R1)
    first_R1 = fair_RK.to(torch.uint8).argmax(1, keepdim=True)
    (a, b), (c, d) = _halves(bits_RK.gather(1, first_R1)), _halves(bounds_R1)
    carried, middle = _halves(a * d + _halves(b * d)[0])
    return a * c + carried + _halves(middle + b * c)[0], first_R1[:, 0] + 1


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return (x >> 32) & 0xFFFFFFFF, x & 0xFFFFFFFF


def check_seeds(seeds: Seeds, prompts: int) -> None:
    # A huge range is refused by its length, without being read.
    count = len(seeds if isinstance(seeds, range) else _integers(seeds))
    if count != prompts:
        raise ValueError(
            f"seeds has {count} entries and input_ids {prompts} prompts. Give each a seed."
        )


def likeliest(scores_BV: Tensor) -> Tensor:
    """The first of equals. On a CPU, NumPy finds it many times faster than torch."""
    if scores_BV.is_cpu and scores_BV.dtype == torch.float32:
        return torch.from_numpy(scores_BV.detach().numpy().argmax(-1))
    return scores_BV.argmax(-1)


def _integers(seeds: Any) -> list[int]:
    try:
        return [operator.index(s) for s in (seeds.tolist() if isinstance(seeds, Tensor) else seeds)]
    except TypeError:
        raise TypeError(
            f"seeds is {seeds!r}; it must hold one integer for each prompt, as range(len(prompts)) "
            "does."
        ) from None
