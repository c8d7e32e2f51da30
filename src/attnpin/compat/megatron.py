"""What we know of megatron-core beyond its interface. Imports none of it."""

from typing import Any

from torch import nn
from torch._C import DisableTorchFunctionSubclass as DisableTorchFunctionSubclass

CORE = "megatron.core."


def spec_of(module: nn.Module) -> Any:
    """What a `GPTModel`'s layers were built from. None for any other module."""
    return vars(module).get("transformer_layer_spec")


def class_name(kind: type) -> str | None:
    """If it is one of megatron-core's own."""
    return kind.__name__ if kind.__module__.startswith(CORE) else None


def finish_gathering_weights(wrapper: Any) -> None:
    """With overlap_param_gather, a step leaves each rank only its own shard of the new weights."""
    if getattr(vars(wrapper).get("ddp_config"), "overlap_param_gather", False):
        wrapper.start_param_sync(force_sync=True)
