"""Objects that stand in for one module's `forward`. They are set on instances, never on classes."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any

from torch import jit, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from attnpin.compat.accelerate import forward_slot
from attnpin.compat.peft import adapter_state
from attnpin.compat.torch import open_mode
from attnpin.compat.transformers import CHECKPOINTER
from attnpin.dispatch.environment import Resolved
from attnpin.invariance.compilers import warn_unless_bits_are_kept
from attnpin.invariance.mode import InvariantMode
from attnpin.invariance.own_code import OwnCode
from attnpin.invariance.refusals import Refusal, describe
from attnpin.kernels.context import context
from attnpin.records.errors import InvarianceError
from attnpin.records.threads import PerThread, Setting, interruptible

_MARK = "_attnpin_forward"


class ThreadState(PerThread):
    # The guards that this pass may skip. None outside any pass.
    idle: "frozenset[Guard] | None" = None
    # For each guard that has run in a fully watched pass, whether it had anything to do.
    worked: "dict[Guard, bool] | None" = None


this_thread = ThreadState()


def in_pass(
    idle: "frozenset[Guard]" = frozenset(), worked: "dict[Guard, bool] | None" = None
) -> Setting:
    return Setting(this_thread, idle=idle, worked=worked)


class Forward:
    """Calls the forward that the module had before. Is copied and pickled with its module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = module
        self.label = describe(name, module)
        self.previous = vars(module).get(forward_slot(module))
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
        """Beneath accelerate's device hooks, which fetch offloaded weights."""
        vars(self.module).update({forward_slot(self.module): self, _MARK: self})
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
        return vars(self.module).get(forward_slot(self.module)) is self

    def remove(self) -> None:
        settings, slot = vars(self.module), forward_slot(self.module)
        if isinstance(settings.get(CHECKPOINTER), _WatchedCheckpoint):
            settings[CHECKPOINTER] = settings[CHECKPOINTER].checkpoint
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
    # The set of kernels that the pin chose, if not the device's default.
    kernels: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and self in (this_thread.idle or ()) and not self.kernels:
            return self.original(*args, **kwargs)
        return self.watch(self.original, args, kwargs)

    def watch(
        self, function: Callable[..., Any], args: Any, kwargs: Any, lenient: bool = False
    ) -> Any:
        if self.policy is not None:
            function = partial(_as_own_code, self.policy, function)
            if not self.policy.invariant:
                return function(*args, **kwargs)
        if self.kernels is not None:
            function = partial(self.on_kernels, function)
        mode = open_mode(InvariantMode)
        if mode is not None:
            return self._under(mode, function, args, kwargs, lenient)
        if is_compiling():
            return self._opening(function, args, kwargs, lenient)
        with jit.optimized_execution(False):  # TorchScript would fuse roundings away
            return interruptible(self._opening, function, args, kwargs, lenient)

    def on_kernels(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            raise InvarianceError(f"{self.label} runs on {self.kernels}, which can't be compiled.")
        with Setting(context, kernels=self.kernels):
            return function(*args, **kwargs)

    def _opening(self, function: Any, args: Any, kwargs: Any, lenient: bool) -> Any:
        mode = InvariantMode()
        with mode:
            return self._under(mode, function, args, kwargs, lenient)

    def watch_recomputation(self) -> None:
        """transformers checkpoints a layer from inside its forward, out of this guard's sight."""
        settings = vars(self.module)
        if not isinstance(settings.get(CHECKPOINTER), (_WatchedCheckpoint, type(None))):
            settings[CHECKPOINTER] = _WatchedCheckpoint(self, settings[CHECKPOINTER])

    def _under(
        self, mode: InvariantMode, function: Any, args: Any, kwargs: Any, lenient: bool
    ) -> Any:
        if mode.lenient != lenient:
            mode.lenient = lenient
            try:
                return self._under(mode, function, args, kwargs, lenient)
            finally:
                mode.lenient = not lenient
        if is_dynamo_compiling():
            warn_unless_bits_are_kept()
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
        if not is_compiling():
            function = with_same_adapters(self.guard.module, self.guard.label, function)
            if context.rows is not None:
                function = partial(_on_rows, context.rows, function)
        return self.checkpoint(partial(self._run, function), *args, **kwargs)

    def _run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.guard.watch(function, args, kwargs)


def _on_rows(rows: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with Setting(context, rows=rows):
        return function(*args, **kwargs)


def with_same_adapters(
    module: nn.Module, label: str, function: Callable[..., Any]
) -> Callable[..., Any]:
    """For a function that the backward pass will call again."""
    before = adapter_state(module)

    def run(*args: Any, **kwargs: Any) -> Any:
        if (now := adapter_state(module)) != before:
            raise InvarianceError(
                f"{label} is recomputed in the backward pass, but its adapters have changed since "
                f"the forward pass, from {before or None} to {now or None}. Call backward first."
            )
        return function(*args, **kwargs)

    return run if before else function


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
