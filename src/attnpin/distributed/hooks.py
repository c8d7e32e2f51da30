"""Code that runs around each call of a module, written as a generator that yields once.

Hooks, and not a new `forward`, so that pinning and unpinning can come before or after.
"""

import inspect
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import nn

from attnpin.compat.torch import DisableTorchFunction

Steps = Generator[None, None, None]

_eager = torch.compiler.disable(reason="a model split by attnpin.parallelize has no single graph")


class Call:
    """A call's arguments by name, however they were passed, and after the yield its output."""

    def __init__(self, module: Any, names: tuple[str, ...], args: Any, kwargs: Any) -> None:
        self.module, self.names = module, names
        self.args, self.kwargs = list(args), dict(kwargs)
        self.output: Any = None

    def __getitem__(self, name: str) -> Any:
        if name in self.names[: len(self.args)]:
            return self.args[self.names.index(name)]
        return self.kwargs.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.names[: len(self.args)]:
            self.args[self.names.index(name)] = value
        else:
            self.kwargs[name] = value

    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.names, self.args, strict=False)) | self.kwargs

    @property
    def input(self) -> Any:
        return self.args[0] if self.args else self.kwargs[self.names[0]]

    @input.setter
    def input(self, value: Any) -> None:
        if self.args:
            self.args[0] = value
        else:
            self.kwargs[self.names[0]] = value


def around(module: nn.Module, steps: Callable[[Call], Steps]) -> Callable[[], None]:
    """Steps that are added later run inside those added earlier, and all inside FSDP2's hooks.

    Returns what removes them.
    """
    hooks = _Hooks(steps, parameter_names(module))
    before = module.register_forward_pre_hook(hooks.before, with_kwargs=True)
    after = module.register_forward_hook(hooks.after, prepend=True, always_call=True)

    def remove() -> None:
        before.remove()
        after.remove()

    return remove


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)


class _Hooks:
    def __init__(self, steps: Callable[[Call], Steps], names: tuple[str, ...]) -> None:
        self.steps, self.names = steps, names
        self.open: tuple[Steps, Call] | None = None

    @_eager
    def before(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self.open is not None:  # torch calls no hook after a KeyboardInterrupt
            self.after(module, args, None)
        call = Call(module, self.names, args, kwargs)
        steps = self.steps(call)
        with DisableTorchFunction():  # the guard has no business with collectives
            next(steps)
        self.open = steps, call
        return tuple(call.args), call.kwargs

    @_eager
    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        """`output` is None if the call raised."""
        if self.open is None:
            return None
        (steps, call), self.open = self.open, None
        call.output = output
        with DisableTorchFunction():
            if output is None:
                steps.close()
            else:
                next(steps, None)
        return call.output
