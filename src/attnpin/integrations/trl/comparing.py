"""Check the ratios at every step, and put them in TRL's log."""

from typing import Any

from torch import Tensor

from attnpin.compat import trl as internals
from attnpin.rl.ratios import OnMismatch, Ratios


class Comparison:
    on_mismatch: OnMismatch

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.since_log: dict[str, Ratios] = {}

    def add(self, mode: str, sampled_T: Tensor, scored_T: Tensor) -> None:
        found = Ratios.of(sampled_T, scored_T, self.trainer.accelerator.gather)
        metrics = internals.metrics(self.trainer, mode)
        before = self.since_log[mode] if metrics["attnpin/identical"] else Ratios()
        self.since_log[mode] = before.joined(found)
        metrics.update((name, [x]) for name, x in self.since_log[mode].metrics().items())
        found.check(self.on_mismatch, self.trainer.state.global_step + 1, "trainer.model")
