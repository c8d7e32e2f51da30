"""Watches the operators that one forward pass calls on one thread, and replaces or refuses them."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from attnpin.compat.dynamo import constant, hide_no_call_from, never_compile_alone
from attnpin.compat.torch import DisableTorchFunction, OpOverloadPacket, open_mode
from attnpin.invariance.compilers import warn_unless_bits_are_kept
from attnpin.invariance.operators import (
    COMPLEX_RULES,
    EXACT,
    LOSSES,
    RULES,
    SOUND_IN_EAGER,
    UNSOUND,
)
from attnpin.invariance.recomputation import Reopens, follow_checkpoints, passed_on
from attnpin.invariance.refusals import FLOATS, WITHOUT_GUARANTEE, Refusal
from attnpin.invariance.spreading import SPREADING, alike, spread
from attnpin.ops.sums import OPEN
from attnpin.ops.tables import LOOK_UPS, look_up_for

_MODES = (__name__, "attnpin.invariance.own_code")
_COMPILER = ("torch._inductor", "torch._functorch")
_SINGLE = (*FLOATS, torch.complex64)
_PASSED_AS_THEY_ARE = EXACT - LOOK_UPS - {"unflatten", "tag_activation_checkpoint"}
_ALIASES = {"axis": "dim", "keepdims": "keepdim", "mat2": "other"}


class InvariantMode(TorchFunctionMode, Reopens):
    def __init__(self) -> None:
        super().__init__()
        _watch_traces_too()
        # Set while a model's head works out a loss, which is meant to sum over the batch.
        self.lenient = False
        # Whether an eager operator has been replaced, or let through by leniency.
        self.worked = False
        # What the latest operator that leniency let through would have been refused for.
        self.excused: str | None = None
        # What the latest pinned model to finish under this mode returned.
        self.returned: Any = None

    def again(self) -> "InvariantMode":
        mode = InvariantMode()
        mode.lenient = self.lenient
        return mode

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if isinstance(func, OpOverloadPacket):
            name = f"torch.ops.{name}"  # another library's `linear` is not torch's
        if OPEN and name in SPREADING:
            with DisableTorchFunction():
                return spread(func, args, kwargs)
        if name in _PASSED_AS_THEY_ARE:
            return func(*args, **kwargs)
        look_up = look_up_for(func, name, args) if name in LOOK_UPS else None
        if name in EXACT and look_up is None:
            return traceable(func, name)(*passed_on(self, name, args), **kwargs)
        is_complex = args and isinstance(args[0], Tensor) and args[0].dtype.is_complex
        sound = name in SOUND_IN_EAGER and not is_complex
        if OPEN and sound and len(args) == 2:
            follow_checkpoints()
            with DisableTorchFunction():
                args = alike(*args)
        if sound and not kwargs and not is_compiling():
            return func(*args, **kwargs)
        if is_compiling():
            warn_unless_bits_are_kept()  # a function may be compiled apart from any module
        follow_checkpoints()
        if look_up is not None:
            with DisableTorchFunction():
                return look_up(*args, **kwargs)  # the same values, and a repeatable gradient
        given = _floats_in((args, tuple(kwargs.values())))
        if name in RULES and given and kwargs.get("out") is None:
            result = _replace(name, RULES[name], given, args, kwargs)
            if result is not None:
                self._note_work(name != "dropout")
                return result
        result = func(*args, **kwargs)
        # An operator that returns nothing has written somewhere.
        computed = len(given if result is None else _floats_in(result)) > 0
        if (computed and not sound) or (computed and given) or name in UNSOUND:
            if not self.lenient and not _is_trusted_call():
                raise Refusal(_complaint(name, given))
            if self.lenient and not is_compiling():
                self.worked = True
                if name not in LOSSES or result.ndim:
                    self.excused = _complaint(name, given)
        return result

    def _note_work(self, worked: bool) -> None:
        if worked and not is_compiling():
            self.worked = True


class Allowing(TorchFunctionMode, Reopens):
    """Lies above an `InvariantMode`, with rules that are safe in one module's code alone."""

    def __init__(self, rules: dict[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.rules = rules

    def again(self) -> "Allowing":
        return Allowing(self.rules)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name in self.rules and ((given := _floats_in(args)) or name == "linspace"):
            follow_checkpoints()
            result = _replace(name, self.rules[name], given, args, kwargs)
            if result is not None:
                return result
        return traceable(func, name)(*passed_on(self, name, args), **kwargs)


# After a graph break, Dynamo would compile these anew for each eager operator.
never_compile_alone(InvariantMode.__torch_function__.__code__)
never_compile_alone(Allowing.__torch_function__.__code__)


@constant
def _watch_traces_too() -> None:
    hide_no_call_from(InvariantMode)


def traceable(func: Any, name: str) -> Any:
    """The method is Python that calls `super()`, which Dynamo can't follow from inside a mode."""
    return torch.unflatten if name == "unflatten" else func


def active_mode() -> InvariantMode | None:
    return open_mode(InvariantMode)


def _replace(
    name: str, rule: Callable[..., Any], given: list[Tensor], args: Any, kwargs: dict[str, Any]
) -> Any:
    if any(x.dtype not in FLOATS for x in given):
        if name not in COMPLEX_RULES or any(x.dtype not in _SINGLE for x in given):
            return None
        rule = COMPLEX_RULES[name]
    with DisableTorchFunction():
        return rule(*args, **{_ALIASES.get(k, k): v for k, v in kwargs.items() if k != "out"})


def _floats_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.dtype.is_floating_point or value.dtype.is_complex else []
    if isinstance(value, (tuple, list)):
        return [x for item in value for x in _floats_in(item)]
    return []


def _is_trusted_call() -> bool:
    """Whether the operator comes from a wrapper, or from a graph that was traced under this mode.

    FSDP and Megatron's DDP gather weights from hooks inside the pass, and only copy them. A graph
    runs with the mode still on if only a part of the model is compiled, and was checked as it was
    traced.
    """
    if is_compiling():
        return False
    frame: FrameType | None = sys._getframe()
    in_graph = False
    while frame is not None:
        package = frame.f_globals.get("__name__") or ""
        if package.startswith(("torch.distributed.fsdp", "megatron.core.distributed.")):
            return True
        if package == "torch._dynamo.eval_frame":
            return in_graph
        if frame.f_code.co_filename.startswith("<eval_with_key") or package.startswith(_COMPILER):
            in_graph = True
        elif package and not package.startswith(("torch.", "contextlib", *_MODES)):
            return False
        frame = frame.f_back
    return False


def _complaint(name: str, given: list[Tensor]) -> str:
    shapes = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in given[:3])
    form = "with these arguments " if name in RULES else ""
    return (
        f"calls {name}({shapes}), itself or in a hook on one of its children, which {form}has "
        "been neither made nor shown invariant. Use operators that work on one token at a time, "
        f"or {WITHOUT_GUARANTEE}."
    )
