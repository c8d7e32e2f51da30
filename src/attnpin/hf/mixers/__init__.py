"""Layers that mix tokens without attention."""

from torch import nn

from attnpin.invariance.forwards import Forward

# Each takes a module and its name, and gives a stand-in if the module is of its kind.
KINDS: tuple[object, ...] = ()


def forward_for(module: nn.Module, name: str) -> Forward | None:
    """The invariant stand-in for a mixer of a known kind."""
    return next(filter(None, (kind(module, name) for kind in KINDS)), None)  # type: ignore[operator]
