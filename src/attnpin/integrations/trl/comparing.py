"""Compare the sampler's logprobs with the trainer's at every step, and log how they agree."""

import math
import warnings
from typing import Any, Literal

import torch
from torch import Tensor

from attnpin.compat import trl as internals
from attnpin.records.errors import InvarianceError

OnMismatch = Literal["raise", "warn", "log"]


class Comparison:
    on_mismatch: OnMismatch

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.counts: dict[str, list[float]] = {}  # identical and compared since the last log

    def add(self, mode: str, sampled_T: Tensor, scored_T: Tensor) -> None:
        """Every rank sees every rank's figures, so that all of them raise or none does."""
        gaps_T = (scored_T.double() - sampled_T.double()).nan_to_num(math.inf)
        low, high = gaps_T.aminmax() if len(gaps_T) else gaps_T.new_zeros(2)
        mine = torch.stack([low, high, (gaps_T == 0).sum(), gaps_T.new_tensor(len(gaps_T))])
        ranks = self.trainer.accelerator.gather(mine[None])
        low, high = ranks[:, 0].min(), ranks[:, 1].max()
        identical, total = ranks[:, 2:].sum(0).tolist()
        gap = abs(float(max(-low, high)))
        self._log(mode, gap, float(low.exp()), float(high.exp()), identical, total)
        if identical == total or self.on_mismatch == "log":
            return
        message = (
            f"At step {self.trainer.state.global_step + 1}, {total - identical:.0f} of {total:.0f} "
            f"logprobs differ between sampling and training, by up to {gap:.3g}. Run "
            "attnpin.verify(trainer.model) to find the module, and check that nothing changes the "
            "weights, adapters or temperature in between."
        )
        if self.on_mismatch == "raise":
            raise InvarianceError(message)
        warnings.warn(message, stacklevel=2)

    def _log(
        self, mode: str, gap: float, low: float, high: float, identical: float, total: float
    ) -> None:
        """Each list holds one value, since an average of extremes would hide them."""
        metrics = internals.metrics(self.trainer, mode)
        if not metrics["attnpin/identical"]:
            self.counts[mode] = [0, 0]
        counts = self.counts[mode]
        counts[:] = counts[0] + identical, counts[1] + total
        metrics["attnpin/identical"] = [counts[0] / counts[1] if counts[1] else 1.0]
        extremes = (("logprob_gap", max, gap), ("ratio_min", min, low), ("ratio_max", max, high))
        for name, extreme, value in extremes:
            metrics[f"attnpin/{name}"] = [extreme([*metrics[f"attnpin/{name}"], value])]
