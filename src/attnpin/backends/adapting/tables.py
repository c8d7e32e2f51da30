"""The tensors that FlexAttention's mask and score functions read.

Inductor's CPU template names its two tile sizes `ks<n>` and then renames them by replacing text,
which also mangles any symbolic size whose name starts alike (torch 2.13). So on a CPU those
functions see no symbolic size: each tensor is stored flat, at a capacity that seldom changes, and
its strides are data.
"""

import torch
from torch import Tensor

_LEAST_CAPACITY = 2**20  # memory that is never written costs nothing
_GROWTH = 16


def tabulate(name: str, x: Tensor, flat: bool) -> dict[str, Tensor]:
    """The entries through which `look_up` reads `x`."""
    if not flat:
        return {name: x.contiguous()}
    capacity = _LEAST_CAPACITY
    while capacity < x.numel():
        capacity *= _GROWTH
    # The operator also keeps Inductor from inlining the making of x, which that template can't do.
    table, strides = (_flat_op if torch.compiler.is_compiling() else _flat)(x, capacity)
    return {name: table, f"{name}_strides": strides}


def look_up(tensors: dict[str, Tensor], name: str, *indices: Tensor) -> Tensor:
    """One element. A dimension of size 1 serves every index."""
    x, strides = tensors[name], tensors.get(f"{name}_strides")
    # No plain integer as an index: it becomes a constant tensor, which breaks regional Inductor.
    if strides is None:
        return x[tuple(i * 0 if size == 1 else i for size, i in zip(x.shape, indices, strict=True))]
    return x[sum(strides.select(0, axis) * index for axis, index in enumerate(indices))]


def _flat(x: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    table = x.new_empty(capacity)
    used = table[: x.numel()].view(x.shape).copy_(x)
    strides = [
        0 if size == 1 else stride for size, stride in zip(x.shape, used.stride(), strict=True)
    ]
    return table, torch.tensor(strides, device=x.device)


_flat_op = torch.library.custom_op("attnpin::flex_table", _flat, mutates_args=())


@_flat_op.register_fake
def _(x: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(capacity), x.new_empty(x.ndim, dtype=torch.int64)
