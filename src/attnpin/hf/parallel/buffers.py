"""Buffers that no checkpoint holds, such as rotary frequencies, for a model on the meta device."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from attnpin.compat import transformers as internals
from attnpin.compat.distributed import keep_through_to_empty
from attnpin.invariance.refusals import describe

Buffers = dict[nn.Module, dict[str, Tensor]]


def computed_buffers(module: nn.Module, name: str = "", owner: nn.Module | None = None) -> Buffers:
    """The values that they should have. Changes nothing."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    found: Buffers = {}
    if names := internals.unsaved_buffers(module):
        found[module] = {key: module.get_buffer(key) for key in names}
    if missing := [key for key in names if module.get_buffer(key).is_meta]:
        zeros, ones = (internals.initialised(owner, module, missing, fill) for fill in (0, 1))
        for key, first, second in zip(missing, zeros, ones, strict=True):
            if not torch.equal(first, second):
                raise ValueError(
                    f"{describe(name, module)} has a buffer, {key}, that is on the meta device, "
                    "and that neither a checkpoint nor the model's initialisation fills in. Build "
                    "the model under accelerate.init_empty_weights(), which keeps buffers real."
                )
            found[module][key] = first
    for key, child in module.named_children():
        found |= computed_buffers(child, f"{name}.{key}" if name else key, owner)
    return found


def keep_buffers(buffers: Buffers, device: torch.device) -> None:
    for module, values in buffers.items():
        for name, value in values.items():
            setattr(module, name, value.to(device))
        keep_through_to_empty(module, list(values))


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """Parameters move as they are split, and only FSDP2 would move these."""
    moved: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_meta:
                setattr(module, name, moved.setdefault(buffer, buffer.to(device)))
