"""What a thread holds while a pass runs, and how an interrupted call gives it back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from attnpin.compat.torch import mode_stacks, set_mode_stacks

Result = TypeVar("Result")
_EVERY: dict[int, "PerThread"] = {}


class PerThread(threading.local):
    def __init__(self) -> None:
        _EVERY[id(self)] = self


class Setting:
    """Sets attributes for a block. Not a generator, whose clean-up an interrupt would put off."""

    def __init__(self, owner: PerThread, **values: Any) -> None:
        self.owner, self.values = owner, values

    def __enter__(self) -> None:
        self.before = {name: getattr(self.owner, name) for name in self.values}
        vars(self.owner).update(self.values)

    def __exit__(self, *_: object) -> None:
        vars(self.owner).update(self.before)


class _Owed(PerThread):
    steps: tuple[Callable[[], object], ...] = ()


_owed = _Owed()


@contextmanager
def undone_by(step: Callable[[], object]) -> Iterator[None]:
    """`step` ends the block. If an interrupt cuts it short, `interruptible` calls it again."""
    _owed.steps += (step,)
    try:
        yield
    finally:
        step()
        _owed.steps = tuple(other for other in _owed.steps if other is not step)


def interruptible(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Ctrl-C can land inside any `with` block's own entry or exit, which then leaves it open."""
    modes, gradients = mode_stacks(), torch.is_grad_enabled()
    autocast = [(device, torch.is_autocast_enabled(device)) for device in ("cpu", "cuda")]
    held = [(vars(each), vars(each).copy()) for each in _EVERY.values()]
    owed = len(_owed.steps)
    try:
        return function(*args, **kwargs)
    except BaseException:
        for step in reversed(_owed.steps[owed:]):
            step()
        set_mode_stacks(*modes)
        torch.set_grad_enabled(gradients)
        for device, enabled in autocast:
            torch.set_autocast_enabled(device, enabled)
        for table, before in held:
            table.clear()
            table.update(before)
        raise
