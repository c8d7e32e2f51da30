"""Copies of transformers' functions with other values for some globals, or another body."""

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
    """A copy of `function`, decorators and all, for which these globals have other values."""
    written = inspect.unwrap(function)
    if not isinstance(written, FunctionType):
        return None
    # Given a `__name__`, Dynamo would look the globals up in the module of that name.
    names = {key: value for key, value in written.__globals__.items() if key != "__name__"}
    return with_body(function, _copy(written, names | dict(replaced), written.__closure__))


def with_body(function: Any, body: Callable[..., Any]) -> Callable[..., Any] | None:
    """`body` under `function`'s decorators. None if one holds what it wraps but in a closure."""
    if not isinstance(function, FunctionType):
        return None
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return body
    wrapped, cells = with_body(inner, body), function.__closure__ or ()
    if wrapped is None or not any(cell.cell_contents is inner for cell in cells):
        return None
    cells = tuple(CellType(wrapped) if cell.cell_contents is inner else cell for cell in cells)
    return _copy(function, function.__globals__, cells)


def _copy(function: FunctionType, names: dict[str, Any], cells: Any) -> FunctionType:
    # Dynamo keeps its graphs on the code object, so the copy needs one of its own.
    code = function.__code__.replace()
    copy = FunctionType(code, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    return copy
