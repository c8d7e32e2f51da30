"""Parameters are DTensors between passes, and plain local tensors while their module runs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from attnpin.distributed.groups import averaged
from attnpin.distributed.internals import as_weight
from attnpin.distributed.mesh import Ranks
from attnpin.distributed.wrappers import is_unit
from attnpin.records.torch_internals import DisableTorchFunction


class Part(NamedTuple):
    """Which slice of a parameter this rank holds. By default, all of it."""

    over: tuple[str, ...] = ()  # the mesh's dimensions that split it
    dim: int = 0
    start: int = 0
    length: int = 0

    def of(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self.start, self.length) if self.over else whole


WHOLE = Part()
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
Parts = dict[nn.Parameter, Part]


def keep_own_parts(model: nn.Module, parts: Parts, ranks: Ranks | None) -> None:
    """Replace each parameter by this rank's part: a DTensor, or without `ranks` a plain one."""
    holders: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, whole in module.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(whole, []).append((module, name))
    # One at a time, so that each whole tensor is freed before the next part is copied.
    while holders:
        whole, places = holders.popitem()
        part = parts.pop(whole, WHOLE)
        if ranks is None and part is WHOLE:
            continue
        own = part.of(whole.detach())
        own = own.clone(memory_format=torch.contiguous_format) if part.over else own
        if ranks is not None:
            own = _distributed(own.contiguous(), whole.shape, part, ranks)
        parameter = nn.Parameter(own, whole.requires_grad)
        for module, name in places:
            module.register_parameter(name, parameter)


def _distributed(own: Tensor, shape: torch.Size, part: Part, ranks: Ranks) -> DTensor:
    mesh = ranks.weights
    assert mesh is not None
    if not own.is_meta:
        own = own.to(ranks.device)
        for name, group in ranks.along.items():
            if name not in part.over:  # as DDP does: ranks may have drawn different adapters
                group.broadcast(own)
    names = mesh.mesh_dim_names or ()
    placements = [Shard(part.dim) if name in part.over else Replicate() for name in names]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(own, mesh, placements, shape=shape, stride=stride)


@torch.no_grad()
def copies_agree(model: nn.Module, ranks: Ranks) -> bool:
    """Whether ranks that should hold the same values do, by a checksum. All must call this."""
    sums = dict.fromkeys(ranks.along, 0)
    for parameter in model.parameters():
        if isinstance(parameter, DTensor):
            bits = parameter.to_local().view(_INTEGERS[parameter.element_size()])
            total = int(bits.sum())
            for name in sums.keys() - _split_over(parameter):
                sums[name] = (sums[name] + total) % 2**63
    found = [ranks.along[name].collect(total, ranks.device) for name, total in sums.items()]
    return all(len(set(totals)) == 1 for totals in found)


def _split_over(parameter: DTensor) -> list[str]:
    names = parameter.device_mesh.mesh_dim_names or ()
    return [name for name, p in zip(names, parameter.placements, strict=True) if p.is_shard()]


def reads_parameters(module: nn.Module) -> bool:
    return any(holder._parameters for holder in _within_reach(module))


@contextmanager
def local_parameters(module: nn.Module, ranks: Ranks, last: bool = False) -> Iterator[None]:
    """Those of `module`, and those of its leaves that aren't split, which it may read directly.

    A split one stays a DTensor to all but its own module, so that reading it fails loudly.
    `last` is as for `Group.gather`.
    """
    swapped: list[tuple[Any, str, Any]] = [
        (holder._parameters, name, parameter)
        for holder in _within_reach(module)
        for name, parameter in holder._parameters.items()
        if isinstance(parameter, DTensor)
        and parameter.device_mesh == ranks.weights  # or else FSDP2 hasn't gathered it
        and (holder is module or not _split_over(parameter))
    ]
    try:
        with DisableTorchFunction():
            for table, name, parameter in swapped:
                table[name] = as_weight(_local(parameter, ranks, last))
        yield
    finally:
        for table, name, parameter in swapped:
            table[name] = parameter


def _within_reach(module: nn.Module) -> list[nn.Module]:
    return [module, *(m for m in module.children() if not m._modules and not is_unit(m))]


def _local(parameter: DTensor, ranks: Ranks, last: bool) -> Tensor:
    """Each of a replica's ranks computes the whole loss, so each one's gradient counts a share."""
    own = parameter.to_local()
    if not torch.is_grad_enabled():
        return own.detach()
    over = _split_over(parameter)
    copies = [] if last else [group for name, group in ranks.along.items() if name not in over]
    counted = [*copies, *(ranks.along[name] for name in over)]
    return averaged(own, copies, math.prod(group.size for group in counted))
