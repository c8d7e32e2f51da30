"""Convolution and pooling over an image's patches, with torch's signatures.

Each returns None unless the patches lie side by side. Where they overlap, an image would see the
padding that the batch's largest image gave it.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnpin.ops import products
from attnpin.ops.opaque import elementwise
from attnpin.ops.reductions import row_sum

Sizes = int | Sequence[int]


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Any = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor | None:
    size = tuple(weight.shape[2:])
    if input.ndim != weight.ndim or groups != 1 or set(_each(dilation, len(size))) != {1}:
        return None
    if not _side_by_side(size, stride, padding):
        return None
    rows = _patches(input, size).movedim(1, -2).flatten(-2)
    return products.linear(rows, weight.flatten(1), bias).movedim(-1, 1).contiguous()


def average(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    size = _each(kernel_size, 2)
    if input.ndim != 4 or ceil_mode or not _side_by_side(size, stride or size, padding):
        return None
    totals = row_sum(_patches(input, size))
    return elementwise("div", totals, divisor_override or math.prod(size)).to(input.dtype)


def _each(value: Sizes, axes: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values


def _side_by_side(size: tuple[int, ...], stride: Sizes, padding: Any) -> bool:
    unpadded = padding == "valid" or (padding != "same" and not any(_each(padding, len(size))))
    return unpadded and _each(stride, len(size)) == size


def _patches(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """`[batch, channels, *grid, pixels of a patch]`."""
    for axis, length in enumerate(size, 2):
        x = x.unfold(axis, length, length)
    return x.flatten(-len(size))
