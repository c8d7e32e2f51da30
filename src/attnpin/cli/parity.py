"""`attnpin parity`."""

import importlib.util
import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

import attnpin
from attnpin.cli import loading, parity_engines
from attnpin.cli.options import parse_device, parse_dtype
from attnpin.cli.output import Json, PlainConsole, Progress, one_line, print_json, progress_line
from attnpin.cli.prompts import DEFAULT_PROMPTS, read_prompts
from attnpin.integrations import ENGINES
from attnpin.parity import attention, rescoring
from attnpin.parity.agreement import Agreement
from attnpin.records.names import members
from attnpin.records.policy import Policy

# Seconds for a backend that promises nothing, unless it is asked for by name.
_ALLOWANCE = 20


def parity(
    model: Annotated[
        str | None, typer.Argument(help="A hub name or a folder. Without it, nothing is fetched.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    device: Annotated[str | None, typer.Option(help="cuda if there is one, else cpu.")] = None,
    backend: Annotated[str | None, typer.Option(help="Check this backend only.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="Text with one prompt a line, JSON or JSON Lines.")
    ] = None,
    new_tokens: Annotated[int, typer.Option(min=1, help="To sample for each prompt.")] = 32,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts in each batch.")] = 8,
    sampler: Annotated[str, typer.Option(help="transformers, vllm or sglang.")] = "transformers",
    as_json: Json = False,
) -> None:
    """Check that sampling and training give the same bits. Exits with 1 if they don't."""
    kind, device = parse_dtype(dtype), parse_device(device)
    policy = Policy(backend, invariant=True)
    if prompts is not None and model is None:
        raise ValueError("--prompts needs a MODEL, whose tokenizer turns them into tokens.")
    host = _host_of(sampler, model, device)
    texts = DEFAULT_PROMPTS if prompts is None else read_prompts(prompts)
    report: dict[str, Any] = {"dtype": str(kind).removeprefix("torch."), "device": device}
    with progress_line() as progress:
        if model is None:
            report["backends"] = _check_backends(policy, device, kind, progress)
        if model is not None or _has_model_to_try(report["backends"]):
            loaded, rows = _load(model, texts, new_tokens, kind, device, progress)
            report |= {"model": model or "a built-in random Llama", "sampler": sampler.lower()}
            check = partial(parity_engines.check, host) if host else _check_model
            report |= check(loaded, policy, rows, new_tokens, batch_size, progress)
    checks = [*report.get("backends", {}).values(), report.get("pinned", {"ok": True})]
    report["ok"] = all(each["ok"] for each in checks)
    (print_json if as_json else parity_engines.show if host else _print)(report)
    if not report["ok"]:
        raise typer.Exit(1)


def _host_of(sampler: str, model: str | None, device: str) -> str | None:
    host = sampler.lower()
    if host == "transformers":
        return None
    if host not in ENGINES:
        raise ValueError(f"--sampler is {sampler!r}; it must be transformers, vllm or sglang.")
    name = ENGINES[host]
    if model is None:
        raise ValueError(f"--sampler {host} needs a MODEL, which {name} loads for itself.")
    if device not in ("cpu", "cuda", "cuda:0"):
        raise ValueError(f"{name} takes the first GPU. Choose another with CUDA_VISIBLE_DEVICES.")
    importlib.import_module(f"attnpin.integrations.{host}.starting").check_installed()
    return host


def _check_backends(
    policy: Policy, device: str, dtype: torch.dtype, progress: Progress
) -> dict[str, Any]:
    names, allowance = attention.usable_backends(device, dtype), float(_ALLOWANCE)
    if policy.backend not in (None, "auto"):
        asked = [policy.backend] if isinstance(policy.backend, str) else policy.backend or ()
        wanted = [member for name in asked for member in members(name)]
        names, allowance = [name for name in names if name in wanted], math.inf
    if not names:
        raise ValueError(
            f"No backend that was asked for can run {dtype} on {device}. `attnpin doctor` says why."
        )
    results = attention.check_backends(names, device, dtype, progress, allowance)
    return {name: {"ok": result.ok, **result._asdict()} for name, result in results.items()}


def _has_model_to_try(backends: dict[str, Any]) -> bool:
    promised = any(result["promised"] for result in backends.values())
    return promised and importlib.util.find_spec("transformers") is not None


def _load(
    name: str | None,
    texts: list[Any],
    new_tokens: int,
    dtype: torch.dtype,
    device: str,
    progress: Progress,
) -> tuple[Any, list[torch.Tensor]]:
    progress(f"loading {name or 'the built-in model'}")
    importlib.import_module("attnpin.hf")  # says what to install
    if name is None:
        model = loading.built_in_model(dtype, device)
        return model, loading.random_prompts(model)
    model = loading.load_model(name, dtype, device)
    return model, loading.tokenize(loading.load_tokenizer(name), texts, model, new_tokens)


def _check_model(
    model: Any,
    policy: Policy,
    rows: list[torch.Tensor],
    new_tokens: int,
    batch_size: int,
    progress: Progress,
) -> dict[str, Any]:
    from attnpin.hf.state import backend_of

    prompts = [rows[i : i + batch_size] for i in range(0, len(rows), batch_size)]

    def compare(side: str, score: rescoring.Scorer) -> dict[str, Any]:
        def stage(name: str) -> None:
            progress(f"{side}: {name}")

        found = rescoring.compare(model, prompts, new_tokens, score, stage, side == "pinned")
        ways = {name: _way(*way) for name, way in found.ways.items()}
        return {"ok": found.ok, **found._asdict(), "ways": ways}

    # The pinned model goes first, so that a refusal comes before any waiting.
    backend = backend_of(attnpin.pin(model, policy))
    pinned = compare("pinned", attnpin.logprobs)
    attnpin.unpin(model)
    return {
        "backend": backend,
        "prompts": len(rows),
        "new_tokens": new_tokens,
        "stock": compare("stock", rescoring.stock_logprobs),
        "pinned": pinned,
    }


def _way(found: Agreement, tokens_per_second: float) -> dict[str, Any]:
    gap = found.largest_gap if math.isfinite(found.largest_gap) else None  # JSON has no NaN
    return {**found._asdict(), "largest_gap": gap, "tokens_per_second": tokens_per_second}


def _print(report: dict[str, Any]) -> None:
    console = PlainConsole()
    console.width = max(console.width, 96)
    if "backends" in report:
        _print_backends(console, report)
    if "pinned" in report:
        _print_model(console, report)
    else:
        console.print("No model was tried: that needs transformers and an invariant backend.")
    broken = [name for name, result in report.get("backends", {}).items() if not result["ok"]]
    if broken:
        console.print(f"FAILED: {', '.join(broken)} promised invariance and did not keep it.")
    pinned = report.get("pinned")
    if pinned and pinned["ok"]:
        console.print("OK: pinned, every logprob has the same bits in sampling and in training.")
    elif pinned:
        where = pinned["module"] or "not found: the logits agree when replayed, or are NaN"
        console.print(f"FAILED: pinned logprobs differ. The first module to differ is {where}.")


def _print_backends(console: Console, report: dict[str, Any]) -> None:
    results = report["backends"]
    console.print(f"Attention in {report['dtype']} on {report['device']}: do a token's bits hold?")
    table = Table("across", *results, box=box.SIMPLE_HEAD)
    table.add_row(
        "promises invariance", *("yes" if r["promised"] else "no" for r in results.values())
    )
    for line in next(iter(results.values()))["lines"]:
        table.add_row(line, *(result["lines"][line] for result in results.values()))
    console.print(table)
    for name, result in results.items():
        if attention.NOT_TRIED in result["lines"].values():
            console.print(f"{name} is slow to compile; --backend {name} tries every line.\n")


def _print_model(console: Console, report: dict[str, Any]) -> None:
    stock, pinned = report["stock"], report["pinned"]
    console.print(
        f"{one_line(report['model'])}, {report['dtype']} on {report['device']}, "
        f"backend {report['backend']}\n"
        f"{report['prompts']} prompts, {report['new_tokens']} tokens sampled each, then rescored"
    )
    table = Table("", box=box.SIMPLE_HEAD)
    for side in ("stock", "pinned"):
        for heading in (f"{side}\nidentical", "largest\ngap", "tokens\na second"):
            table.add_column(heading, justify="right")
    speeds = [cell for s in (stock, pinned) for cell in ("", "", f"{s['sampled_per_second']:.0f}")]
    table.add_row("sampling, left-padded", *speeds)
    for name in pinned["ways"]:
        table.add_row(name, *_cells(stock["ways"][name]), *_cells(pinned["ways"][name]))
    console.print(table)


def _cells(way: dict[str, Any]) -> tuple[str, str, str]:
    gap = math.nan if way["largest_gap"] is None else way["largest_gap"]
    share = Agreement(way["identical"], way["total"], gap).share
    return share, f"{gap:.2g}", f"{way['tokens_per_second']:.0f}"
