"""Compile an invariant model without changing its bits."""

from typing import Any

import torch
from torch import nn

from attnpin.compat.dynamo import options_of_mode
from attnpin.invariance import compilers
from attnpin.invariance.compilers import EXACT_OPTIONS
from attnpin.invariance.state import pins_in
from attnpin.records.errors import InvarianceError


def compile(model: nn.Module, **keywords: Any) -> Any:
    """`torch.compile(model, **keywords)`, with options that keep an invariant model's eager bits.

    The options belong to the returned module alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module.")
    pins = pins_in(model)
    if keywords.get("backend", "inductor") == "inductor":
        if any(pin.policy.invariant for pin in pins) and not compilers.INDUCTOR_CAN_BE_EXACT:
            raise InvarianceError(
                f"Inductor in torch {torch.__version__} can't keep an invariant model's bits. "
                "Upgrade to torch 2.13 or later, or pass backend='aot_eager'."
            )
        mode, given = keywords.pop("mode", None), keywords.get("options") or {}
        for name, needed in EXACT_OPTIONS.items():
            if given.get(name, needed) != needed:
                raise ValueError(
                    f"options sets {name} to {given[name]!r}, which changes bits; it must be "
                    f"{needed!r}. Leave it out, or use torch.compile."
                )
        # torch.compile takes a mode or options, never both.
        implied = {} if mode is None else options_of_mode(mode, keywords.get("dynamic"))
        keywords["options"] = {**implied, **given, **EXACT_OPTIONS}
    for pin in pins:
        pin.refresh()  # which a compiled pass never does
    return torch.compile(model, **keywords)
