"""`attnpin lock`."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import attnpin
from attnpin.cli import loading
from attnpin.cli.options import parse_device, parse_dtype
from attnpin.cli.output import Json, echo, one_line, print_json
from attnpin.parity import lock_file
from attnpin.parity.lock import Difference, describe, differences, lock_of
from attnpin.parity.lock_file import Lock
from attnpin.records.errors import BackendError
from attnpin.records.policy import Policy

_USAGE = "Write a lock with `attnpin lock MODEL -o FILE`; check one with `--check FILE [MODEL]`."


def lock(
    model: Annotated[
        str | None, typer.Argument(help="A hub name or a folder. With --check, the lock's own.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the lock here, or else print it.")
    ] = None,
    check: Annotated[Path | None, typer.Option(help="Compare this machine with a lock.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, or the lock's with --check.")] = None,
    device: Annotated[str | None, typer.Option(help="cuda if there is one, else cpu.")] = None,
    backend: Annotated[str | None, typer.Option(help="Pin this backend.")] = None,
    invariant: Annotated[
        bool | None, typer.Option(help="Ask for the guarantee. On, or the lock's with --check.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Record how a model computes here, or check a record. Exits with 1 if they differ."""
    if check is not None and output is not None:
        raise ValueError(f"--check and -o can't go together. {_USAGE}")
    if check is not None:
        locked = lock_file.read(check)
        found = _check(locked, model, dtype, device, _policy(locked.policy, backend, invariant))
        _print_check(locked, found, check, as_json)
        return
    if model is None:
        raise ValueError(f"MODEL is missing. {_USAGE}")
    if output is not None:
        lock_file.destination(output)
    policy = Policy(backend, invariant=invariant is not False)
    made = _lock_for(model, parse_dtype(dtype or "float32"), parse_device(device), policy)
    if output is not None:
        lock_file.write(made, output)
    if as_json or output is None:
        print_json(made.as_json())
    else:
        echo(one_line(f"Wrote {output}: {_summary(made)}."))


def _lock_for(
    name: str,
    dtype: torch.dtype,
    device: str,
    policy: Policy,
    version: int = lock_file.FORMAT_VERSION,
) -> Lock:
    import_module("attnpin.hf")  # says what to install
    import_module("transformers").utils.logging.disable_progress_bar()
    return lock_of(attnpin.pin(loading.load_model(name, dtype, device), policy), name, version)


def _policy(locked: Policy, backend: str | None, invariant: bool | None) -> Policy:
    """The lock's, but for what the command line says."""
    return Policy(
        backend or locked.backend,
        exclude=locked.exclude,
        deterministic=invariant or locked.deterministic,
        invariant=locked.invariant if invariant is None else invariant,
    )


def _check(
    locked: Lock, model: str | None, dtype: str | None, device: str | None, policy: Policy
) -> list[Difference]:
    name = model or locked.model
    if name is None:
        raise ValueError(
            "The lock names no model, since it was built in memory. Give its saved folder as MODEL."
        )
    device = parse_device(device or ("cpu" if locked.device == "cpu" else None))
    try:
        found = _lock_for(name, _dtype(dtype, locked), device, policy, locked.version)
        return differences(locked, found)
    except BackendError as error:  # the check has failed; nobody has made a mistake
        return [Difference("backend", locked.backend, f"none ({error})")]


def _dtype(given: str | None, locked: Lock) -> torch.dtype:
    if given is not None:
        return parse_dtype(given)
    dtype = getattr(torch, locked.dtype, None)
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"The lock's dtype is {locked.dtype!r}, which torch lacks. Give --dtype.")
    return dtype


def _print_check(locked: Lock, found: list[Difference], path: Path, as_json: bool) -> None:
    ok = not any(difference.matters for difference in found)
    if as_json:
        listed: list[Any] = [one._asdict() | {"matters": one.matters} for one in found]
        print_json({"ok": ok, "differences": listed})
    elif ok:
        for _, written_for, this in found:
            echo(one_line(f"The lock was written for {written_for}; this is {this}."))
        echo(one_line(f"OK: every field of {path} matches: {_summary(locked)}."))
        if locked.version == 1:
            echo("It has format version 1. Write it again to cover settings and buffers too.")
    else:
        echo(f"FAILED: {describe(found, locked, path)}")
    if not ok:
        raise typer.Exit(1)


def _summary(made: Lock) -> str:
    promise = "invariant" if made.policy.invariant else "not invariant"
    fingerprint = made.probe_sha256[:12]
    return f"{made.backend}, {promise}, {made.dtype} on {made.device}, fingerprint {fingerprint}"
