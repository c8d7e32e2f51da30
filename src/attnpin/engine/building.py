"""A model in an engine is built anew for other adapters or dtypes, around the same tensors."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.distributed.groups import Group
from attnpin.engine.manifest import Manifest, dtype_named, plain_name
from attnpin.engine.receiving import Weights, named_tensors
from attnpin.hf.parallel import shard_for_inference


def without_weights(model: nn.Module) -> Any:
    """A copy whose parameters are on the meta device."""
    blanks = {id(x): nn.Parameter(x.detach().to("meta"), False) for x in model.parameters()}
    return copy.deepcopy(model, blanks)


def split(model: nn.Module, group: Group | None) -> Callable[[], Weights]:
    """Keep this rank's part. Returns what lists the tensors, whatever has replaced them by then."""
    model.eval().requires_grad_(False)
    shapes = {name: list(x.shape) for name, x in named_tensors(model).items()}
    found = {} if group is None else shard_for_inference(model, group.process_group)
    parts = {plain_name(name): part for name, part in found.items() if part.over}
    return lambda: Weights(model, shapes, parts)


def dtypes_for(manifest: Manifest, weights: Weights) -> dict[str, torch.dtype]:
    """Those that must change. A wider buffer can hold the trainer's as it is."""
    held = {name: x.dtype for name, x in weights.tensors.items()}
    found = {name: dtype_named(dtype) for name, (dtype, _) in manifest.parameters.items()}
    for name, (dtype, _) in manifest.buffers.items():
        found[name] = torch.promote_types(dtype_named(dtype), held.get(name, torch.bool))
    return {name: dtype for name, dtype in found.items() if held.get(name, dtype) != dtype}


def move_tensors(
    old: Weights, new: Weights, dtypes: dict[str, torch.dtype], device: torch.device
) -> None:
    """`old` is left empty: a host may have frozen the heap, and then never collects its model."""
    wanted = {id(new.tensors[name]): dtype for name, dtype in dtypes.items()}
    filled: dict[int, Tensor] = {}
    for name, blank in new.tensors.items():
        if id(blank) not in filled:
            source = old.tensors[name].detach() if old.holds_as(name, new) else blank.detach()
            if source.is_meta:
                source = torch.zeros_like(source, device=device)
            x = source.to(device, wanted.get(id(blank), blank.dtype))
            filled[id(blank)] = nn.Parameter(x, False) if isinstance(blank, nn.Parameter) else x
    for module in new.model.modules():
        for table in (module._parameters, module._buffers):
            table.update({key: filled[id(x)] for key, x in table.items() if x is not None})
    for x in old.tensors.values():
        x.data = x.new_empty(0)
