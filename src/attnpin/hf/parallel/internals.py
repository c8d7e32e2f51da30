"""The private names of transformers' that only parallelism needs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Scope = Callable[[], AbstractContextManager[Any]]

_CHECKPOINTER = "_gradient_checkpointing_func"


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
    checkpoint = settings.get(_CHECKPOINTER)
    if checkpoint is not None:
        settings[_CHECKPOINTER] = partial(_checkpoint_within, scope, checkpoint)
    try:
        with scope():
            yield
    finally:
        if checkpoint is not None:
            settings[_CHECKPOINTER] = checkpoint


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
