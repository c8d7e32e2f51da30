"""Times contenders in turn, so that a change in the machine's speed reaches them all alike."""

import statistics
import time
from dataclasses import dataclass

from attnpin.bench.work import Run

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 200


@dataclass(frozen=True)
class Timing:
    median_s: float
    spread: float  # the interquartile range over the median
    rounds: int

    @staticmethod
    def of(samples: list[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return Timing(median, (high - low) / median, len(samples))


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def interleave(contenders: dict[str, Run], budget_s: float) -> dict[str, Timing]:
    """Rounds of one run each, after an untimed round that compiles and warms up."""
    for run in contenders.values():
        run()
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + budget_s
    for round_number in range(_MOST_ROUNDS):
        if round_number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name in names[:: -1 if round_number % 2 else 1]:
            samples[name].append(seconds(contenders[name]))
    return {name: Timing.of(samples[name]) for name in names}
