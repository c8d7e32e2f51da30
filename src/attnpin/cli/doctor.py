"""`attnpin doctor`."""

import os
import platform
import sys
from contextlib import redirect_stdout
from importlib import metadata
from typing import Any

import torch
import typer
from rich.table import Table

from attnpin.backends.base import Backend
from attnpin.backends.limits import show
from attnpin.backends.registry import BACKENDS
from attnpin.cli.output import Json, PlainConsole, one_line, print_json
from attnpin.dispatch.environment import Resolved, ignored_switches, resolve, variables_in_force
from attnpin.dispatch.machines import LocalMachine, device_record, installation
from attnpin.dispatch.selection import choose, exclusions
from attnpin.kernels.cpu import core
from attnpin.kernels.sets import numerics_version
from attnpin.records.request import Request

_PACKAGES = ("attnpin", "torch", "transformers", "peft", "trl", "triton")
_DEVICE_WORDS = {"cpu": "a CPU", "cuda": "a GPU"}


def doctor(as_json: Json = False) -> None:
    """Report versions, devices, each backend's state, and the variables in force."""
    # Looking for a backend imports its package, and what that prints is no part of the report.
    with redirect_stdout(sys.stderr):
        report = _report()
    if as_json:
        print_json(report)
    else:
        _print(report)
    if report["problems"]:
        raise typer.Exit(1)


def _report() -> dict[str, Any]:
    problems = ignored_switches()
    try:
        instruction_set = None if core.LOAD_ERROR else core.kernels().name
    except ValueError as error:
        problems.append(str(error))
        instruction_set = None
    try:
        policy = resolve()
    except ValueError as error:
        problems.append(str(error))
        policy = Resolved(("auto",), (), False, False, True, False, ())
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    typical = {device: _typical(device, policy) for device in (*devices, torch.device("cpu"))}
    chosen = {d: choose(request, policy, LocalMachine(d)) for d, request in typical.items()}
    if not any(chosen.values()):
        problems.append("No backend can run a plain causal call. `attnpin explain` says why.")
    variables = variables_in_force()
    if os.environ.get(core.ISA_VARIABLE):
        variables[core.ISA_VARIABLE] = os.environ[core.ISA_VARIABLE]
    return {
        "versions": _versions(),
        "devices": [_device(device, typical[device], chosen[device]) for device in typical],
        "instruction_set": {"in_use": instruction_set, "available": list(core.instruction_sets())},
        "backends": {
            name: _state(backend, list(typical.values()), policy)
            for name, backend in BACKENDS.items()
        },
        "variables": variables,
        "problems": problems,
    }


def _typical(device: torch.device, policy: Resolved) -> Request:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    request = Request(device_record(device), dtype, 64, 64, causal=True)
    return request._replace(deterministic=policy.deterministic, invariant=policy.invariant)


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions | {
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        "numerics": str(numerics_version("cpu")),
        "cuda numerics": str(numerics_version("cuda")),
    }


def _device(device: torch.device, request: Request, chosen: str | None) -> dict[str, Any]:
    record = request.device
    if device.type == "cpu":
        details = f"{platform.machine()}, {torch.get_num_threads()} threads"
    else:
        details = f"{record.name}, capability {show(record.capability)}"
        details += f", cuDNN {record.cudnn_version or 'absent'}"
    found = {"device": str(device), "details": details, "causal_call_runs_on": chosen}
    return found | {"tuning": _tuning(device)}


def _tuning(device: torch.device) -> dict[str, Any] | None:
    if device.type == "cpu" or installation(BACKENDS["triton"]).problem:
        return None
    from attnpin.kernels.triton import launch, tuned

    gpu = launch.gpu(device)
    winners, problem = tuned.read(gpu)
    return {"file": str(tuned.path(gpu)), "kernels": len(winners), "problem": problem}


def _state(backend: Backend, requests: list[Request], policy: Resolved) -> dict[str, Any]:
    found = installation(backend)
    plain = [request._replace(deterministic=False, invariant=False) for request in requests]
    fitting = [request for request in plain if not backend.objections(request)]
    excluded = [exclusions(backend.name, request, policy) for request in fitting]
    if found.problem:
        state, reason = "unavailable", found.problem
    elif not fitting:
        state, reason = "no device", backend.objections(plain[0])[0]
    elif all(excluded):
        state, reason = "excluded", excluded[0][0]
    else:
        state, reason = "ready", None
    return {
        "state": state,
        "version": found.version,
        "reason": reason,
        "remedy": found.remedy if found.problem else None,
        "invariance": backend.invariance,
        "run_on": list(backend.run_on),
        "hardware": _hardware(backend),
    }


def _hardware(backend: Backend) -> str:
    """Where the conformance suite has run this backend for real, and where it hasn't."""
    limits = [limit for limit in backend.limits if limit.field == "device.type" and not limit.when]
    untried = [
        words
        for kind, words in _DEVICE_WORDS.items()
        if kind not in backend.run_on and all(kind in limit.allowed for limit in limits)
    ]
    tried = [f"tested on {_DEVICE_WORDS.get(kind, kind)}" for kind in backend.run_on]
    return "; ".join(tried + [f"has not been run on {words}" for words in untried])


def _print(report: dict[str, Any]) -> None:
    console = PlainConsole()
    if not console.is_terminal:
        console.width = 400  # a log or a bug report is better searched than wrapped
    versions = (f"{name} {version}" for name, version in report["versions"].items() if version)
    console.print(", ".join(versions), end="\n\n")
    for device in report["devices"]:
        chosen = device["causal_call_runs_on"] or "nothing"
        console.print(f"{device['device']}: {device['details']}; a causal call runs on {chosen}")
        if tuning := device["tuning"]:
            state = tuning["problem"] or f"has tiles for {tuning['kernels']} kernels"
            console.print(f"  `attnpin tune`'s file, {tuning['file']}, {state}")
    in_use, available = report["instruction_set"].values()
    if available:
        console.print(f"CPU instruction set: {in_use or 'none'} (of {', '.join(available)})")

    table = Table("backend", "state", "version", "notes", box=None, pad_edge=False)
    for name, state in report["backends"].items():
        remedy = state["remedy"] and f"to fix: {state['remedy']}"
        notes = "\n".join(filter(None, (state["reason"], remedy, state["hardware"])))
        table.add_row(name, state["state"], state["version"] or "", notes)
    with console.capture() as captured:
        console.print("", table, "")
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))

    settings = [one_line(f"{name}={value}") for name, value in report["variables"].items()]
    console.print("Variables in force:", *(settings or ["none"]), sep="\n  " if settings else " ")
    for problem in report["problems"]:
        console.print(f"Problem: {one_line(problem)}", style="red")
