"""The one way in which our kernels are started, and what they know of the GPU."""

import math
from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


@cache
def as_constants(record: Any) -> Any:
    """A named tuple whose fields a kernel can use as compile-time constants."""
    return type(record)(*map(tl.constexpr, record))


def launch(
    kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any
) -> None:
    """Run on `device`'s current stream. The grid has one axis: the others stop at 65,535."""
    if not programs:
        return
    # Left to itself the compiler fuses a multiply and an add where it sees fit, which differs
    # between a masked and an unmasked loop. With fusion off, only an explicit `tl.fma` is fused.
    with torch.cuda.device(-1 if device.index is None else device.index):
        kernel[(programs,)](*arguments, enable_fp_fusion=False, sanitize_overflow=False, **options)


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
