"""What can't be pinned, or can't be invariant, and can be told by looking at a model."""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from attnpin.invariance.refusals import FLOATS, WITHOUT_GUARANTEE, describe
from attnpin.records.errors import BackendError, InvarianceError


def require(condition: Tensor, error: type[Exception], message: str) -> None:
    """Raise unless `condition` holds. A traced one is checked when the graph runs."""
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise error(message)


def check_attention(root: nn.Module, invariant: bool) -> None:
    """Every attention layer must take its function from transformers' registry."""
    error = InvarianceError if invariant else BackendError
    layers = [(name, module) for name, module in root.named_modules() if _is_attention(module)]
    for name, module in layers:
        innermost = not any(map(_is_attention, list(module.modules())[1:]))
        if innermost and not _uses_registry(module):
            raise error(
                f"{describe(name, module)} computes attention itself, without transformers' "
                "AttentionInterface, so a pin would not reach it. Have it look up its function in "
                "ALL_ATTENTION_FUNCTIONS, or pin only a part of the model that does."
            )
    if not layers:
        raise error(f"{type(root).__name__} has no attention layer to pin.")


def check_invariance(root: nn.Module) -> None:
    for name, module, reason in _objections(root, "", sharded=False):
        raise InvarianceError(f"{describe(name, module)} {reason}")


def check_cache(cache: Any) -> None:
    for layer in getattr(cache, "layers", ()):
        if "Quantized" in type(layer).__name__:
            raise InvarianceError(
                f"The cache has a {type(layer).__name__}, which rounds keys that one pass over "
                "all the tokens would not. Use a dynamic or static cache."
            )


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") or _uses_registry(module)


def _uses_registry(module: nn.Module) -> bool:
    kind: Any = type(module)
    return _class_uses_registry(kind)


@cache
def _class_uses_registry(kind: Any) -> bool:
    for base in kind.__mro__:
        functions = [inspect.unwrap(f) for f in vars(base).values() if inspect.isfunction(f)]
        names = {name for f in functions if inspect.isfunction(f) for name in f.__code__.co_names}
        if "ALL_ATTENTION_FUNCTIONS" in names:
            return True
        if "forward" in vars(base) and "forward" not in names:  # it doesn't hand over to its base
            return False
    return False


def _objections(module: nn.Module, name: str, sharded: bool) -> Iterator[tuple[str, Any, str]]:
    # FSDP gathers whole weights before it computes, so its shards are harmless.
    sharded = sharded or hasattr(type(module), "unshard")
    for key, parameter in module._parameters.items():
        if parameter is not None and (reason := _parameter_objection(key, parameter, sharded)):
            yield name, module, reason
    if reason := _setting_objection(module):
        yield name, module, reason
    for key, child in module._modules.items():
        if child is not None:
            yield from _objections(child, f"{name}.{key}" if name else key, sharded)


_SPLIT = (
    "is split across ranks by tensor or expert parallelism, whose partial sums can't be made "
    f"invariant yet. Use DDP or FSDP2, or {WITHOUT_GUARANTEE}."
)
_QUANTISED = f"Use float32, bfloat16 or float16 weights, or {WITHOUT_GUARANTEE}."


def _parameter_objection(key: str, parameter: Tensor, sharded: bool) -> str | None:
    kind = type(parameter)
    if kind.__name__ == "DTensor":
        axes = parameter.device_mesh.mesh_dim_names or ()  # type: ignore[attr-defined]
        if not sharded or "tp" in axes or "ep" in axes:
            return _SPLIT
    elif kind not in (nn.Parameter, Tensor) and not kind.__module__.startswith("torch."):
        return f"holds its {key} as a {kind.__name__}, as quantised layers do. {_QUANTISED}"
    if parameter.dtype not in FLOATS:
        return f"has a {parameter.dtype} {key}, for which no operator is invariant. {_QUANTISED}"
    return None


def _setting_objection(module: nn.Module) -> str | None:
    settings = vars(module)
    if (settings.get("_tp_size") or 1) > 1 or settings.get("_is_expert_parallel"):
        return _SPLIT
    if ".quantized" in type(module).__module__:
        return f"is a quantised layer. {_QUANTISED}"
    kinds = settings.get("rope_type")
    for kind in kinds.values() if isinstance(kinds, dict) else (kinds,):
        if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope"):
            return (
                f"uses {kind!r} rotary scaling, which changes every position's angles with the "
                "batch's longest sequence. Use a fixed scaling such as 'yarn' or 'linear', or "
                f"{WITHOUT_GUARANTEE}."
            )
    return None
