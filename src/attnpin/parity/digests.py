"""Digests of a model's tensors, by name, which no wrapper and no sharding changes.

A sharded tensor is gathered, so all the ranks that hold it must call these together.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.torch import is_flattened
from attnpin.distributed.fsdp import compute_dtype, gathered_dtype, reshard
from attnpin.distributed.wrappers import plain_name, unwrap

# Part of the lock file's format: far more positions than the fingerprint has.
_POSITIONS = range(0, 2**17, 127)


def buffers_of(model: nn.Module) -> dict[str, str]:
    """By value, whatever the dtype. Rotary frequencies also stand for their angles' cosines."""
    digests = {}
    for name, module, buffer in _named(model, "_buffers"):
        if buffer.is_meta or (name.endswith(".inv_freq") and _is_rescaled(module)):
            continue
        buffer = _whole(buffer)
        if name.endswith(".embed_scale"):  # Gemma rounds it as it uses it
            buffer = buffer.to(compute_dtype(model))
        digests[name] = _digest(_widened(buffer))
        if name.endswith("inv_freq") and not name.endswith("original_inv_freq"):
            # torch's own functions, which may round differently on another processor.
            positions = torch.tensor(_POSITIONS, dtype=torch.float32, device=buffer.device)
            angles = positions[:, None] * buffer.float().flatten()
            digests[f"{name}.cos_sin"] = _digest(torch.stack([angles.cos(), angles.sin()]))
    return dict(sorted(digests.items()))


def weights_of(model: nn.Module) -> dict[str, str]:
    """As a forward pass sees them, one at a time, and with them each adapter's scale."""
    reshard(model)
    dtype, digests = gathered_dtype(model), {}
    for name, _, weight in _named(model, "_parameters"):
        weight = _whole(weight)
        digests[name] = _digest(
            weight.to(dtype) if dtype and weight.is_floating_point() else weight
        )
    for name, module in unwrap(model).named_modules():
        if isinstance(scales := vars(module).get("scaling"), dict):  # a layer of PEFT's
            active = [] if module.disable_adapters else module.active_adapters
            digests[plain_name(f"{name}.scaling")] = str([scales.get(one) for one in active])
    return digests


def sharded_names(model: nn.Module, weights: bool) -> list[str]:
    """The tensors that the functions above would gather. Refuses weights that they can't reach."""
    reshard(model)
    found = list(_named(model, "_buffers"))
    for name, module, weight in _named(model, "_parameters") if weights else ():
        if weight.is_meta or is_flattened(weight):
            raise ValueError(
                f"{name} is offloaded, or sharded by FSDP1 or DeepSpeed, so it can't be compared. "
                "Leave out weights=True."
            )
        found.append((name, module, weight))
    return [name for name, _, tensor in found if hasattr(tensor, "full_tensor")]


def _named(model: nn.Module, table: str) -> Iterator[tuple[str, nn.Module, Tensor]]:
    names = {module: name for name, module in unwrap(model).named_modules()}
    for outer_name, module in model.named_modules():
        for key, tensor in vars(module)[table].items():
            if tensor is not None:
                yield plain_name(f"{names.get(module, outer_name)}.{key}"), module, tensor


def _is_rescaled(module: nn.Module) -> bool:
    """Such frequencies follow the last batch's length. `original_inv_freq` doesn't."""
    kind = str(getattr(module, "rope_type", ""))
    return "dynamic" in kind or "longrope" in kind


def _whole(tensor: Any) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x


def _digest(x: Tensor) -> str:
    data = x.to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return hashlib.sha256(data).hexdigest()[:16]
