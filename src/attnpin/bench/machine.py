"""This machine's own limits, against which each result is given."""

import platform
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from attnpin.bench.timing import seconds
from attnpin.bench.work import Run
from attnpin.kernels.cpu import core

_STREAMED_FLOATS = 1 << 27  # 512 MiB, beyond the caches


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


@dataclass(frozen=True)
class Limit:
    """A loop that does nothing but `amount` flops, or bytes of reading."""

    name: str
    run: Run
    amount: float

    def best_rate(self, tries: int = 15) -> float:
        return self.amount / min(seconds(self.run) for _ in range(tries))


def _widest_kernels() -> Any:
    core.kernels()  # explains a core that didn't load
    return next(iter(core.instruction_sets().values()))


def fma_peak() -> Limit:
    spin = partial(_widest_kernels().spin_fma, torch.get_num_threads(), 1_000_000)
    return Limit("float32 FMA peak", spin, spin())


def read_bandwidth() -> Limit:
    kernels, data = _widest_kernels(), torch.ones(_STREAMED_FLOATS, dtype=torch.float32)

    def read() -> object:
        return kernels.read_memory(torch.get_num_threads(), core.view(data))

    return Limit("read bandwidth", read, data.nbytes)


def measure_machine() -> Machine:
    gflops, gb_s = (limit().best_rate() / 1e9 for limit in (fma_peak, read_bandwidth))
    threads, version = torch.get_num_threads(), str(torch.__version__)
    return Machine(_cpu_name(), core.kernels().name, threads, version, gflops, gb_s)
