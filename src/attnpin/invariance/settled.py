"""Tells, without a walk through Python, that a pin has nothing to catch up with."""

from itertools import chain
from operator import attrgetter
from typing import Any

from torch import jit, nn

from attnpin.invariance.trust import Snapshot, is_library_code, own_settings


class Settled(Snapshot):
    """Also each module's class, that class's forward, and what kind of tensor each weight is."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        self.modules = list(root.modules())
        for module in self.modules:  # a rotary module may keep its kinds in one
            self.watch(value for value in own_settings(module).values() if type(value) is dict)
        self.weights = [module._parameters for module in self.modules]
        self.kinds = self._kinds()

    def holds(self) -> bool:
        return super().holds() and self._kinds() == self.kinds

    def _kinds(self) -> list[Any]:
        classes = list(map(type, self.modules))
        weights = chain.from_iterable(map(dict.values, self.weights))
        held = [(id(x), type(x), x.dtype) for x in weights if x is not None]
        return [classes, list(map(attrgetter("forward"), classes)), held]


def settled(root: nn.Module) -> Settled | None:
    """None for other code than a library's, which may keep activations as attributes."""
    for module in root.modules():
        plain = isinstance(module._parameters, dict) and not isinstance(module, jit.ScriptModule)
        if not (plain and is_library_code(type(module))):
            return None
    return Settled(root)
