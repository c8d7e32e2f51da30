"""transformers' private names. Each is read with no default, so that a rename fails loudly."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers import __version__
from transformers.utils.import_utils import is_tracing as is_tracing

# A config's own values. The public setters would also overwrite every sub-config's.
ATTENTION_FIELD = "_attn_implementation_internal"
EXPERTS_FIELD = "_experts_implementation_internal"
# The method that gives `generate` the prompts' positions.
GENERATION_POSITIONS = "_prepare_position_ids_for_generation"


def renamed(what: str) -> ImportError:
    return ImportError(
        f"transformers {__version__} has changed {what}, which attnpin relies on. "
        "Upgrade attnpin, or install a transformers that it supports."
    )


def attention_name(config: Any) -> str | None:
    """As a layer reads it."""
    return config._attn_implementation


def experts_name(config: Any) -> str | None:
    return config._experts_implementation


def forwards_keywords(model: Any) -> bool:
    """Whether a `PreTrainedModel` says that its keywords reach its attention layers."""
    return model._supports_attention_backend


def is_split_by_transformers(module: nn.Module) -> bool:
    """Its weights are DTensors too, which are refused whatever these are called."""
    settings = vars(module)
    return (settings.get("_tp_size") or 1) > 1 or bool(settings.get("_is_expert_parallel"))


def has_fused_head(model: nn.Module) -> bool:
    """Whether a TRL trainer has wrapped its forward, under whatever has wrapped that since."""
    outer = vars(model).get("_original_forward") or vars(model).get("forward")
    return getattr(getattr(outer, "__code__", None), "co_name", None) == "_fused_forward"


def apply_gate(experts: Any, rows: Tensor) -> Tensor:
    return experts._apply_gate(rows)


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_R: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_R)


def rope_types(module: nn.Module) -> list[Any]:
    """How a rotary module scales its angles. Empty for any other module."""
    settings = vars(module)
    if "rope_type" not in settings:
        ours = type(module).__module__.startswith("transformers.")
        if ours and "original_max_seq_len" in settings:
            raise renamed(f"where {type(module).__name__} keeps its rope_type")
        return []
    kinds = settings["rope_type"]
    return list(kinds.values()) if isinstance(kinds, dict) else [kinds]


def check_wrapping(module: nn.Module) -> None:
    """Stand-ins find checkpointing and accelerate's hooks by these names."""
    settings = vars(module)
    if settings.get("gradient_checkpointing") and "_gradient_checkpointing_func" not in settings:
        raise renamed("where a layer keeps its checkpointing function")
    if "_hf_hook" in settings and "_old_forward" not in settings:
        raise renamed("where accelerate keeps a hooked module's forward")


@cache
def names_used(function: Callable[..., Any]) -> frozenset[str]:
    """The globals and attributes that a function's code mentions, beneath any decorators."""
    bare = inspect.unwrap(function)
    return frozenset(bare.__code__.co_names if inspect.isfunction(bare) else ())


def mask_parts(function: Callable[..., Any]) -> dict[str, Any]:
    """What one of transformers' mask functions was built from, by name."""
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}
