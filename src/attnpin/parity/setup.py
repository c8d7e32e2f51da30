"""What decides a pinned model's bits, apart from its weights, as plain values by name."""

import json
from importlib import import_module
from typing import Any

import torch
from torch import nn

from attnpin.backends.limits import show
from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.machines import device_record, installation
from attnpin.kernels import numerics_version


def setup_of(model: nn.Module) -> dict[str, Any]:
    """Under the lock file's field names. Runs no forward pass, and talks to no other rank."""
    from attnpin.distributed.wrappers import compute_dtype
    from attnpin.hf.state import backend_of, policy_of

    policy = policy_of(model)
    if policy is None:
        raise ValueError(f"This {type(model).__name__} is not pinned. Call attnpin.pin first.")
    dtype = compute_dtype(model)
    backend = backend_of(model, dtype)
    return {
        "policy": policy.policy,
        "backend": backend,
        "backend_version": installation(BACKENDS[backend]).version,
        "dtype": show(dtype),
        **machine_of(model),
        "transformers_version": import_module("transformers").__version__,
    }


def machine_of(model: nn.Module) -> dict[str, Any]:
    weight = next(model.parameters(), None)
    device = device_record(torch.get_default_device() if weight is None else weight.device)
    return {
        "device": f"{device.type} {device.name}".strip(),
        "numerics_version": numerics_version(device.type),
        "torch_version": str(torch.__version__),
    }


def flatten(fields: dict[str, Any]) -> dict[str, str]:
    """Each value as it is shown and compared, with nested ones under dotted names."""
    flat: dict[str, str] = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            flat |= flatten({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            flat[name] = value if isinstance(value, str) else json.dumps(value)
    return flat
