"""Copies of transformers' functions in which some globals have other values."""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

from torch import nn


def bare(function: Any) -> FunctionType | None:
    """The function as it was written, beneath decorators and the wrapper of `kernels`."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    function = inspect.unwrap(function) if inspect.isfunction(function) else None
    return function if isinstance(function, FunctionType) else None


def functions_called(function: FunctionType) -> dict[str, FunctionType]:
    """The global functions that its code names, bare."""
    found = {name: bare(function.__globals__.get(name)) for name in function.__code__.co_names}
    return {name: each for name, each in found.items() if each is not None}


def with_globals(function: Any, replaced: Mapping[str, Any]) -> Callable[..., Any] | None:
    """A copy of `function`, decorators and all, for which these globals have other values.

    None if a decorator holds the function in any way but a closure.
    """
    if not isinstance(function, FunctionType):
        return None
    names, cells = function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        # Given a `__name__`, Dynamo would look the globals up in the module of that name.
        names = {key: value for key, value in names.items() if key != "__name__"} | dict(replaced)
    else:
        copied = with_globals(inner, replaced)
        if copied is None or not any(cell.cell_contents is inner for cell in cells):
            return None
        cells = tuple(CellType(copied) if c.cell_contents is inner else c for c in cells)
    # Dynamo keeps its graphs on the code object, so the copy needs one of its own.
    code = function.__code__.replace()
    copy = FunctionType(code, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    return copy
