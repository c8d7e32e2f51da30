"""transformers' private names."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat import accelerate

# A config's own values. The public setters would also overwrite every sub-config's.
ATTENTION_FIELD = "_attn_implementation_internal"
EXPERTS_FIELD = "_experts_implementation_internal"
# The method that gives `generate` the prompts' positions.
GENERATION_POSITIONS = "_prepare_position_ids_for_generation"
# The function with which a layer checkpoints itself.
CHECKPOINTER = "_gradient_checkpointing_func"

Scope = Callable[[], AbstractContextManager[Any]]


def renamed(what: str) -> ImportError:
    from transformers import __version__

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
    outer = accelerate.unprepared_forward(model) or vars(model).get("forward")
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
    if settings.get("gradient_checkpointing") and CHECKPOINTER not in settings:
        raise renamed("where a layer keeps its checkpointing function")
    if accelerate.is_placed(module) and accelerate.forward_slot(module) == "forward":
        raise renamed("where accelerate keeps a hooked module's forward")


@cache
def names_used(function: Callable[..., Any]) -> frozenset[str]:
    """The globals and attributes that a function's code mentions, beneath any decorators."""
    bare = inspect.unwrap(function)
    return frozenset(bare.__code__.co_names if inspect.isfunction(bare) else ())


def mask_parts(function: Callable[..., Any]) -> dict[str, Any]:
    """What one of transformers' mask functions was built from, by name."""
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def sampling_loop(model: Any, input_ids: Tensor, **keywords: Any) -> Tensor:
    """The loop that `generate` runs once it has prepared its arguments."""
    return type(model)._sample(model, input_ids, **keywords)


def padding_token(generation_config: Any) -> int:
    """What `generate` has settled on for rows that have ended."""
    token = generation_config._pad_token_tensor
    return 0 if token is None else int(token)


def repeats_inputs_its_own_way(model: Any) -> bool:
    """Whether `num_return_sequences` does more than repeat each entry of the first dimension."""
    return ".models." in type(model)._expand_inputs_for_generation.__module__


class _Config:
    """A config with one setting changed. A real one is shared between layers, and slow to copy."""

    def __init__(self, config: Any, **changes: Any) -> None:
        vars(self).update(changes, unchanged=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unchanged, name)


@contextmanager
def _configured(module: nn.Module, **changes: Any) -> Iterator[None]:
    config = module.config
    vars(module)["config"] = _Config(config, **changes)
    try:
        yield
    finally:
        vars(module)["config"] = config


def attending_by(module: nn.Module, name: str, **more: Any) -> AbstractContextManager[None]:
    """The layer looks up `name` in transformers' registry, and has `more` on its config."""
    return _configured(module, _attn_implementation=name, **more)


def mixing_by(experts: nn.Module, name: str) -> AbstractContextManager[None]:
    return _configured(experts, _experts_implementation=name)


@contextmanager
def also_when_recomputed(layer: nn.Module, scope: Scope) -> Iterator[None]:
    """transformers checkpoints a layer from inside its forward, so its hooks don't run again."""
    settings = vars(layer)
    checkpoint = settings.get(CHECKPOINTER)
    if checkpoint is not None:
        settings[CHECKPOINTER] = partial(_checkpoint_within, scope, checkpoint)
    try:
        with scope():
            yield
    finally:
        if checkpoint is not None:
            settings[CHECKPOINTER] = checkpoint


def _checkpoint_within(
    scope: Scope, checkpoint: Callable[..., Any], function: Any, *args: Any, **kwargs: Any
) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        with scope():
            return function(*args, **kwargs)

    return checkpoint(run, *args, **kwargs)


def unsaved_buffers(module: nn.Module) -> list[str]:
    names = module._non_persistent_buffers_set
    return [name for name, _ in module.named_buffers(recurse=False) if name in names]


def initialised(owner: Any, module: nn.Module, names: list[str], fill: int) -> list[Tensor]:
    """These buffers as `from_pretrained` makes them. `fill` stays in any that it doesn't."""
    twin = copy.copy(module)
    twin._buffers = dict(module._buffers)
    for name in names:
        twin._buffers[name] = torch.full_like(module.get_buffer(name), fill, device="cpu")
    with torch.no_grad(), torch.device("cpu"):
        owner._init_weights(twin)
    return [twin.get_buffer(name) for name in names]
