"""Code that would otherwise run unwatched: hooks on a pinned model itself or on its head, and a
forward that was put in place of the model's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from attnpin.compat.accelerate import forward_slot
from attnpin.compat.torch import DisableTorchFunction, hook_tables, version_of
from attnpin.invariance.forwards import Forward, Guard, forward_of
from attnpin.invariance.mode import active_mode
from attnpin.invariance.trust import is_library_code, is_running
from attnpin.records.errors import InvarianceError

_REGISTER = "register_forward_pre_hook"


class WatchedHook:
    """A hook that only observes may compute what it likes. One that edits is held to the rules."""

    def __init__(self, guard: Guard, hook: Callable[..., Any]) -> None:
        self.guard = guard
        self.hook = hook

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.hook

    def __call__(self, module: nn.Module, *values: Any) -> Any:
        mode = active_mode()
        if not isinstance(self.guard, Guard) or (mode is not None and not mode.lenient):
            return self.hook(module, *values)
        return self.guard.watch(self._run, (module, values), {}, lenient=not is_compiling())

    def _run(self, module: nn.Module, values: tuple[Any, ...]) -> Any:
        if is_compiling():
            return self.hook(module, *values)
        mode: Any = active_mode()
        mode.excused, before = None, _contents(values)
        result = self.hook(module, *values)
        if mode.excused is not None:
            after = _contents(values if result is None else (values, result))
            if not after.keys() <= before.keys():
                raise InvarianceError(f"A hook on {self.guard.label} {mode.excused}")
        return result


class WatchedForward(WatchedHook):
    """The same rule: it may add a loss or statistics to what the pinned model gave."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.guard, Guard) or is_compiling():
            return self.hook(*args, **kwargs)
        return self.guard.watch(self._forward, (args, kwargs), {}, lenient=True)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        mode: Any = active_mode()
        mode.excused, mode.returned = None, None
        result = self.hook(*args, **kwargs)
        if mode.excused is not None:
            given = mode.returned or {}
            if any(x.ndim and key not in given for key, x in _contents(result).items()):
                raise InvarianceError(f"The new forward of {self.guard.label} {mode.excused}")
        return result


def noting_result(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a pinned model, and tell any `WatchedForward` round it what was the model's own doing."""
    mode = active_mode()
    if mode is None or not mode.lenient:
        return function(*args, **kwargs)
    excused, result = mode.excused, function(*args, **kwargs)
    mode.excused, mode.returned = excused, _contents(result)
    return result


def watch_hooks(module: nn.Module, guard: Guard) -> None:
    """In place and under the same keys, so that each hook's handle still removes it."""
    for table in hook_tables(module):
        for key, hook in table.items():
            if not is_library_code(hook):
                table[key] = WatchedHook(guard, hook)


def watch_entrance(guard: Guard) -> None:
    """What runs before a pass reaches its model's own forward."""
    settings, slot = vars(guard.module), forward_slot(guard.module)
    if _REGISTER not in settings:
        settings[_REGISTER] = partial(_register_pre_hook, guard)
    if foreign_forward(guard.module) is not None:
        settings[slot] = WatchedForward(guard, settings[slot])


def _register_pre_hook(guard: Guard, *args: Any, **kwargs: Any) -> Any:
    """It would have run once by the time that a pass could see it."""
    handle = type(guard.module).register_forward_pre_hook(guard.module, *args, **kwargs)
    watch_hooks(guard.module, guard)
    return handle


def foreign_forward(module: nn.Module) -> Any:
    """A function that was put in place of the module's forward, and that no guard covers yet."""
    code = vars(module).get(forward_slot(module))
    while code is not None and not isinstance(code, (Forward, WatchedForward)):
        if not is_library_code(code, also=("trl.",)):  # `ModelEntry` warns of TRL's head
            return code
        code = getattr(code, "__wrapped__", None)
    return None


def check_no_escape(root: nn.Module) -> None:
    """For a pass that is entering a part of `root`, perhaps from a forward that isn't watched."""
    if (code := foreign_forward(root)) is not None and active_mode() is None and is_running(code):
        watch_entrance(forward_of(root))  # type: ignore[arg-type]
        raise InvarianceError(
            f"The forward of this {type(root).__name__} has been replaced since it was pinned, and "
            "this pass began outside the pin. Call attnpin.pin again after replacing it."
        )


def release_hooks(module: nn.Module) -> None:
    for table in hook_tables(module):
        for key, hook in table.items():
            if isinstance(hook, WatchedHook):
                table[key] = hook.hook
    settings, slot = vars(module), forward_slot(module)
    settings.pop(_REGISTER, None)
    if isinstance(settings.get(slot), WatchedForward):
        settings[slot] = settings[slot].hook


def _contents(value: Any) -> dict[tuple[int, int], Tensor]:
    """Each tensor, by its identity and the number of writes to it."""
    if isinstance(value, Tensor):
        with DisableTorchFunction():
            return {(id(value), 0 if value.is_inference() else version_of(value)): value}
    if isinstance(value, (dict, tuple, list)):
        items = value.values() if isinstance(value, dict) else value
        return {key: x for item in items for key, x in _contents(item).items()}
    return {}
