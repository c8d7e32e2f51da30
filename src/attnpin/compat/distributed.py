"""The private names of torch's that parallelism needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from attnpin.compat.torch import wait_for


def all_gather(x: Tensor, group: Any) -> Tensor:
    """These are functional collectives, which a trace or a replay records like any operator."""
    return _finished("all_gather_into_tensor", x, group.size(), group.group_name)


def all_to_all(rows: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    return _finished("all_to_all_single", rows, received, sent, group.group_name)


def all_sum(x: Tensor, group: Any) -> Tensor:
    return _finished("all_reduce", x, "sum", group.group_name)


def _finished(name: str, x: Tensor, *arguments: Any) -> Tensor:
    return wait_for(getattr(torch.ops._c10d_functional, name)(x.contiguous(), *arguments))


def flattened(mesh: DeviceMesh) -> DeviceMesh:
    """The same ranks along one dimension, in row-major order. Every rank must call this.

    It is kept out of DTensor's sight. torch 2.13 would gather along it in one step, which misplaces
    the parts of a dimension that two of the mesh's split unevenly.
    """
    if mesh.ndim == 1:
        return mesh
    root, name = mesh._get_root_mesh(), "_".join(("attnpin", *(mesh.mesh_dim_names or ())))
    made = vars(root).setdefault("_attnpin_flattened", {})
    if name not in made:
        made[name] = mesh._flatten(name)
        del root._flatten_mapping[name]
    return made[name]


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
