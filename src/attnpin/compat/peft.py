"""What PEFT does to a model, read without importing it."""

import sys
import traceback
from collections import Counter
from typing import Any

from torch import nn


def adapter_state(model: nn.Module) -> str:
    """Which adapters its layers apply and how, in words. Empty if it has none."""
    counts = Counter(filter(None, map(_state_of, model.modules())))
    return ", ".join(f"{state} in {count} layers" for state, count in counts.items())


def _state_of(layer: Any) -> str | None:
    if "prompt_encoder" in layer._modules:
        return f"the prompt {layer.active_adapter}"
    if not _is_tuner_layer(layer):
        return None
    if layer.disable_adapters:
        return "disabled"
    scales, merged = vars(layer).get("scaling"), getattr(layer, "merged_adapters", ())
    scales = scales if isinstance(scales, dict) else {}
    active = [f"{name} at scale {scales.get(name, 1)}" for name in layer.active_adapters]
    return " and ".join([*active, *(f"{name} merged" for name in merged)]) or "none"


def invocations(model: Any) -> dict[str, list[int]]:
    """The tokens that switch on each of its activated LoRA adapters that is in use."""
    configs = getattr(model, "peft_config", {})
    found = {k: getattr(config, "alora_invocation_tokens", None) for k, config in configs.items()}
    if not any(found.values()):
        return {}
    layers = [x for x in model.modules() if _is_tuner_layer(x) and not x.disable_adapters]
    return {
        name: tokens for x in layers for name in x.active_adapters if (tokens := found.get(name))
    }


def parametrized(model: nn.Module) -> set[int]:
    """The ids of the weights that an adapter sets to themselves in each pass."""
    layers: list[Any] = [x for x in model.modules() if "parameter_name" in vars(x)]
    return {id(layer.get_param()) for layer in layers if _is_tuner_layer(layer)}


def _is_tuner_layer(module: nn.Module) -> bool:
    return isinstance(getattr(type(module), "disable_adapters", None), property)


def prompted_call() -> dict[str, Any] | None:
    """The arguments of the call in which PEFT has just put a learned prompt before the tokens.

    It drops `position_ids`, in 0.18 for prefix tuning too, and the model inside has no way to know
    of its wrapper.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_pefts = frame.f_globals.get("__name__") == "peft.peft_model"
        if is_pefts and ("prompts" in frame.f_locals or "max_cache_len" in frame.f_locals):
            return _as_called(frame.f_back)
    return None


def _as_called(frame: Any) -> dict[str, Any]:
    while frame is not None and "kwargs" not in frame.f_locals:
        frame = frame.f_back
    return {} if frame is None else frame.f_locals["kwargs"]
