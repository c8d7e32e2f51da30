"""Keeps a pin's modes open in a checkpointed function that isn't a module.

Recomputed without them, it would save other tensors than the forward pass did, and torch would
hand those to the wrong gradient formulas.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from attnpin.compat.dynamo import before_each_run, constant
from attnpin.compat.torch import open_modes, recomputation_in

# Their frames show where a mode was opened, or where a module took over that guards itself.
_OPENERS = ("attnpin.invariance.forwards", "attnpin.invariance.leaves")


class Reopens:
    def again(self) -> TorchFunctionMode:
        """A new mode that acts as this one does now."""
        raise NotImplementedError


def follow_checkpoints() -> None:
    """Call where a mode changes an operator."""
    if is_compiling():
        _follow_at_each_run()
    else:
        _follow()


@constant
def _follow_at_each_run() -> None:
    before_each_run(_follow, Reopens)


def _follow() -> None:
    frame: FrameType | None = sys._getframe(1)
    popped, found = [], []
    while frame is not None and frame.f_code is not _under.__code__:
        if (home := frame.f_globals.get("__name__")) in _OPENERS:
            break
        if frame.f_code.co_name == "__torch_function__":
            popped.append(frame)  # a mode is off the stack while it handles a call
        elif home == "torch.utils.checkpoint" and (place := recomputation_in(frame)):
            found.append(place)
        frame = frame.f_back
    for holder, name in found:
        function = getattr(holder, name)
        if getattr(function, "func", None) is not _under:
            modes = (*open_modes(), *(each.f_locals.get("self") for each in popped))
            ours = [mode.again() for mode in modes if isinstance(mode, Reopens)]
            setattr(holder, name, partial(_under, ours, function))


def passed_on(mode: Reopens, name: str, args: Any) -> Any:
    """Dynamo makes a checkpoint one operator, and traces its function with the modes closed."""
    if name == "tag_activation_checkpoint" and is_dynamo_compiling():
        return partial(_under, [mode], args[0]), *args[1:]
    return args


def _under(modes: Sequence[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not modes:
        return function(*args, **kwargs)
    with modes[0].again():
        return _under(modes[1:], function, *args, **kwargs)
