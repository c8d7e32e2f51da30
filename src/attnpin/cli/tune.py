"""`attnpin tune`."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from attnpin.backends.registry import BACKENDS
from attnpin.bench.tuning import shapes
from attnpin.cli.loading import load
from attnpin.cli.options import parse_device, parse_dtype
from attnpin.cli.output import Json, PlainConsole, print_json
from attnpin.dispatch.machines import device_record, installation
from attnpin.records.request import Request

if TYPE_CHECKING:
    from attnpin.bench.tuning.trials import Trial


def tune(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A hub name or a folder; only its config is read. By default, Qwen3-1.7B's shapes."
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="That of the products and attention.")] = "bfloat16",
    device: Annotated[str | None, typer.Option(help="By default, the current GPU.")] = None,
    minutes: Annotated[float, typer.Option(help="Start no more kernels after this long.")] = 5.0,
    as_json: Json = False,
) -> None:
    """Time the kernel choices that change no bit, on this GPU, and keep the fastest."""
    if not minutes > 0:
        raise ValueError(f"--minutes is {minutes}; it must be above 0.")
    kind = parse_dtype(dtype)
    gpu = _usable_gpu(device, kind)
    found = shapes.QWEN3_1_7B if model is None else shapes.of_model(_without_weights(model))
    report = _tune(found, gpu, kind, time.monotonic() + 60 * minutes)
    if as_json:
        print_json(report)
    else:
        _print(report)


def _usable_gpu(name: str | None, dtype: torch.dtype) -> torch.device:
    device, backend = torch.device(parse_device(name)), BACKENDS["triton"]
    if device.type != "cuda":
        cause = "--device is 'cpu'" if torch.cuda.device_count() else "torch finds none here"
        raise ValueError(
            f"tune needs an NVIDIA GPU, and {cause}. Run it on the GPU that you train or sample "
            "on. The CPU's kernels need no tuning."
        )
    if (found := installation(backend)).problem:
        raise ImportError(f"tune needs Triton: {found.problem}. To fix: {found.remedy}")
    if objections := backend.objections(Request(device_record(device), dtype, 64, 64)):
        raise ValueError(f"attnpin's kernels don't run on this GPU: {objections[0]}")
    return device


def _without_weights(name: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = load(AutoConfig, "config of", name)
    try:
        with torch.device("meta"):  # eager, since a config may name a kernel to download
            return AutoModelForCausalLM.from_config(
                config, trust_remote_code=False, attn_implementation="eager"
            )
    except Exception as error:  # a model's own code may raise anything
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name!r} can't be built: {cause}\nMODEL must be a causal language model."
        ) from error


def _tune(
    found: shapes.Shapes, device: torch.device, dtype: torch.dtype, deadline: float
) -> dict[str, Any]:
    from attnpin.bench.tuning.search import search
    from attnpin.bench.tuning.trials import trials
    from attnpin.kernels.triton import launch, tuned

    gpu, results, skipped = launch.gpu(device), [], {}
    with closing(_with_progress(trials(found, device, dtype))) as each:
        for trial in each:
            if time.monotonic() > deadline:
                skipped[trial.work] = "out of time"
                continue
            try:
                result = search(trial, device)
            except torch.OutOfMemoryError:
                skipped[trial.work] = "out of memory"
                continue
            tuned.keep(gpu, result.work, result.winner)  # at once, so that Ctrl-C loses nothing
            results.append(asdict(result))
    return {"gpu": gpu.name, "file": str(tuned.path(gpu)), "results": results, "skipped": skipped}


def _with_progress(trials: list["Trial"]) -> Generator["Trial", None, None]:
    """A bar on a terminal, and a line for each trial in a log."""
    console = PlainConsole(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(trials))
        for done, trial in enumerate(trials):
            bar.update(task, completed=done, description=trial.work)
            if not console.is_terminal:
                console.print(f"... {done + 1}/{len(trials)} {trial.work}", soft_wrap=True)
            yield trial


def _cells(result: dict[str, Any]) -> Iterator[str]:
    best, peer = result["seconds"][result["winner"]], result["peer_seconds"]
    yield from (result["work"], result["winner"])
    yield from (f"{1e6 * x:,.1f}" for x in (result["seconds"][result["default"]], best))
    yield result["peer"]
    yield from ("-", "-") if peer is None else (f"{1e6 * peer:,.1f}", f"{peer / best:.2f}")


def _print(report: dict[str, Any]) -> None:
    console, results = PlainConsole(), report["results"]
    if not console.is_terminal:
        console.width = 200
    table = Table("kernel", "tile", box=None, pad_edge=False)
    for heading in ("default µs", "tuned µs", "peer", "peer µs", "share of its speed"):
        table.add_column(heading, justify="right")
    for result in results:
        table.add_row(*_cells(result))
    console.print(report["gpu"], table, "", sep="\n")
    for result in results:
        for tile, reason in result["dropped"].items():
            console.print(f"Dropped {tile} for {result['work']}: {reason}")
    remedies = {"out of time": "Run again, or raise --minutes.", "out of memory": "Free the GPU."}
    for reason, remedy in remedies.items():
        if count := list(report["skipped"].values()).count(reason):
            console.print(f"{count} kernels were not tuned: {reason}. {remedy}")
    if results:
        faster = sum(result["winner"] != result["default"] for result in results)
        kept = f"{faster} of {len(results)} kernels have a faster tile. Kept in {report['file']}"
        console.print(kept, soft_wrap=True)
