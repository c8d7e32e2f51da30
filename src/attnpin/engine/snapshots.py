"""All that a recorded step has taken for granted, apart from the weights' values."""

from typing import Any

from torch import nn

from attnpin.invariance.trust import Snapshot

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class DeepSnapshot(Snapshot):
    """Also what is changed in place, as adapters' scales and configs are, and where weights lie.

    It holds no weight, so that a model that has moved frees its memory.
    """

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        found: dict[int, Any] = {}
        for module in root.modules():
            for name in vars(module).keys() - _OF_EVERY_MODULE:
                value = vars(module)[name]
                _collect(getattr(value, "__dict__", None) if name == "config" else value, found)
        self.tables += found.values()
        self.copies += [table.copy() for table in found.values()]
        self.held = [x for m in root.modules() for x in (m._parameters, m._buffers) if x]
        self.places = self._places()

    def holds(self) -> bool:
        return super().holds() and self._places() == self.places

    def _places(self) -> list[Any]:
        tensors = (x for table in self.held for x in table.values() if x is not None)
        return [(_address(x), x.dtype) for x in tensors]


def _address(x: Any) -> int:
    return x.data_ptr() or (x.to_local().data_ptr() if hasattr(x, "to_local") else 0)


def _collect(value: Any, found: dict[int, Any]) -> None:
    if type(value) in (dict, list, set) and id(value) not in found:
        found[id(value)] = value
        for inner in value.values() if isinstance(value, dict) else value:
            _collect(inner, found)
