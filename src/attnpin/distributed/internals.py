"""The names of torch's that parallelism needs and that are private, or differ between releases."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh

# torch 2.13 deprecates the second name, and 2.11 lacks the first.
all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


def flattened(mesh: DeviceMesh) -> DeviceMesh:
    """The same ranks along one dimension, in row-major order. Every rank must call this."""
    return mesh if mesh.ndim == 1 else mesh._flatten()


def as_weight(x: Tensor) -> Tensor:
    """The guard multiplies by a stack of weights, and knows one as an `nn.Parameter`."""
    x._is_param = True
    return x


def keep_through_to_empty(module: nn.Module, buffers: list[str]) -> None:
    """`to_empty` would leave garbage in these buffers, and no checkpoint holds them."""
    vars(module)["_apply"] = partial(_apply_keeping, module, buffers)


def _apply_keeping(
    module: Any, buffers: list[str], fn: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    before = {name: module.get_buffer(name) for name in buffers}
    type(module)._apply(module, fn, recurse)
    with torch.no_grad():
        for name, values in before.items():
            if not values.is_meta:
                module.get_buffer(name).copy_(values)
    return module
