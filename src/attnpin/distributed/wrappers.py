"""Find a model inside the wrappers that PEFT, DDP, FSDP, accelerate and torch.compile add."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from attnpin.compat import accelerate
from attnpin.compat.torch import COMPILED, WRAPPED


def unwrap(model: nn.Module) -> Any:
    """The model inside any wrappers from PEFT, DDP, FSDP or torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a loaded transformers model, such as "
            "AutoModelForCausalLM.from_pretrained(name) returns."
        )
    inner = next((model._modules[key] for key in WRAPPED if key in model._modules), None)
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        inner = model.module
    elif any(kind.__module__.startswith("peft.") for kind in type(model).__mro__):
        inner = model._modules.get("base_model") or model._modules.get("model")
    return model if inner is None else unwrap(inner)


def plain_name(name: str) -> str:
    """A module's or a tensor's dotted name, as it would be if no layer were wrapped."""
    wrapping = ("", *WRAPPED, "base_layer", "original_module")
    return ".".join(part for part in name.split(".") if part not in wrapping)


def path_to(model: nn.Module, target: nn.Module) -> list[nn.Module]:
    """Every module from `model` down to `target`, both included."""
    name = next(name for name, module in nn.Module.named_modules(model) if module is target)
    path: list[Any] = [model]
    for part in filter(None, name.split(".")):
        path.append(path[-1]._modules[part])
    return path


def without_ddp(model: nn.Module) -> Any:
    """The outermost wrapper that is neither DDP's nor torch.compile's. It talks to no other rank
    unless the weights are sharded."""
    path = path_to(model, unwrap(model))
    replicating = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    return next(m for m in path if not isinstance(m, replicating) and COMPILED not in m._modules)


def as_prepared(model: nn.Module) -> AbstractContextManager[Any]:
    """The autocast that accelerate put round one wrapper's forward, for code that skips it."""
    prepared = any(map(accelerate.unprepared_forward, path_to(model, unwrap(model))))
    return accelerate.prepared_autocast() if prepared else nullcontext()
