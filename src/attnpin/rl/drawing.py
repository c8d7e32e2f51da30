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


def fresh_seeds(prompts: int) -> Tensor:
    """From torch's own generator, so that `torch.manual_seed` repeats a run."""
    return torch.randint(2**63 - 1, (prompts,), device="cpu")


def streams(seeds: Seeds, prompts: int, samples: int) -> list[np.random.Generator]:
    """One for each sample of each prompt."""
    # A huge range is refused by its length, without being read.
    numbers = seeds if isinstance(seeds, range) else _integers(seeds)
    if len(numbers) != prompts:
        raise ValueError(
            f"seeds has {len(numbers)} entries and input_ids {prompts} prompts. Give each a seed."
        )
    return [
        np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed % 2**64, spawn_key=(n,))))
        for seed in numbers
        for n in range(samples)
    ]


def draw(scores_BV: Tensor, streams_B: list[np.random.Generator]) -> Tensor:
    """A token from the softmax of each row, by inverting its cumulative distribution."""
    weights_BV = (scores_BV - scores_BV.amax(-1, keepdim=True)).exp_().mul_(_WEIGHT_SCALE)
    totals_BV = weights_BV.nan_to_num_(0).long().cumsum_(-1)
    targets_B = [
        stream.integers(max(total, 1))
        for stream, total in zip(streams_B, totals_BV[:, -1].tolist(), strict=True)
    ]
    targets_B1 = torch.tensor(targets_B, device=scores_BV.device)[:, None]
    tokens_B = torch.searchsorted(totals_BV, targets_B1, right=True)[:, 0]
    return tokens_B.clamp_(max=scores_BV.shape[1] - 1)  # for a row of NaNs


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
