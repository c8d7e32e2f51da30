"""Loads the C++ core, picks its instruction set, and describes tensors to it."""

import functools
import importlib
import os
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.context import context

ISA_VARIABLE = "ATTNPIN_CPU_ISA"

# The order of DType in csrc/tensor.h.
_CODES = {
    dtype: code
    for code, dtype in enumerate(
        (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64, torch.bool)
    )
}

View = tuple[int, int, tuple[int, ...], tuple[int, ...]]

# Loaded with the package rather than at the first call, so that it sees every later fork.
try:
    _CORE = importlib.import_module("attnpin.kernels.cpu._core")
    _SETS = _CORE.instruction_sets()
    LOAD_ERROR = None
except ImportError as error:
    _SETS, LOAD_ERROR = [], f"attnpin's compiled core did not load: {error}"
LOAD_REMEDY = "reinstall attnpin with pip, on a machine that has a C++ compiler"


def instruction_sets() -> dict[str, Any]:
    """The builds of the kernels that this processor can run, by name, fastest first."""
    return {each.name: each for each in _SETS}


def kernels() -> Any:
    return context.core or _chosen()


@functools.cache
def _chosen() -> Any:
    """The build in use. The variable is read once, at the first call that succeeds."""
    if LOAD_ERROR:
        raise ImportError(f"{LOAD_ERROR}. To fix it, {LOAD_REMEDY}.")
    available = instruction_sets()
    given = os.environ.get(ISA_VARIABLE, "")
    name = given.strip(" \t\r\n'\"").lower()
    if name in ("", "auto"):
        return _SETS[0]
    if name not in available:
        raise ValueError(
            f"{ISA_VARIABLE} is {given!r}, which this processor can't run. "
            f"Use one of {', '.join(available)}, or unset it."
        )
    return available[name]


def new_program() -> Any:
    """`add(method, arguments)` keeps a call of `kernels()`. Calling the program runs them all."""
    return _CORE.Program()


def prepared(x: Tensor) -> Tensor:
    """Asks for huge pages for a new, contiguous tensor, as the core does for its results."""
    _CORE.prepare(view(x))
    return x


def views(*tensors: Tensor | None) -> tuple[View | None, ...]:
    """The caller must keep each alive while the core uses the result."""
    found: list[View | None] = []
    for x in tensors:
        if x is None:
            found.append(None)
        elif x.dtype in _CODES and x.is_cpu and not x.is_neg():
            found.append((x.data_ptr(), _CODES[x.dtype], x.shape, x.stride()))
        else:
            raise TypeError(
                f"attnpin's CPU kernels got a {x.dtype} tensor on {x.device}. They take float32, "
                "bfloat16 or float16 on the CPU: convert it with .to(...).resolve_neg()."
            )
    return tuple(found)


def view(x: Tensor | None) -> View | None:
    return views(x)[0]


def with_contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
