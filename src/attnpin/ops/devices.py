"""Which kernels serve a tensor, and what they accept."""

import importlib

import torch
from torch import Tensor

from attnpin.kernels.cpu import primitives as cpu_primitives
from attnpin.kernels.primitives import Primitives

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def primitives(x: Tensor) -> Primitives:
    if x.is_cpu:
        return cpu_primitives
    if x.is_cuda:
        return importlib.import_module("attnpin.kernels.triton.primitives")
    raise ValueError(
        f"attnpin has no invariant kernels for a tensor on {x.device}. Move it to a CPU or CUDA."
    )


def check_float(name: str, x: Tensor) -> None:
    if x.dtype not in FLOATS:
        raise TypeError(
            f"{name} is {x.dtype}, but invariant operators take float32, bfloat16 or float16. "
            f"Convert it, for example with {name}.float()."
        )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype of matrix products on `x`'s device, if autocast is on there."""
    device_type = "cpu" if x.is_cpu else "cuda"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
