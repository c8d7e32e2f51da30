"""The one way in which our kernels are started, and what they know of the GPU."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int


@cache
def gpu(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.name, (found.major, found.minor), found.multi_processor_count)


def capability(device: torch.device) -> tuple[int, int]:
    return gpu(device).capability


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


def bind_context(device: torch.device) -> None:
    """Triton encodes tensor descriptors before it gives a new thread, such as autograd's, the CUDA
    context that this needs."""
    if device.index is not None:
        with torch.cuda.device(device):
            torch.cuda.set_device(device)


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
