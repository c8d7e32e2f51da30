"""What can't be invariant, and how that is said."""

import torch
from torch import nn

from attnpin.records.errors import InvarianceError

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
WITHOUT_GUARANTEE = "pin without invariant=True to choose the backend alone"


class Refusal(InvarianceError):
    """Raised in the middle of a forward pass. The innermost module adds its name to the message."""


def describe(name: str, module: nn.Module) -> str:
    return f"{name} ({type(module).__name__})" if name else type(module).__name__


def dropout_refusal(p: float) -> Refusal:
    return Refusal(
        f"applies dropout with p={p}, which is random. Set it to 0, or call model.eval(): "
        "gradients flow in evaluation mode too."
    )
