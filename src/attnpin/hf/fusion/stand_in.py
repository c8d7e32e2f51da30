"""Runs a copy of a module's forward, decorators and all, that calls fused operators."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from attnpin.compat import calls
from attnpin.compat import transformers as internals
from attnpin.hf.fusion import blocks, router
from attnpin.hf.fusion.projections import projected, takers_of_input
from attnpin.hf.fusion.rotary import Rotation
from attnpin.hf.mixers import cloning
from attnpin.invariance.forwards import Forward, Guard
from attnpin.invariance.trust import is_library_code


class _Copy(NamedTuple):
    forward: Callable[..., Any]
    # A copy of an attention layer's has its own globals, so it can't see that these were patched.
    table: dict[str, Any] = {}  # noqa: RUF012
    names: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()
    replaced: Any = None
    input: str = ""
    takers: tuple[str, ...] = ()  # the children that are all that its input is used for


class Fused(Guard):
    """Holds no copy itself: FSDP2 swaps a module's class, and a pickle may meet other code."""

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is None and not is_dynamo_compiling():
            copy: Any = _copy_of(type(self.module).forward)
            is_current = copy and tuple(map(copy.table.get, copy.names)) == copy.values
            if is_current and not (copy.names and calls.is_kernelized(copy.replaced, self.module)):
                if copy.takers and copy.input in kwargs and not is_grad_enabled():
                    kwargs[copy.input] = projected(self.module, copy.takers, kwargs[copy.input])
                return copy.forward(self.module, *args, **kwargs)
        return Guard.original(self, *args, **kwargs)


def forward_for(module: nn.Module, name: str) -> Forward | None:
    stock = type(module).forward
    if "forward" in vars(module) or not _is_of_transformers(stock):
        return None
    if module._modules:
        return None if _copy_of(stock) is None else Fused(module, name)
    return router.forward_for(module, name)


def apply_gate(experts: Any, rows: Tensor) -> Tensor:
    copy = None if is_dynamo_compiling() else _copy_of(calls.gate_of(experts))
    return internals.apply_gate(experts, rows) if copy is None else copy.forward(experts, rows)


def _is_of_transformers(function: Any) -> bool:
    """That, beneath decorators that are a library's too."""
    if not isinstance(function, FunctionType) or not is_library_code(function):
        return False
    if hasattr(function, "__wrapped__"):
        return _is_of_transformers(function.__wrapped__)
    return function.__globals__["__name__"].startswith("transformers.")


@cache
def _copy_of(stock: Any) -> _Copy | None:
    if not _is_of_transformers(stock):
        return None
    written = inspect.unwrap(stock)
    if "ALL_ATTENTION_FUNCTIONS" in written.__code__.co_names:
        return _with_rotation(stock, written)
    body = blocks.fused(written)
    forward = body and cloning.with_body(stock, body)
    return None if forward is None else _Copy(forward)


def _with_rotation(stock: FunctionType, written: FunctionType) -> _Copy | None:
    table = written.__globals__
    for name, function in cloning.functions_called(written).items():
        if function.__globals__ is not table or not _is_as_written(table[name], function):
            continue
        helpers = [(table[key], cloning.bare(table[key])) for key in _globals_named(function)]
        if not all(found is None or _is_as_written(held, found) for held, found in helpers):
            continue
        rotation = Rotation(table[name], function)
        if rotation.takes_any and (forward := cloning.with_globals(stock, {name: rotation})):
            names = (*_globals_named(written, deep=False), *_globals_named(function))
            values = tuple(map(table.get, names))
            return _Copy(forward, table, names, values, table[name], *takers_of_input(written))
    return None


def _is_as_written(held: Any, function: FunctionType) -> bool:
    """Whether a global is transformers' own function, and not a patch or a wrapper round it."""
    return _is_of_transformers(function if isinstance(held, nn.Module) else held)


def _globals_named(function: FunctionType, deep: bool = True) -> Iterator[str]:
    """Those that its code mentions, and the code of the functions of its file that it calls."""
    yield from (name for name in function.__code__.co_names if name in function.__globals__)
    for called in cloning.functions_called(function).values() if deep else ():
        if called.__globals__ is function.__globals__ and called is not function:
            yield from _globals_named(called)
