"""This machine's own limits, against which each result is given."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from attnpin.bench.timing import seconds
from attnpin.kernels.cpu import core

_STREAMED_FLOATS = 1 << 28  # 1 GiB, beyond any cache


@dataclass(frozen=True)
class Machine:
    cpu: str
    instruction_set: str
    threads: int
    torch: str
    fma_peak_gflops: float  # in float32
    read_bandwidth_gb_s: float


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*:\s*(.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def measure_machine(tries: int = 7) -> Machine:
    """Each limit is the best of several tries, with the widest vectors that the processor has."""
    in_use, threads = core.kernels().name, torch.get_num_threads()
    widest = next(iter(core.instruction_sets().values()))
    rounds = 4_000_000
    flops = widest.spin_fma(threads, rounds)
    spin_s = min(seconds(lambda: widest.spin_fma(threads, rounds)) for _ in range(tries))
    data = torch.ones(_STREAMED_FLOATS, dtype=torch.float32)
    readers = (lambda: widest.read_memory(threads, core.view(data)), data.sum)
    read_s = min(seconds(read) for read in readers for _ in range(tries))
    gflops, gb_s = flops / spin_s / 1e9, data.nbytes / read_s / 1e9
    return Machine(_cpu_name(), in_use, threads, str(torch.__version__), gflops, gb_s)
