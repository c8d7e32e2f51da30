"""Whether a model has changed since it computed something that is still in use."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.peft import adapter_state, parametrized
from attnpin.compat.torch import version_of
from attnpin.distributed import checksums
from attnpin.distributed.fsdp import is_unit
from attnpin.distributed.pins import policy_of
from attnpin.invariance.weights import SPLIT_MARK

Stamp = dict[str, Any]
_FILLED = "_attnpin_filled_under"


def switches(model: nn.Module) -> Stamp:
    """What can be changed without touching a weight."""
    policy = policy_of(model)
    return {"the pin": policy and repr(policy.policy), "the adapters": adapter_state(model)}


def writes(root: nn.Module) -> int:
    """Goes up as an optimizer or `load_state_dict` writes. Reads no device, but misses `.data`."""
    skipped = parametrized(root)
    counted = (x for x in root.parameters() if not (x.is_inference() or id(x) in skipped))
    return sum(map(version_of, counted))


def values(tensors: Iterable[Tensor]) -> list[int]:
    """Checksums of this rank's parts. For a model they take as long as a decoding step."""
    return checksums.read([checksums.own_checksum(x, True) for x in tensors if not x.is_meta])


def changed(before: Stamp, now: Stamp) -> str | None:
    return next((name for name in before if before[name] != now[name]), None)


def cached(cache: Any) -> int:
    return int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else 0


def note_filling(cache: Any, root: nn.Module, thorough: bool = False) -> None:
    setattr(cache, _FILLED, (thorough, _of_keys(root, thorough)))


def changed_since_filling(cache: Any, root: nn.Module) -> str | None:
    thorough, before = getattr(cache, _FILLED, (False, {}))
    return changed(before, _of_keys(root, thorough)) if before and cached(cache) else None


def _of_keys(root: Any, thorough: bool) -> Stamp:
    device = next(root.parameters()).device.type.replace("meta", "cpu")
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    if thorough:
        weights = values(chain(root.parameters(), root.buffers()))
        return {**switches(root), "autocast": autocast, "the weights": weights}
    # Within a pass, a sharded model holds other tensors than between passes.
    swaps = SPLIT_MARK in vars(root) or any(map(is_unit, root.modules()))
    return {**switches(root), "the weights": None if swaps else writes(root)}
