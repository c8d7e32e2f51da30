"""Finds TorchScript in a module. Its operators run in C++, where no pin can replace them."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import CellType, CodeType, ModuleType
from typing import Any

from torch import autograd, jit, nn

from attnpin.compat.torch import forget_fused_code
from attnpin.invariance.operators import EXACT, SOUND_IN_EAGER
from attnpin.invariance.trust import code_of, is_library_code

_EMPTY = CellType()
_HARMLESS = frozenset("square slice len Int Bool eq ne lt le gt ge __is__ __isnot__".split())  # noqa: SIM905
_REMEDY = "which a pin can't reach. Use the Python original, or set PYTORCH_JIT=0."


def objection(module: nn.Module, invariant: bool) -> str | None:
    if isinstance(module, jit.ScriptModule):
        return f"is TorchScript, {_REMEDY}" if _matters(module, invariant) else None
    for script in _scripts_called_by(module):
        if _matters(script, invariant):
            return f"calls the TorchScript function {script.name}, {_REMEDY}"
    return None


def _matters(script: Any, invariant: bool) -> bool:
    graph = getattr(script, "inlined_graph", None)
    if not invariant:
        return "scaled_dot_product_attention" in str(graph)
    if graph is None or not all(map(_is_invariant, _nodes(graph))):
        return True
    forget_fused_code(script.forward if isinstance(script, jit.ScriptModule) else script)
    return False


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _is_invariant(node: Any) -> bool:
    """As torch runs it, with nothing for a guard to replace."""
    space, _, name = node.kind().partition("::")
    if space == "prim":
        return name not in ("PythonOp", "CallFunction", "CallMethod")
    last = [each.toIValue() for each in node.inputs()][-1:]
    if name.rstrip("_") in ("add", "sub", "rsub") and node.inputsSize() == 3:
        return last == [1]  # alpha
    if name == "pow":
        return last == [2]
    return space == "aten" and (name in EXACT or name in SOUND_IN_EAGER or name in _HARMLESS)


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
