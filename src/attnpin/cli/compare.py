"""`attnpin compare`."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table

import attnpin
from attnpin.bench.plot import new_figure
from attnpin.cli import loading
from attnpin.cli.compare_server import Server, is_url
from attnpin.cli.options import parse_device, parse_dtype
from attnpin.cli.output import Json, PlainConsole, Progress, one_line, print_json, progress_line
from attnpin.cli.prompts import DEFAULT_PROMPTS, read_prompts
from attnpin.parity.agreement import Agreement
from attnpin.parity.compare_file import Limits, Sample, open_dump, read_samples, samples_in
from attnpin.parity.compare_responses import spellings_of

if TYPE_CHECKING:
    from attnpin.parity.compare import Mismatch

_REPORT_EVERY = 1000  # samples
_NEW_TOKENS, _AT_ONCE = 64, 8
_SERVER = "With a URL"


def compare(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE|URL",
            help="JSON Lines with prompt_ids, completion_ids and logprobs; an OpenAI-style "
            "server's saved responses; or such a server's URL, to sample from.",
        ),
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
    prompts_path: Annotated[
        Path | None,
        typer.Option("--prompts", help="Text, JSON or JSON Lines.", rich_help_panel=_SERVER),
    ] = None,
    new_tokens: Annotated[
        int | None,
        typer.Option(min=1, help=f"For each prompt; else {_NEW_TOKENS}.", rich_help_panel=_SERVER),
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, max=1024, help=f"Requests at once; else {_AT_ONCE}.", rich_help_panel=_SERVER
        ),
    ] = None,
    served_model: Annotated[
        str | None,
        typer.Option(help="The server's name for it, if it has several.", rich_help_panel=_SERVER),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="ATTNPIN_API_KEY", help="The server's key.", rich_help_panel=_SERVER),
    ] = None,
    as_json: Json = False,
) -> None:
    """Rescore what any engine sampled, and report how far its logprobs are from a trainer's."""
    kind, device = None if dtype is None else parse_dtype(dtype), parse_device(device)
    figure = None if plot_path is None else new_figure(plot_path)
    server, unit = (Server(source, api_key), "prompt") if is_url(source) else (None, "line")
    if server is None and (prompts_path or served_model or new_tokens or batch_size):
        raise ValueError(
            "--prompts, --new-tokens, --batch-size and --served-model are for a server's URL, and "
            f"{source} is a file. Leave them out."
        )
    prompts = DEFAULT_PROMPTS if prompts_path is None else read_prompts(prompts_path)
    with ExitStack() as stack:
        if server is None:
            dump = stack.enter_context(open_dump(Path(source)))
        else:
            served_model = served_model or server.name_for(model)
            _warn_of_temperature(temperature)
        progress = stack.enter_context(progress_line())
        progress(f"loading {model}")
        importlib.import_module("attnpin.hf")  # says what to install
        from attnpin.parity.compare import measure

        loaded = loading.load_model(model, kind or "auto", device)
        if not stock:
            attnpin.pin(loaded, attnpin.Policy(invariant=True))
        config = loaded.config.get_text_config()
        limits = Limits(config.vocab_size, getattr(config, "max_position_embeddings", None))
        tokenizer = cache(lambda: loading.load_tokenizer(model))
        spellings = cache(lambda: spellings_of(tokenizer()))
        if server is None:
            samples = read_samples(dump, limits, temperature, spellings)
        else:
            new_tokens = new_tokens or _NEW_TOKENS
            rows = [x.tolist() for x in loading.tokenize(tokenizer(), prompts, loaded, new_tokens)]
            progress(f"sampling from {served_model} at {server.url}")
            answers = server.complete(
                str(served_model), rows, new_tokens, temperature, batch_size or _AT_ONCE
            )
            stack.enter_context(closing(answers))
            samples = samples_in(answers, f"{server.url}, prompt", limits, temperature, spellings)
        found = measure(loaded, _reporting(samples, progress, unit))
    if not found.tokens:
        raise ValueError(f"{source} {'holds' if server is None else 'gave'} no sampled token.")
    report = {
        "model": model,
        "dtype": str(loaded.dtype).removeprefix("torch."),
        "device": device,
        "pinned": not stock,
        **found.figures(),
        "largest_gap_line": found.worst and found.worst.line,
    }
    print_json(report) if as_json else _print(report, unit)
    if plot_path is not None:
        _draw(figure, found, plot_path)


def _warn_of_temperature(temperature: float) -> None:
    if temperature not in (0, 1):
        warnings.warn(
            f"The samples are rescored at temperature {temperature}, so the server must report "
            "logprobs after it too. Start vLLM with --logprobs-mode processed_logprobs.",
            stacklevel=1,
        )


def _reporting(samples: Iterator[Sample], progress: Progress, unit: str) -> Iterator[Sample]:
    for count, sample in enumerate(samples):
        if count % _REPORT_EVERY == 0:
            progress(f"rescoring from {unit} {sample.line}")
        yield sample


def _print(report: dict[str, Any], unit: str) -> None:
    console = PlainConsole()
    console.print(
        f"{one_line(report['model'])}, {report['dtype']} on {report['device']}\n"
        f"{report['tokens']} tokens in {report['sequences']} sequences, rescored",
        soft_wrap=True,
    )
    console.print(table_of({"pinned" if report["pinned"] else "stock": report}))
    if report["largest_gap_line"]:
        console.print(f"The largest gap is on {unit} {report['largest_gap_line']}.")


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
