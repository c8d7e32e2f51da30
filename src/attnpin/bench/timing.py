"""Times contenders in turn, so that a change in the machine's speed reaches them all alike."""

import statistics
import time
from dataclasses import dataclass

from attnpin.bench.work import Run

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 200
# A contender that has been timed for this long past the budget sits out the other rounds.
_ENOUGH_S = 3.0


@dataclass(frozen=True)
class Timing:
    median_s: float
    spread: float  # the interquartile range over the median
    rounds: int

    @staticmethod
    def of(samples: list[float]) -> "Timing":
        if len(samples) == 1:
            return Timing(samples[0], 0.0, 1)
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return Timing(median, (high - low) / median, len(samples))


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def interleave(contenders: dict[str, Run], budget_s: float) -> dict[str, Timing]:
    """Rounds of one run each, after a round that warms up, and counts only for the very slow."""
    names, enough_s = list(contenders), budget_s + _ENOUGH_S
    first = {name: seconds(run) for name, run in contenders.items()}
    samples = {name: [first[name]] if first[name] > 2 * enough_s else [] for name in names}
    deadline = time.perf_counter() + budget_s
    for round_number in range(_MOST_ROUNDS):
        if round_number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name in names[:: -1 if round_number % 2 else 1]:
            if sum(samples[name]) < enough_s:
                samples[name].append(seconds(contenders[name]))
    return {name: Timing.of(samples[name]) for name in names}
