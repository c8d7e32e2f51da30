"""Which kernels serve a tensor, and what they accept."""

import importlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.context import context
from attnpin.kernels.primitives import Primitives
from attnpin.kernels.recurrent import Recurrences
from attnpin.kernels.sets import KERNEL_SETS, set_for

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def primitives(x: Tensor) -> Primitives:
    return _module("cpu" if x.is_cpu else x.device.type, context.kernels, "primitives")


def recurrences(x: Tensor) -> Recurrences:
    return _module(x.device.type, context.kernels, "recurrent")


@cache
def _module(device_type: str, chosen: str | None, name: str) -> Any:
    return importlib.import_module(f"{KERNEL_SETS[set_for(device_type, chosen)].package}.{name}")


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor.")


def check_float(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    if x.dtype not in FLOATS:
        raise TypeError(
            f"{name} is {x.dtype}, but invariant operators take float32, bfloat16 or float16. "
            f"Convert it, for example with {name}.float()."
        )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype of matrix products on `x`'s device, if autocast is on there."""
    device_type = "cpu" if x.is_cpu else "cuda"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
