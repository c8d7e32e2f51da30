"""One bar for each case: attnpin's speed-up over the fastest peer."""

import os
from itertools import groupby
from pathlib import Path
from typing import Any

from attnpin.bench.machine import Machine
from attnpin.bench.results import Result

_SUFFIXES = (".png", ".svg", ".pdf")


def new_figure(path: Path) -> Any:
    """Fails now, rather than after minutes of measuring, if the plot couldn't be saved."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot is {path}. End its name with one of {', '.join(_SUFFIXES)}.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(
            f"--plot is {path}, which can't be written. Name a file in a folder that exists."
        )
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("--plot needs matplotlib. Run: pip install matplotlib") from error
    return Figure(layout="constrained")


def draw(figure: Any, results: list[Result], machine: Machine, path: Path) -> None:
    axes = figure.subplots()
    labels: list[str] = []
    for group, members in groupby(results, key=lambda result: result.group):
        headline = len(labels)
        labels.append("")
        axes.text(0.02, headline + 0.1, group, va="center", fontweight="bold", fontsize=9)
        for result in members:
            colour = "#2a6fb0" if result.speedup >= 1 else "#c0502e"
            bars = axes.barh(len(labels), result.speedup, color=colour)
            note = f"{result.speedup:.2f} over {result.fastest_peer}"
            axes.bar_label(bars, [note], padding=3, fontsize=8)
            labels.append(result.case)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(labels) - 0.4, -0.8)
    axes.set_xlim(0, 1.2 * max(1, *(result.speedup for result in results)))
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed-up of bit-exact attnpin over the fastest peer")
    axes.set_title(f"{machine.cpu}, {machine.threads} threads, torch {machine.torch}", fontsize=10)
    figure.set_size_inches(8, 1 + 0.19 * len(labels))
    figure.savefig(path, dpi=110)
