"""Finds TorchScript in a module. Its operators run in C++, where no pin can see them."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import CellType, CodeType, ModuleType
from typing import Any

from torch import autograd, jit, nn

from attnpin.invariance.trust import code_of, is_library_code

_EMPTY = CellType()
_REMEDY = "which a pin can't reach. Use the Python original, or set PYTORCH_JIT=0."


def objection(module: nn.Module, invariant: bool) -> str | None:
    if isinstance(module, jit.ScriptModule):
        return f"is TorchScript, {_REMEDY}" if _matters(module, invariant) else None
    for script in _scripts_called_by(module):
        if _matters(script, invariant):
            return f"calls the TorchScript function {script.name}, {_REMEDY}"
    return None


def _matters(script: Any, invariant: bool) -> bool:
    return invariant or "scaled_dot_product_attention" in str(getattr(script, "inlined_graph", ""))


def _scripts_called_by(module: nn.Module) -> Iterator[Any]:
    """By following names from its `forward`, so a branch that is never taken counts too."""
    pending, seen = [code for code in code_of(module) if code is not type(module)], set()
    while pending:
        code = pending.pop()
        if isinstance(code, jit.ScriptFunction):
            yield code
        elif isinstance(code, partial):
            pending += [code.func, *code.args, *code.keywords.values()]
        elif inspect.ismethod(code) or inspect.isbuiltin(code):
            pending += [getattr(code, "__func__", None), code.__self__]
        elif isinstance(code, type) and issubclass(code, autograd.Function):
            pending.append(code.forward)
        elif inspect.isfunction(code) and code not in seen:
            seen.add(code)
            pending.append(getattr(code, "__wrapped__", None))
            if not is_library_code(code):
                pending += _named_in(code, type(module))


def _named_in(function: Any, owner: type) -> Iterator[Any]:
    names = set(_names(function.__code__))
    values = [function.__globals__.get(name) for name in names]
    values += [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY]
    for home in (owner, *values):
        if isinstance(home, (type, ModuleType)):
            for name in names:
                found = inspect.getattr_static(home, name, None)
                yield found.__func__ if isinstance(found, (staticmethod, classmethod)) else found
    yield from values


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
