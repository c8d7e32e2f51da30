"""`attnpin explain`."""

import re
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any, cast, get_args

import torch
import typer

from attnpin.cli.options import parse_device, parse_dtype
from attnpin.cli.output import Json, echo, print_json
from attnpin.dispatch.environment import resolve
from attnpin.dispatch.machines import KNOWN_DEVICES, AssumedMachine, LocalMachine, device_record
from attnpin.dispatch.selection import Machine, decide
from attnpin.records.call import Layout
from attnpin.records.device import Device
from attnpin.records.names import AUTO, FAMILIES, members
from attnpin.records.policy import Policy, canonical
from attnpin.records.request import Request


def _call_option(*names: str, help: str, **limits: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The call", **limits)


def _policy_option(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The policy", show_default=False)


def explain(
    device: Annotated[
        str | None,
        typer.Option(help=f"cpu or cuda for this machine, or one of {', '.join(KNOWN_DEVICES)}."),
    ] = None,
    assume_installed: Annotated[
        str | None, typer.Option(help="The FlashAttention generations to take as installed.")
    ] = None,
    dtype: Annotated[
        str | None, _call_option(help="float32 on a CPU and bfloat16 on a GPU, if not given.")
    ] = None,
    head_dim: Annotated[int, _call_option(help="Last dimension of q and k.", min=1)] = 128,
    value_dim: Annotated[int | None, _call_option(help="Last dimension of v.", min=1)] = None,
    layout: Annotated[str, _call_option(help=f"{', '.join(get_args(Layout))}.")] = "dense",
    page_size: Annotated[int | None, _call_option(help="If paged; 256 by default.", min=1)] = None,
    grouped: Annotated[bool, _call_option("--grouped", help="Fewer key heads.")] = False,
    causal: Annotated[bool, _call_option("--causal", help="A causal mask.")] = False,
    window: Annotated[bool, _call_option("--window", help="A sliding window.")] = False,
    softcap: Annotated[bool, _call_option("--softcap", help="Capped scores.")] = False,
    sinks: Annotated[bool, _call_option("--sinks", help="Attention sinks.")] = False,
    alibi: Annotated[bool, _call_option("--alibi", help="ALiBi slopes.")] = False,
    mask: Annotated[bool, _call_option("--mask", help="A boolean mask.")] = False,
    bias: Annotated[bool, _call_option("--bias", help="An additive bias.")] = False,
    dropout: Annotated[bool, _call_option("--dropout", help="Dropout.")] = False,
    lse: Annotated[bool, _call_option("--lse", help="Return the log-sum-exp.")] = False,
    training: Annotated[bool, _call_option("--training", help="Gradients are needed.")] = False,
    backend: Annotated[str | None, _policy_option(help="Backends, most preferred first.")] = None,
    exclude: Annotated[str, _policy_option(help="Backends that must not run.")] = "",
    deterministic: Annotated[
        bool | None, _policy_option(help="The same bits on every run.")
    ] = None,
    invariant: Annotated[
        bool | None, _policy_option(help="The same bits in training and inference.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which backend would run a call and why not the others, here or on another machine."""
    policy = resolve(
        Policy(backend, exclude=exclude, deterministic=deterministic, invariant=invariant)
    )
    layout = _layout(layout, page_size, training, mask or bias)
    record, machine = _machine(device, assume_installed)
    request = Request(
        record,
        _dtype(dtype or ("float32" if record.type == "cpu" else "bfloat16")),
        head_dim,
        value_dim or head_dim,
        layout=cast(Layout, layout),
        page_size=(page_size or 256) if layout == "paged" else 0,
        grouped=grouped,
        causal=causal,
        window=window,
        softcap=softcap,
        sinks=sinks,
        alibi=alibi,
        mask=mask,
        bias=bias,
        dropout=dropout,
        lse=lse,
        training=training,
        deterministic=policy.deterministic,
        invariant=policy.invariant,
        autotune=policy.autotune,
    )
    with redirect_stdout(sys.stderr):  # what a package prints on import would spoil the JSON
        decision = decide(request, policy, machine)
    if as_json:
        print_json(decision.as_json())
    else:
        echo(decision)
        if policy.invariant and isinstance(machine, AssumedMachine):
            echo("\nThis assumes that each invariance self-test passes on that machine.")
    if decision.backend is None:
        raise typer.Exit(1)


def _machine(name: str | None, assume_installed: str | None) -> tuple[Device, Machine]:
    listed = canonical(assume_installed or "", "--assume-installed")
    if AUTO in listed:
        raise ValueError("--assume-installed holds 'auto'. Name generations, or 'flash' for all.")
    present = {member for item in listed for member in members(item)}
    # Every other backend comes with attnpin or with torch.
    assumed = AssumedMachine(missing=set(FAMILIES["flash"]) - present)
    # As nvidia-smi prints it, too: "NVIDIA H100 80GB HBM3", "NVIDIA GeForce RTX 4090".
    for word in re.sub(r"rtx[ _-]", "rtx", (name or "").lower()).replace("-", " ").split():
        if word in KNOWN_DEVICES:
            return KNOWN_DEVICES[word], assumed
    try:
        device = torch.device(parse_device(name))
    except ValueError as error:
        others = ", ".join(KNOWN_DEVICES)
        raise ValueError(f"{error} To answer for another, choose from {others}.") from None
    return device_record(device), LocalMachine(device) if assume_installed is None else assumed


def _dtype(name: str) -> torch.dtype:
    is_double = name.strip().lower().removeprefix("torch.") in ("float64", "fp64")
    return torch.float64 if is_double else parse_dtype(name)


def _layout(name: str, page_size: int | None, training: bool, per_score: bool) -> str:
    """Refuses what `attention` would."""
    name = name.strip().lower()
    if name not in get_args(Layout):
        raise ValueError(f"--layout is {name!r}. Choose from {', '.join(get_args(Layout))}.")
    if page_size is not None and name != "paged":
        raise ValueError(f"--page-size is {page_size}, but --layout is {name}. Use --layout paged.")
    if training and name == "paged":
        raise ValueError("--layout paged has no gradients, so it can't go with --training.")
    if per_score and name == "packed":
        raise ValueError("--layout packed can't go with --mask or --bias. Use --layout padded.")
    return name
