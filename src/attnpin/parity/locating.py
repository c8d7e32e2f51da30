"""Find the first module whose bits depend on the way a model is fed."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.parity.batching import PADDING, Runner, Way, run

# A module's name, "input" or "output", and how many times that had been seen in the pass.
Event = tuple[str, str, int]


def first_difference(
    model: nn.Module, sequences: list[Tensor], one: Way, other: Way, runner: Runner = run
) -> str | None:
    """The name of the first module to get the same values both ways and give different ones."""
    first, second = (_trace(runner, model, sequences, way) for way in (one, other))
    for event, (values, caller) in first.items():
        others = second[event][0] if event in second else {}
        shared = [place for place in values if place in others]
        if any(not _same(values[place], others[place]) for place in shared):
            name, side, _ = event
            # Nothing earlier differed, so an input that does was computed by the caller's own code.
            return (name if side == "output" else caller) or type(model).__name__
    return None


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape != b.shape or torch.equal(a, b)  # different shapes can't be compared


def _trace(
    runner: Runner, model: nn.Module, sequences: list[Tensor], way: Way
) -> dict[Event, tuple[dict[int, Tensor], str]]:
    """Each token's values at every module's input and output, in the order of running."""
    trace: dict[Event, tuple[dict[int, Tensor], str]] = {}
    seen: list[tuple[str, str, str, Tensor]] = []
    callers = [""]

    def note(name: str, side: str, value: Any) -> None:
        values = value if isinstance(value, (tuple, list)) else [value]
        tensor = next((x for x in values if isinstance(x, Tensor)), None)
        if tensor is not None and tensor.is_floating_point():
            seen.append((name, side, callers[-1], tensor.detach().to("cpu", copy=True)))

    def before(name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        note(name, "input", (*args, kwargs.get("hidden_states")))
        callers.append(name)

    def after(name: str, module: nn.Module, args: Any, output: Any) -> None:
        callers.pop()
        note(name, "output", list(output.values()) if isinstance(output, dict) else output)

    def sort_by_token(places_BS: Tensor, _: Tensor) -> None:
        places, counts = places_BS.flatten().tolist(), Counter[tuple[str, str]]()
        for name, side, caller, tensor in seen:
            counts[name, side] += 1
            values = trace.setdefault((name, side, counts[name, side]), ({}, caller))[0]
            rows = _by_token(tensor, *places_BS.shape)
            values.update((p, row) for p, row in zip(places, rows, strict=False) if p != PADDING)
        seen.clear()

    handles = []
    try:
        for name, module in model.named_modules():
            handles.append(
                module.register_forward_pre_hook(partial(before, name), with_kwargs=True)
            )
            handles.append(module.register_forward_hook(partial(after, name)))
        runner(model, sequences, way, sort_by_token)
    finally:
        for handle in handles:
            handle.remove()
    return trace


def _by_token(x: Tensor, batch: int, length: int) -> tuple[Tensor, ...]:
    """One row per slot, or none if the shape doesn't say which dimension counts tokens."""
    if x.ndim == 4 and x.shape[0] == batch and x.shape[2] == length:
        # Heads come before tokens, unless there happen to be as many of one as of the other.
        return (
            x.transpose(1, 2).flatten(0, 1).unbind() if x.shape[1] != length or length == 1 else ()
        )
    if x.ndim >= 3 and x.shape[:2] == (batch, length):
        return x.flatten(0, 1).unbind()
    return x.unbind() if x.ndim == 2 and x.shape[0] == batch * length else ()
