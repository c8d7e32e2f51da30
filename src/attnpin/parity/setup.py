"""What decides a pinned model's bits, apart from its weights, as plain values by name."""

import json
import sys
from typing import Any

import torch
from torch import nn

from attnpin.backends.limits import show
from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.machines import device_record, installation
from attnpin.distributed.pins import policy_of
from attnpin.distributed.wrappers import compute_dtype
from attnpin.kernels import numerics_version
from attnpin.parity import settings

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
    from attnpin.hf.state import backend_of
    from attnpin.rl.precision import has_float32_head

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


def machine_of(model: nn.Module) -> dict[str, Any]:
    weight = next(model.parameters(), None)
    device = device_record(torch.get_default_device() if weight is None else weight.device)
    return {
        "device": f"{device.type} {device.name}".strip(),
        "numerics_version": numerics_version("cuda" if device.type == "cuda" else "cpu"),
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
