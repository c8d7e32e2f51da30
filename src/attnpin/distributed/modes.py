"""Changes to a model that last for a call, while other threads may be making the same call."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from attnpin.distributed.wrappers import unwrap

# For each module and change to it that `shared` has open: how many use it, and what undoes it.
_users: Counter[Any] = Counter()
_undo: dict[Any, ExitStack] = {}
_lock = threading.RLock()


@contextmanager
def shared(
    module: nn.Module, change: Callable[[nn.Module], AbstractContextManager[None]]
) -> Iterator[None]:
    """Enter `change(module)` for the first of any overlapping users, and leave it with the last."""
    key = id(module), change
    with _lock:
        if key not in _undo:
            undo = ExitStack()
            undo.enter_context(change(module))
            _undo[key] = undo
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if _users[key] == 0:
                del _users[key]
                _undo.pop(key).close()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Shared by the model inside, since threads may reach it through different wrappers."""
    root = unwrap(model)
    inside = set(root.modules())
    with shared(root, _evaluating), ExitStack() as wrappers:
        for module in model.modules():
            if module not in inside:
                wrappers.enter_context(shared(module, _not_training))
        yield


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in flags:
            module.training = training


@contextmanager
def _not_training(module: nn.Module) -> Iterator[None]:
    training, module.training = module.training, False
    try:
        yield
    finally:
        module.training = training
