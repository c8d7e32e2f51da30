"""The results as text."""

import statistics
from itertools import groupby

from rich import box
from rich.table import Table

from attnpin.bench.counts import Count
from attnpin.bench.machine import Machine
from attnpin.bench.results import Entry, Result
from attnpin.bench.work import OURS


def headline(machine: Machine) -> str:
    return (
        f"{machine.cpu} ({machine.instruction_set}), {machine.threads} threads, "
        f"torch {machine.torch}\nfloat32 FMA peak {machine.fma_peak_gflops:.0f} GFLOP/s, "
        f"read bandwidth {machine.read_bandwidth_gb_s:.1f} GB/s"
    )


def _cells(entry: Entry) -> tuple[str, str, str]:
    rate = ""
    if entry.share_of_limit is not None:
        rate = f"{entry.share_of_limit:.0%}"
    elif entry.tokens_per_s is not None:
        rate = f"{entry.tokens_per_s:.0f} tok/s"
    memory = "" if entry.peak_bytes is None else f"{entry.peak_bytes / 2**20:.0f}"
    if entry.extra_memory is not None:
        memory += f" (+{entry.extra_memory:.1f}x)"
    return f"{1e3 * entry.median_s:.1f} ±{entry.spread / 2:.0%}", rate, memory


def tables(results: list[Result]) -> list[Table]:
    made = []
    for group, grouped in groupby(results, key=lambda result: result.group):
        members = list(grouped)
        mean = statistics.geometric_mean(result.speedup for result in members)
        title = f"{group}: geometric mean {mean:.2f}"
        table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
        table.add_column("case")
        table.add_column("contender")
        for name in ("median ms", members[0].limit or "", "peak MiB", "speed-up"):
            table.add_column(name, justify="right")
        for result in members:
            table.add_row(result.case, OURS, *_cells(result.contenders[OURS]), "")
            for peer, speedup in result.speedups.items():
                table.add_row("", peer, *_cells(result.contenders[peer]), f"{speedup:.2f}")
            if result.tokens_run_over_needed is not None:
                table.add_row(f"  runs {result.tokens_run_over_needed:.2f} times the tokens needed")
        made.append(table)
    return made


def table_of_counts(counts: list[Count]) -> Table:
    title = "counts for one Qwen3 layer"
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("count")
    for name in (OURS, "stock"):
        table.add_column(name, justify="right")
    for count in counts:
        table.add_row(count.what, str(count.attnpin), str(count.stock))
    return table
