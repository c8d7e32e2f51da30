"""Keeping plain Python out of a tracer's sight."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., object])


def constant(function: Function) -> Function:
    """Have Dynamo run `function` while tracing and keep its result. Arguments must be plain values.

    This is all that `torch.compiler.assume_constant_result` does, but that imports Dynamo, which
    would add seconds to `import attnpin` and load Triton.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_traced(x: Tensor) -> bool:
    """Whether `x` may be a stand-in, such as a fake tensor, with no values to read."""
    return torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter)
