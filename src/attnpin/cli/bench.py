"""`attnpin bench`."""

from collections.abc import Iterator
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer

from attnpin.bench import counts, llama_cpp, plot, table
from attnpin.bench.attention import QUICK, Sizes
from attnpin.bench.groups import COUNTS, GROUPS, LLAMA_CPP, WITH_MODEL, WITH_TRANSFORMERS
from attnpin.bench.machine import measure_machine
from attnpin.bench.results import measure
from attnpin.bench.work import Work
from attnpin.cli.loading import load_model
from attnpin.cli.output import Json, PlainConsole, echo, print_json

_NAMES = (*GROUPS, COUNTS, *WITH_MODEL)


def bench(
    model: Annotated[
        str | None,
        typer.Option(help="Also time this model, a hub name or a folder, pinned beside stock."),
    ] = None,
    only: Annotated[
        str | None, typer.Option(help=f"Groups to run, with commas between: {', '.join(_NAMES)}.")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Small sizes, and no flex, which compiles slowly.")
    ] = False,
    threads: Annotated[int | None, typer.Option(min=1, help="By default, torch's count.")] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="Draw the speed-ups in this PNG, SVG or PDF file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time attnpin's CPU kernels beside PyTorch's own, interleaved in one run."""
    names = _chosen(only, model)
    if plot_path is not None and names == [COUNTS]:
        raise ValueError(
            f"--plot draws speed-ups, and {COUNTS!r} times nothing. Add another group."
        )
    figure = None if plot_path is None else plot.new_figure(plot_path)
    if threads is not None:
        torch.set_num_threads(threads)
    sizes = QUICK if quick else Sizes()
    work: list[Iterator[Work]] = [GROUPS[name](sizes) for name in names if name in GROUPS]
    if model is not None:
        loaded = load_model(model, torch.float32, "cpu")
        if LLAMA_CPP in names and (reason := llama_cpp.objection(loaded.config)):
            if only is not None:
                raise ValueError(f"--only has {LLAMA_CPP!r}, but {reason}")
            echo(f"{LLAMA_CPP} is left out, since {reason}", err=True)
            names.remove(LLAMA_CPP)
        work += [WITH_MODEL[name](loaded, sizes) for name in names if name in WITH_MODEL]

    machine, results = measure_machine(), []
    for group in work:
        for each in group:
            echo(f"{each.group}: {each.case}", err=True)
            results.append(measure(each, budget_s=0.1 if quick else 2.0))
    counted = counts.counts() if COUNTS in names else []

    if as_json:
        report = {"machine": asdict(machine), "results": [asdict(each) for each in results]}
        print_json(report | ({COUNTS: [asdict(each) for each in counted]} if counted else {}))
    else:
        console = PlainConsole()
        if not console.is_terminal:
            console.width = 120
        tables = table.tables(results) + ([table.table_of_counts(counted)] if counted else [])
        console.print(table.headline(machine), "", *tables, sep="\n")
    if plot_path is not None:
        plot.draw(figure, results, machine, plot_path)


def _chosen(only: str | None, model: str | None) -> list[str]:
    missing = [] if find_spec("transformers") else [*WITH_TRANSFORMERS, COUNTS]
    if only is None:
        if missing:
            echo(f"Without transformers, these groups are left out: {', '.join(missing)}", err=True)
        return [name for name in _NAMES if name not in missing]
    names = list(dict.fromkeys(name.strip().lower() for name in only.split(",")))
    for name in names:
        if name not in _NAMES:
            raise ValueError(f"--only has {name!r}. Choose among {', '.join(_NAMES)}.")
        if name in missing:
            raise ValueError(f"--only has {name!r}, which needs: pip install transformers")
        if model is None and name in WITH_MODEL:
            raise ValueError(f"--only has {name!r}, but no model is given. Add --model NAME.")
    if model is not None and WITH_MODEL.keys().isdisjoint(names):
        names.append("model")
    return names
