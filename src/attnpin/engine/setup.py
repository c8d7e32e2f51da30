"""What decides a pinned model's bits, apart from its weights, as plain values by name."""

import json
import sys
from typing import Any

import torch
from torch import nn

from attnpin.backends.limits import show
from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.machines import device_record, installation
from attnpin.distributed.fsdp import compute_device, compute_dtype
from attnpin.distributed.pins import policy_of
from attnpin.distributed.wrappers import unwrap
from attnpin.kernels.sets import KERNEL_SETS, chosen_by, set_for
from attnpin.records import settings

_MOST_LINES = 12


def transformers_model(model: nn.Module) -> Any:
    """The first in `model`, if it has one."""
    modeling = sys.modules.get("transformers.modeling_utils")
    kind = () if modeling is None else modeling.PreTrainedModel
    return next((module for module in model.modules() if isinstance(module, kind)), None)


def not_pinned(model: nn.Module) -> ValueError:
    return ValueError(f"This {type(model).__name__} is not pinned. Call attnpin.pin first.")


def setup_of(model: nn.Module) -> dict[str, Any]:
    """A transformers model's, as a lock file names it. Runs no pass, and talks to no other rank."""
    from attnpin.hf.precision import has_float32_head
    from attnpin.hf.state import backend_of

    policy, subject = policy_of(model), transformers_model(model)
    if policy is None:
        raise not_pinned(model)
    dtype = compute_dtype(model)
    backend = backend_of(model, dtype)
    head = {"float32_head": True} if has_float32_head(subject) else {}
    return {
        "policy": policy.policy,
        "backend": backend,
        "backend_version": installation(BACKENDS[backend]).version,
        "dtype": show(dtype),
        **machine_of(model),
        "transformers_version": sys.modules["transformers"].__version__,
        "settings": settings.from_config(subject.config) | head,
    }


def computed_with(model: nn.Module, dtype: torch.dtype) -> dict[str, Any]:
    """The part that an engine shares with a trainer whose weights may be held in another dtype."""
    from attnpin.hf.state import backend_of

    version = sys.modules["transformers"].__version__
    return {
        "backend": backend_of(model, dtype),
        **machine_of(model),
        "transformers_version": version,
    }


def machine_of(model: nn.Module) -> dict[str, Any]:
    has_weights = next(unwrap(model).parameters(), None) is not None
    device = device_record(compute_device(model) if has_weights else torch.get_default_device())
    policy = policy_of(model)
    kind = "cuda" if device.type == "cuda" else "cpu"
    kernels = set_for(kind, None if policy is None else chosen_by(policy.backends))
    return {
        "device": f"{device.type} {device.name}".strip(),
        "kernels": kernels,
        "numerics_version": KERNEL_SETS[kernels].numerics,
        "torch_version": str(torch.__version__),
    }


def flatten(fields: dict[str, Any]) -> dict[str, str]:
    """Each value as it is shown and compared, with nested ones under dotted names."""
    flat: dict[str, str] = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            flat |= flatten({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            plain = isinstance(value, str) and value.isprintable()
            flat[name if name.isprintable() else ascii(name)] = (
                value if plain else json.dumps(value)
            )
    return flat


def shortened(lines: list[str]) -> list[str]:
    """Two unrelated models differ in hundreds of fields."""
    spare = len(lines) - _MOST_LINES
    return lines if spare <= 1 else [*lines[:_MOST_LINES], f"  and {spare} more"]
