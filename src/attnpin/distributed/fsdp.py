"""Reach a model's weights without going round what FSDP2 does in its forward."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from attnpin.compat.torch import fsdp_cast, fsdp_device, fsdp_forward
from attnpin.distributed.wrappers import unwrap, without_ddp


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it. A build of torch may have no such function."""
    return hasattr(type(module), "unshard")


def gathered_dtype(model: nn.Module) -> torch.dtype | None:
    """What FSDP2 casts the weights to as it gathers them, if anything."""
    casts = (fsdp_cast(module) for module in model.modules() if is_unit(module))
    return next(filter(None, casts), None)


def compute_dtype(model: nn.Module) -> torch.dtype:
    """That of the weights in a forward pass."""
    return gathered_dtype(model) or next(
        p.dtype for p in unwrap(model).parameters() if p.is_floating_point()
    )


@contextmanager
def gathered(units: list[Any]) -> Iterator[None]:
    """Make these units' weights whole, and then put back any that were sharded."""
    were_sharded = []
    for unit in units:
        before = list(unit.parameters())
        unit.unshard()
        if any(old is not new for old, new in zip(before, unit.parameters(), strict=True)):
            were_sharded.append(unit)
    try:
        yield
    finally:
        for unit in were_sharded:
            unit.reshard()


def reshard(model: nn.Module) -> None:
    """FSDP2 leaves some weights whole after a forward pass, for a backward that may never come."""
    for module in model.modules():
        if is_unit(module):
            module.reshard()  # type: ignore[operator]


def compute_device(model: nn.Module) -> torch.device:
    """Where a pass begins. Under CPU offload, that is not where the weights are."""
    if (unit := next(filter(is_unit, model.modules()), None)) is not None:
        return fsdp_device(unit)
    return next(unwrap(model).parameters()).device


@contextmanager
def sharded_afterwards(model: nn.Module) -> Iterator[None]:
    """Whole weights that FSDP2 has kept miss optimizer steps, and hide the ones that train."""
    reshard(model)
    try:
        yield
    finally:
        reshard(model)


def as_one_pass(model: nn.Module) -> AbstractContextManager[None]:
    """For `generate`, which goes round wrappers' hooks, and encodes images before any pass."""
    outer = without_ddp(model)
    return fsdp_forward(outer) if is_unit(outer) else nullcontext()
