"""Objects that stand in for one module's `forward`. They are set on instances, never on classes."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from attnpin.dispatch.environment import Resolved
from attnpin.invariance.compilers import warn_unless_bits_are_kept
from attnpin.invariance.mode import InvariantMode, active_mode
from attnpin.invariance.own_code import OwnCode
from attnpin.invariance.refusals import Refusal, describe
from attnpin.records.errors import InvarianceError
from attnpin.records.torch_internals import open_mode

_MARK = "_attnpin_forward"
_CHECKPOINTER = "_gradient_checkpointing_func"


class ThreadState(threading.local):
    # The guards that this pass may skip. None outside any pass.
    idle: "frozenset[Guard] | None" = None
    # For each guard that has run in a fully watched pass, whether it had anything to do.
    worked: "dict[Guard, bool] | None" = None


this_thread = ThreadState()


@contextmanager
def in_pass(
    idle: "frozenset[Guard]" = frozenset(), worked: "dict[Guard, bool] | None" = None
) -> Iterator[None]:
    this_thread.idle, this_thread.worked = idle, worked
    try:
        yield
    finally:
        this_thread.idle = this_thread.worked = None


class Forward:
    """Calls the forward that the module had before. Is copied and pickled with its module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = module
        self.label = describe(name, module)
        self.previous = vars(module).get(_slot(module))
        self.superseded = forward_of(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        # Looked up each time, because FSDP2 and parametrizations swap a module's class.
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and `Trainer` decide from this what to pass."""
        return inspect.signature(self.previous or type(self.module).forward.__get__(self.module))

    @property
    def __code__(self) -> CodeType:
        """`torch.export` names what it traces by this."""
        return type(self.module).forward.__code__

    def install(self) -> None:
        vars(self.module).update({_slot(self.module): self, _MARK: self})
        self.take_over()

    def take_over(self) -> None:
        """Change whatever else of the module's this stand-in must."""

    def hand_back(self) -> None:
        """Undo `take_over`."""

    def is_outdated(self) -> bool:
        """Whether the module has changed so that it may need another stand-in."""
        return False

    def chain(self) -> "Iterator[Forward]":
        """This, and any earlier ones that another library wrapped and will go on calling."""
        forward: Forward | None = self
        while forward is not None:
            yield forward
            forward = forward.superseded

    def is_outermost(self) -> bool:
        return vars(self.module).get(_slot(self.module)) is self

    def remove(self) -> None:
        settings, slot = vars(self.module), _slot(self.module)
        if isinstance(settings.get(_CHECKPOINTER), _WatchedCheckpoint):
            settings[_CHECKPOINTER] = settings[_CHECKPOINTER].checkpoint
        if self.is_outermost():
            del settings[slot]
            if self.previous is not None:
                settings[slot] = self.previous
        del settings[_MARK]
        for forward in self.chain():
            forward.hand_back()
            forward.__class__ = Forward


class Guard(Forward):
    """Runs the module's own code under the invariant mode, wherever it is called from."""

    # Set on modules of the user's own, whose calls of SDPA are then run with it.
    policy: Resolved | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and self in (this_thread.idle or ()):
            if self.previous is None:  # spares a call, on the one path where calls count
                return type(self.module).forward(self.module, *args, **kwargs)
            return self.previous(*args, **kwargs)
        return self.watch(self.original, args, kwargs)

    def watch(
        self, function: Callable[..., Any], args: Any, kwargs: Any, lenient: bool = False
    ) -> Any:
        if self.policy is not None:
            function = partial(_as_own_code, self.policy, function)
            if not self.policy.invariant:
                return function(*args, **kwargs)
        if is_compiling():
            warn_unless_bits_are_kept()
        mode = active_mode()
        if mode is not None:
            return self._under(mode, function, args, kwargs, lenient)
        mode = InvariantMode()
        with mode:
            return self._under(mode, function, args, kwargs, lenient)

    def watch_recomputation(self) -> None:
        """transformers checkpoints a layer from inside its forward, out of this guard's sight."""
        settings = vars(self.module)
        if not isinstance(settings.get(_CHECKPOINTER), (_WatchedCheckpoint, type(None))):
            settings[_CHECKPOINTER] = _WatchedCheckpoint(self, settings[_CHECKPOINTER])

    def _under(
        self, mode: InvariantMode, function: Any, args: Any, kwargs: Any, lenient: bool
    ) -> Any:
        if mode.lenient != lenient:
            mode.lenient = lenient
            try:
                return self._under(mode, function, args, kwargs, lenient)
            finally:
                mode.lenient = not lenient
        if is_compiling():
            return function(*args, **kwargs)
        parent_worked, mode.worked = mode.worked, False
        try:
            return function(*args, **kwargs)
        except Refusal as refusal:
            raise InvarianceError(f"{self.label} {refusal}") from refusal
        finally:
            if (worked := this_thread.worked) is not None:
                worked[self] = mode.worked or worked.get(self, False)
            mode.worked = parent_worked


class _WatchedCheckpoint:
    def __init__(self, guard: Guard, checkpoint: Callable[..., Any]) -> None:
        self.guard = guard
        self.checkpoint = checkpoint

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.checkpoint(partial(self._run, function), *args, **kwargs)

    def _run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.guard.watch(function, args, kwargs)


def _as_own_code(
    policy: Resolved, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    code = open_mode(OwnCode)
    if code is not None and code.policy == policy:
        return function(*args, **kwargs)
    with OwnCode(policy):
        return function(*args, **kwargs)


def forward_of(module: nn.Module) -> Forward | None:
    return vars(module).get(_MARK)


def _slot(module: nn.Module) -> str:
    """accelerate's device hooks must stay outermost, since they fetch offloaded weights."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"
