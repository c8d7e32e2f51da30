"""Runs a piece of work, and states the outcome as ratios."""

from dataclasses import dataclass

from attnpin.bench import machine
from attnpin.bench.memory import peak_bytes
from attnpin.bench.timing import interleave
from attnpin.bench.work import OURS, Work

_QUICK_RUN_S = 0.5


@dataclass(frozen=True)
class Entry:
    median_s: float
    spread: float  # the interquartile range over the median
    rounds: int
    peak_bytes: int | None
    share_of_limit: float | None
    tokens_per_s: float | None
    extra_memory: float | None  # beyond inputs and outputs, as a multiple of them


@dataclass(frozen=True)
class Result:
    group: str
    case: str
    limit: str | None
    contenders: dict[str, Entry]
    speedups: dict[str, float]  # each peer's median time over attnpin's
    fastest_peer: str
    tokens_run_over_needed: float | None = None

    @property
    def speedup(self) -> float:
        return self.speedups[self.fastest_peer]


def measure(work: Work, budget_s: float) -> Result:
    # The limit takes its turn with the contenders, since a shared machine's speed drifts.
    limit = (
        machine.fma_peak() if work.flops else machine.read_bandwidth() if work.bytes_read else None
    )
    timings = interleave(work.contenders | ({limit.name: limit.run} if limit else {}), budget_s)
    least_s = 0.0
    if limit:
        least_s = timings.pop(limit.name).median_s * (work.flops or work.bytes_read) / limit.amount
    entries = {}
    for name, timing in timings.items():
        worth_a_run = work.tensor_bytes or timing.median_s < _QUICK_RUN_S
        peak, extra = peak_bytes(work.contenders[name]) if worth_a_run else None, None
        if peak is not None and work.tensor_bytes:
            extra = max(0, peak - work.result_bytes) / work.tensor_bytes
        entries[name] = Entry(
            timing.median_s,
            timing.spread,
            timing.rounds,
            peak,
            least_s / timing.median_s if limit else None,
            work.tokens / timing.median_s if work.tokens else None,
            extra,
        )
    ours = entries[OURS].median_s
    speedups = {name: entry.median_s / ours for name, entry in entries.items() if name != OURS}
    fastest = min(speedups, key=speedups.__getitem__)
    named = work.group, work.case, limit.name if limit else None
    return Result(*named, entries, speedups, fastest, work.tokens_run_over_needed)
