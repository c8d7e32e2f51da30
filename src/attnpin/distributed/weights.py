"""Parameters are DTensors between passes, and plain local tensors while their module runs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from attnpin.compat.distributed import as_weight
from attnpin.compat.torch import DisableTorchFunction
from attnpin.distributed.checksums import own_checksum
from attnpin.distributed.fsdp import is_unit
from attnpin.distributed.groups import averaged
from attnpin.distributed.mesh import Ranks


class Part(NamedTuple):
    """Which slice of a parameter this rank holds. By default, all of it."""

    over: tuple[str, ...] = ()  # the mesh's dimensions that split it
    dim: int = 0
    start: int = 0
    length: int = 0

    def of(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self.start, self.length) if self.over else whole


WHOLE = Part()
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


def copies_agree(model: nn.Module, ranks: Ranks) -> bool:
    """Whether ranks that should hold the same values do, by a checksum. All must call this."""
    sums = {name: torch.zeros(1, dtype=torch.long, device=ranks.device) for name in ranks.along}
    for parameter in model.parameters():
        if isinstance(parameter, DTensor):
            total = own_checksum(parameter)
            for name in sums.keys() - split_over(parameter):
                sums[name] = sums[name] * 3 + total
    found = [group.gather(sums[name], 0, [1] * group.size) for name, group in ranks.along.items()]
    return all(len(totals.unique()) == 1 for totals in found)


def split_over(parameter: Any) -> list[str]:
    if not isinstance(parameter, DTensor):
        return []
    names = parameter.device_mesh.mesh_dim_names or ()
    return [name for name, p in zip(names, parameter.placements, strict=False) if p.is_shard()]


def reads_parameters(module: nn.Module) -> bool:
    return any(holder._parameters for holder in _within_reach(module))


@contextmanager
def local_parameters(
    module: nn.Module, ranks: Ranks, last: bool = False, bucket: bool = False
) -> Iterator[None]:
    """Those of `module`, and those of its leaves that aren't split, which it may read directly.

    A split one stays a DTensor to all but its own module, so that reading it fails loudly.
    `last` is as for `Group.gather`. With `bucket`, all beneath it share their all-reduces.
    """
    swapped: list[tuple[Any, str, Any]] = [
        (holder._parameters, name, parameter)
        for holder in _within_reach(module)
        for name, parameter in holder._parameters.items()
        if _is_ours(parameter, ranks) and (holder is module or not split_over(parameter))
    ]
    needed = list(module.parameters()) if bucket else [parameter for *_, parameter in swapped]
    outer = ranks.local
    try:
        with DisableTorchFunction():
            new = [x for x in needed if _is_ours(x, ranks) and id(x) not in outer]
            ranks.local = outer | _localized(new, ranks, last) if new else outer
            for table, name, parameter in swapped:
                own = ranks.local[id(parameter)]
                table[name] = as_weight(own if torch.is_grad_enabled() else own.detach())
        yield
    finally:
        ranks.local = outer
        for table, name, parameter in swapped:
            table[name] = parameter


def _is_ours(parameter: Any, ranks: Ranks) -> bool:
    """Not if FSDP2 has yet to gather it."""
    return isinstance(parameter, DTensor) and parameter.device_mesh == ranks.weights


def _within_reach(module: nn.Module) -> list[nn.Module]:
    return [module, *(m for m in module.children() if not m._modules and not is_unit(m))]


def _localized(parameters: list[Any], ranks: Ranks, last: bool) -> dict[int, Tensor]:
    """Each of a replica's ranks computes the whole loss, so each one's gradient counts a share."""
    if ranks.completes:
        return {id(parameter): _LocalPart.apply(parameter) for parameter in parameters}
    local = {id(parameter): parameter.to_local() for parameter in parameters}
    buckets: dict[Any, dict[int, None]] = {}
    for parameter in parameters if torch.is_grad_enabled() else ():
        if parameter.requires_grad:
            buckets.setdefault((*split_over(parameter), parameter.dtype), {})[id(parameter)] = None
    for (*over, _), keys in buckets.items():
        copies = [] if last else [group for name, group in ranks.along.items() if name not in over]
        count = math.prod(group.size for group in (*copies, *(ranks.along[name] for name in over)))
        # With nothing to add up, joining them would only cost a copy.
        for joined in [list(keys)] if copies else [[key] for key in keys]:
            shares = averaged([local[key] for key in joined], copies, count)
            local.update(zip(joined, shares, strict=True))
    return local


class _LocalPart(torch.autograd.Function):
    """`to_local`, which in torch 2.11 makes zeros of a gradient of None."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.parameter = parameter
        return parameter.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        # The block refuses any that arrives, whatever its values.
        return None if grad is None else torch.zeros_like(ctx.parameter)
