"""Put q, k and v in the shapes and strides that a kernel can read."""

import torch
from torch import Tensor
from torch.nn import functional

from attnpin.records.call import Call

ALIGNMENT = 8  # elements: GPU kernels load 16 bytes at a time


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return (size + multiple - 1) // multiple * multiple


def with_widths(call: Call, head_dim: int, value_dim: int) -> Call:
    """Add columns of zeros, which change no score. The caller cuts them from the output."""
    return call._replace(
        q=_widened(call.q, head_dim), k=_widened(call.k, head_dim), v=_widened(call.v, value_dim)
    )


def _widened(x: Tensor, width: int) -> Tensor:
    if x.shape[-1] != width:
        x = functional.pad(x, (0, width - x.shape[-1]))
    return x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def _is_aligned(x: Tensor) -> bool:
    *outer, last = x.stride()
    if x.shape[-1] % ALIGNMENT != 0:  # only a CPU kernel is given such a width
        return last == 1
    if last != 1 or any(stride == 0 or stride % ALIGNMENT != 0 for stride in outer):
        return False
    # Dynamo can't trace the offset.
    return torch.compiler.is_compiling() or x.storage_offset() % ALIGNMENT == 0


def without_pages(call: Call) -> Call:
    """Copy each sequence's pages into a cache `[B, K, G, D]`. Packed queries stay packed."""
    if call.block_table is None:
        return call
    pools = call.k, call.v
    if call.k.shape[0] == 0:  # then no entry is in use, but each still needs a page to point at
        pools = call.k.new_zeros(1, *call.k.shape[1:]), call.v.new_zeros(1, *call.v.shape[1:])
    pages = call.block_table.clamp(0, pools[0].shape[0] - 1)  # unused entries may hold anything
    k, v = (pool[pages].flatten(1, 2) for pool in pools)
    return call._replace(k=k, v=v, block_table=None)


def as_int32(indices: Tensor | None) -> Tensor | None:
    return None if indices is None else indices.to(torch.int32).contiguous()
