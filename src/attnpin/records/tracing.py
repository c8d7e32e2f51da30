"""Keeping plain Python out of a tracer's sight."""

import torch
from torch import Tensor


def is_traced(x: Tensor) -> bool:
    """Whether `x` may be a stand-in, such as a fake tensor, with no values to read."""
    return torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter)
