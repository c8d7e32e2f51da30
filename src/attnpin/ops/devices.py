"""Which kernels serve a tensor, and what they accept."""

import importlib
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.cpu import primitives as cpu_primitives
from attnpin.kernels.cpu import recurrent as cpu_recurrences
from attnpin.kernels.primitives import Primitives
from attnpin.kernels.recurrent import Recurrences

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def primitives(x: Tensor) -> Primitives:
    return cpu_primitives if x.is_cpu else _for_gpu(x, "primitives")


def recurrences(x: Tensor) -> Recurrences:
    return cpu_recurrences if x.is_cpu else _for_gpu(x, "recurrent")


def _for_gpu(x: Tensor, name: str) -> Any:
    if not x.is_cuda:
        raise ValueError(
            f"attnpin has no invariant kernels for a tensor on {x.device}. "
            "Move it to a CPU or CUDA."
        )
    return importlib.import_module(f"attnpin.kernels.triton.{name}")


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
