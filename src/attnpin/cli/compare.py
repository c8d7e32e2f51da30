"""`attnpin compare`."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table

import attnpin
from attnpin.bench.plot import new_figure
from attnpin.cli import loading
from attnpin.cli.options import parse_device, parse_dtype
from attnpin.cli.output import Json, PlainConsole, one_line, print_json, progress_line
from attnpin.parity.agreement import Agreement
from attnpin.parity.compare_file import Limits, open_dump, read_samples

if TYPE_CHECKING:
    from attnpin.parity.compare import Mismatch

_REPORT_EVERY = 1000  # samples


def compare(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    file: Annotated[
        Path, typer.Argument(help="JSON Lines with prompt_ids, completion_ids and logprobs.")
    ],
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16; else the checkpoint's.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="cuda if there is one, else cpu.")] = None,
    temperature: Annotated[
        float, typer.Option(min=0, help="That of the logprobs, for records that give none.")
    ] = 1.0,
    stock: Annotated[
        bool, typer.Option("--stock", help="Rescore with the model as it comes, not pinned.")
    ] = False,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="Draw the gaps in this PNG, SVG or PDF file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Rescore what any engine sampled, and report how far its logprobs are from a trainer's."""
    kind, device = None if dtype is None else parse_dtype(dtype), parse_device(device)
    figure = None if plot_path is None else new_figure(plot_path)
    with open_dump(file) as dump, progress_line() as progress:
        progress(f"loading {model}")
        importlib.import_module("attnpin.hf")  # says what to install
        from attnpin.parity.compare import measure

        loaded = loading.load_model(model, kind or "auto", device)
        if not stock:
            attnpin.pin(loaded, attnpin.Policy(invariant=True))
        config = loaded.config.get_text_config()
        limits = Limits(config.vocab_size, getattr(config, "max_position_embeddings", None))

        def samples() -> Any:
            for count, sample in enumerate(read_samples(dump, limits, temperature)):
                if count % _REPORT_EVERY == 0:
                    progress(f"rescoring from line {sample.line}")
                yield sample

        found = measure(loaded, samples())
    if not found.tokens:
        raise ValueError(f"{file} holds no sampled token.")
    report = {
        "model": model,
        "dtype": str(loaded.dtype).removeprefix("torch."),
        "device": device,
        "pinned": not stock,
        **found.figures(),
        "largest_gap_line": found.worst and found.worst.line,
    }
    print_json(report) if as_json else _print(report)
    if plot_path is not None:
        _draw(figure, found, plot_path)


def _print(report: dict[str, Any]) -> None:
    console = PlainConsole()
    console.print(
        f"{one_line(report['model'])}, {report['dtype']} on {report['device']}\n"
        f"{report['tokens']} tokens in {report['sequences']} sequences, rescored",
        soft_wrap=True,
    )
    console.print(table_of({"pinned" if report["pinned"] else "stock": report}))
    if report["largest_gap_line"]:
        console.print(f"The largest gap is on line {report['largest_gap_line']}.")


def table_of(columns: dict[str, dict[str, Any]]) -> Table:
    """One column for each result of `Mismatch.figures`."""

    def number(value: float | None, digits: int = 2) -> str:
        return "inf" if value is None else f"{value:.{digits}g}"

    def span(extremes: list[float | None]) -> str:
        return " to ".join(number(value, 7) for value in extremes)

    table = Table("", box=box.SIMPLE_HEAD)
    for name in columns:
        table.add_column(name, justify="right")
    found = columns.values()
    table.add_row("identical", *(Agreement(x["identical"], x["tokens"], 0).share for x in found))
    table.add_row("largest gap", *(number(x["largest_gap"]) for x in found))
    table.add_row("mean gap", *(number(x["mean_gap"]) for x in found))
    table.add_row("KL a token", *(number(x["kl"]) for x in found))
    table.add_row("ratio, by token", *(span(x["token_ratio"]) for x in found))
    table.add_row("ratio, by sequence", *(span(x["sequence_ratio"]) for x in found))
    return table


def _draw(figure: Any, found: "Mismatch", path: Path) -> None:
    from attnpin.parity.compare import GAP_EDGES

    sizes, places = figure.subplots(1, 2)
    sizes.stairs(found.gap_counts, GAP_EDGES, fill=True)
    sizes.set(xscale="log", xlabel="gap between the logprobs that differ", ylabel="tokens")
    sums, counts = found.by_position.T
    places.plot(range(1, len(sums) + 1), sums / counts, marker=".", markersize=3)
    places.set(xlabel="position in the completion", ylabel="mean gap")
    for axes in (sizes, places):
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{found.agreement.share} of {found.tokens} logprobs are identical")
    figure.set_size_inches(9, 3.5)
    figure.savefig(path, dpi=110)
