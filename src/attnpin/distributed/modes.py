"""Changes to a model that last for a call, while other threads may be making the same call."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from attnpin.distributed.wrappers import unwrap
from attnpin.records.threads import undone_by


class Change(NamedTuple):
    make: Callable[[], object]
    undo: Callable[[], object]  # however much of it has been made, or undone


# For each module and change to it that `shared` has open: its users, and what undoes it.
_open: dict[Any, tuple[set[object], Callable[[], object]]] = {}
_lock = threading.RLock()


@contextmanager
def shared(module: nn.Module, plan: Callable[[nn.Module], Change]) -> Iterator[None]:
    """Make the change for the first of any overlapping users, and undo it after the last."""
    key, user = (id(module), plan), object()
    with undone_by(partial(_leave, key, user)):
        with _lock:
            if key not in _open:
                change = plan(module)
                _open[key] = {user}, change.undo
                change.make()
            _open[key][0].add(user)
        yield


def _leave(key: Any, user: object) -> None:
    with _lock:
        if key in _open:
            users, undo = _open[key]
            users.discard(user)
            if not users:
                undo()
                del _open[key]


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


def _evaluating(model: nn.Module) -> Change:
    return Change(model.eval, partial(_set_training, {x: x.training for x in model.modules()}))


def _not_training(module: nn.Module) -> Change:
    return Change(*(partial(_set_training, {module: x}) for x in (False, module.training)))


def _set_training(flags: dict[nn.Module, bool]) -> None:
    for module, training in flags.items():
        module.training = training
