"""Writes a pass's keys and values into their pages."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from attnpin.kernels.triton.launch import ceil_div, launch

_CHUNK = tl.constexpr(1024)


@triton.jit
def _copy(new, pages, token, place, element, heads, slots):
    """`new` and `pages` are (pointer, strides), and `new` has its width too."""
    head, column = (element // new[2]).to(tl.int64), element % new[2]
    source = new[0] + token * new[1][0] + head * new[1][1] + column * new[1][2]
    slot = place // slots * pages[1][0] + place % slots * pages[1][1]
    target = pages[0] + slot + head * pages[1][2] + column * pages[1][3]
    tl.store(target, tl.load(source, head < heads), head < heads)


@triton.jit
def store_kernel(k, v, places_T, keys, values, strides, widths, heads, slots, room, chunks):
    token = (tl.program_id(0) // chunks).to(tl.int64)
    element = tl.program_id(0) % chunks * _CHUNK + tl.arange(0, _CHUNK)
    place = tl.load(places_T + token).to(tl.int64)
    if (place >= 0) & (place < room):
        _copy((k, strides[0], widths[0]), (keys, strides[2]), token, place, element, heads, slots)
        _copy((v, strides[1], widths[1]), (values, strides[3]), token, place, element, heads, slots)


def store(k_THD: Tensor, v_THD: Tensor, places_T: Tensor, keys: Tensor, values: Tensor) -> None:
    (tokens, heads, _), (pages, slots) = k_THD.shape, keys.shape[:2]
    widths = k_THD.shape[2], v_THD.shape[2]
    chunks = ceil_div(heads * max(widths), _CHUNK.value)
    strides = tuple(x.stride() for x in (k_THD, v_THD, keys, values))
    arguments = (k_THD, v_THD, places_T.contiguous(), keys, values, strides, widths, heads, slots)
    launch(store_kernel, tokens * chunks, keys.device, *arguments, pages * slots, chunks)
