"""Whose code is taken to do for every input what it was seen to do for one."""

import inspect
import traceback
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn

from attnpin.compat.torch import global_hook_tables, hook_tables
from attnpin.invariance.forwards import Forward, forward_of
from attnpin.invariance.refusals import describe

# `kernels` is the package with which transformers decorates its layers.
_LIBRARIES = ("torch.", "transformers.", "kernels.", "peft.", "accelerate.", "attnpin.")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def is_library_code(code: Any, also: tuple[str, ...] = ()) -> bool:
    """For a function, a method, a class or an instance of one."""
    if isinstance(code, partial):
        given = (code.func, *code.args, *code.keywords.values())
        return all(is_library_code(each, also) for each in given if callable(each))
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    names = getattr(code, "__globals__", None) if inspect.isroutine(code) else None
    home = getattr(code, "__module__", None) if names is None else names.get("__name__")
    return f"{home}.".startswith(_LIBRARIES + also)


def is_running(code: Any) -> bool:
    """Whether this thread is inside a call of that function, method or other callable."""
    code = getattr(code, "func", code)
    written = getattr(code, "__code__", None) or getattr(type(code).__call__, "__code__", None)
    return any(frame.f_code is written for frame, _ in traceback.walk_stack(None))


def code_of(module: nn.Module) -> Iterator[Any]:
    """Its class, whatever has been put round its forward, and any functions that it holds."""
    yield from (type(module), type(module).forward)
    held = [value for value in vars(module).values() if callable(value)]
    forward = forward_of(module)
    wrapped = [each.previous for each in forward.chain()] if forward is not None else []
    for code in (*held, *wrapped):
        if code is not None and not isinstance(code, Forward):
            yield getattr(code, "hook", code)  # from inside a `WatchedForward`


def hooks_on(module: nn.Module) -> list[Any]:
    hooks = (hook for table in hook_tables(module) for hook in table.values())
    return [
        hook if inspect.isroutine(hook) else getattr(hook, "__wrapped__", hook) for hook in hooks
    ]


def global_hooks() -> list[Any]:
    return [hook for table in global_hook_tables() for hook in table.values()]


def foreign_code(root: nn.Module) -> str | None:
    """The first code that a pass would run and that is no library's, in words."""
    if global_hooks():
        return "a hook that is registered for all modules"
    for name, module in root.named_modules():
        if not all(map(is_library_code, hooks_on(module))):
            return f"a hook on {describe(name, module)}"
        if not all(map(is_library_code, code_of(module))):
            return f"code of its own in {describe(name, module)}"
    return None


class Snapshot:
    """Tells whether any module has since been given other attributes, submodules or hooks."""

    def __init__(self, root: nn.Module) -> None:
        self.empty: list[Any] = []  # most are, and need no copy
        self.tables: list[Any] = []
        self.copies: list[Any] = []
        self.watch(global_hook_tables())
        for module in root.modules():
            self.watch((vars(module), module._modules, *hook_tables(module)))

    def watch(self, tables: Iterable[Any]) -> None:
        for table in tables:
            if table:
                self.tables.append(table)
                self.copies.append(dict(table) if hasattr(table, "keys") else table.copy())
            else:
                self.empty.append(table)

    def holds(self) -> bool:
        try:
            return not any(self.empty) and self.tables == self.copies
        except RuntimeError:  # one tensor has been put in another's place
            return False


def own_settings(module: nn.Module) -> dict[str, Any]:
    """Its attributes, less those that every module has."""
    return {name: x for name, x in vars(module).items() if name not in _OF_EVERY_MODULE}
