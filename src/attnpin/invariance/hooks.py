"""Forward hooks that would otherwise run unwatched: on a pinned model itself, or on its head."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from attnpin.invariance.forwards import Guard
from attnpin.invariance.mode import active_mode
from attnpin.invariance.trust import is_library_code
from attnpin.records.errors import InvarianceError
from attnpin.records.torch_internals import DisableTorchFunction, hook_tables, version_of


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


def watch_hooks(module: nn.Module, guard: Guard) -> None:
    """In place and under the same keys, so that each hook's handle still removes it."""
    for table in hook_tables(module):
        for key, hook in table.items():
            if not is_library_code(hook):
                table[key] = WatchedHook(guard, hook)


def release_hooks(module: nn.Module) -> None:
    for table in hook_tables(module):
        for key, hook in table.items():
            if isinstance(hook, WatchedHook):
                table[key] = hook.hook


def check_pre_hooks(guard: Guard, arguments: Any) -> None:
    """A pre-hook has run by the time that a pass first sees it. Only floats can have suffered."""
    if all(map(is_library_code, hook_tables(guard.module)[0].values())) or active_mode():
        return
    if any(x.is_floating_point() for x in _contents(arguments).values()):
        raise InvarianceError(
            f"{guard.label} has been given a forward pre-hook since it was pinned, and the hook "
            "has run unwatched. Register hooks first, or call attnpin.pin again."
        )


def _contents(value: Any) -> dict[tuple[int, int], Tensor]:
    """Each tensor, by its identity and the number of writes to it."""
    if isinstance(value, Tensor):
        with DisableTorchFunction():
            return {(id(value), 0 if value.is_inference() else version_of(value)): value}
    if isinstance(value, (dict, tuple, list)):
        items = value.values() if isinstance(value, dict) else value
        return {key: x for item in items for key, x in _contents(item).items()}
    return {}
