"""transformers' private names, and what differs between its releases."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat import accelerate
from attnpin.compat.dynamo import constant

# A config's own values. The public setters would also overwrite every sub-config's.
ATTENTION_FIELD = "_attn_implementation_internal"
EXPERTS_FIELD = "_experts_implementation_internal"
# The method that gives `generate` the prompts' positions.
GENERATION_POSITIONS = "_prepare_position_ids_for_generation"
# The function with which a layer checkpoints itself.
CHECKPOINTER = "_gradient_checkpointing_func"

# What a vision encoder calls to fit its learned positions to an image, newest first.
INTERPOLATORS = frozenset(
    {"get_vision_interpolation_indices_and_weights", "get_vision_bilinear_indices_and_weights"}
    | {"fast_pos_embed_interpolate"}
)

Scope = Callable[[], AbstractContextManager[Any]]


@constant
def is_before(major: int, minor: int) -> bool:
    from transformers import __version__

    return tuple(map(int, re.findall(r"\d+", __version__)[:2])) < (major, minor)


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


def unwrapped(function: Any) -> Any:
    """Beneath its decorators. From 5.13 to 5.16 a mixer's had no `functools.wraps`."""
    function = inspect.unwrap(function)
    if getattr(function, "__qualname__", "").startswith("force_accelerate_hooks."):
        return unwrapped(inspect.getclosurevars(function).nonlocals["forward_func"])
    return function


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


class Altered:
    """A config or a module with other values for some attributes, and no copy made of it."""

    def __init__(self, unchanged: Any, **changes: Any) -> None:
        self.unchanged = unchanged
        for name, value in changes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unchanged, name)


@contextmanager
def _configured(module: nn.Module, **changes: Any) -> Iterator[None]:
    config = module.config
    vars(module)["config"] = Altered(config, **changes)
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


def skip_mixers_mask(model: nn.Module, skips: bool) -> None:
    """Before 5.13 a model reads its mask on the host to make its mixers', which ours don't use."""
    for name in ("_update_linear_attn_mask", "_update_mamba_mask"):
        if skips and hasattr(type(model), name):
            vars(model)[name] = _no_mask
        elif vars(model).get(name) is _no_mask:
            del vars(model)[name]


def _no_mask(*args: Any, **kwargs: Any) -> None:
    return None


def for_mixers(cache: Any) -> Any:
    """A cache with the methods for mixers' states that transformers has had since 5.25."""
    return _OlderCache(cache) if is_before(5, 25) else cache


def replace_recurrent_state(cache: Any, layer: int, state: Tensor) -> None:
    if is_before(5, 14):  # a layer had one state of each kind
        cache.layers[layer].recurrent_states = state
        cache.layers[layer].is_recurrent_states_initialized = True
    else:
        cache.layers[layer].recurrent_states[0] = state
        cache.layers[layer].is_recurrent_states_initialized[0] = True


class _OlderCache:
    def __init__(self, cache: Any) -> None:
        self.cache, self.layers = cache, cache.layers

    def get_conv_state(self, layer: int, index: int) -> Tensor | None:
        return self._held(layer, "conv_states") if self.cache.has_previous_state(layer) else None

    def get_recurrent_state(self, layer: int, index: int) -> Tensor | None:
        return self._held(layer, "recurrent_states")

    def update_conv_state(
        self, x_BCS: Tensor, layer: int, state_idx: int, conv_kernel_size: int
    ) -> None:
        """It takes the state's width from what it is first given."""
        missing = conv_kernel_size - x_BCS.shape[2]
        self.cache.update_conv_state(nn.functional.pad(x_BCS, (missing, 0)), layer)

    def update_recurrent_state(self, state: Tensor, layer: int) -> None:
        """Its own method may round the state to the model's dtype."""
        replace_recurrent_state(self, layer, state.clone())

    def increase_count(self, layer: int, index: int) -> None:
        pass

    def is_recording_past(self, layer: int) -> bool:
        if getattr(self.layers[layer], "record_past", False):
            raise ValueError(
                "This cache records past states, as for assisted generation, which a pinned "
                "mixer can do with transformers 5.25 or later. Upgrade, or sample without drafts."
            )
        return False

    def _held(self, layer: int, name: str) -> Tensor | None:
        held = getattr(self.layers[layer], name)
        return held if is_before(5, 14) else held[0]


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
