"""Runs a piece of work, and states the outcome as ratios."""

from dataclasses import dataclass

from attnpin.bench.machine import Machine
from attnpin.bench.memory import peak_bytes
from attnpin.bench.timing import interleave
from attnpin.bench.work import OURS, Work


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

    @property
    def speedup(self) -> float:
        return self.speedups[self.fastest_peer]


def _limit(work: Work, machine: Machine) -> tuple[str | None, float]:
    """What bounds the work, and the seconds that it would take at that bound."""
    if work.flops:
        return "float32 FMA peak", work.flops / machine.fma_peak_gflops / 1e9
    if work.bytes_read:
        return "read bandwidth", work.bytes_read / machine.read_bandwidth_gb_s / 1e9
    return None, 0.0


def measure(work: Work, machine: Machine, budget_s: float) -> Result:
    limit, least_s = _limit(work, machine)
    entries = {}
    for name, timing in interleave(work.contenders, budget_s).items():
        peak, extra = peak_bytes(work.contenders[name]), None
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
    return Result(work.group, work.case, limit, entries, speedups, fastest)
