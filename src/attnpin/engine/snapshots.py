"""All that a recorded step has taken for granted, apart from the weights' values."""

from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from attnpin.invariance.trust import Snapshot, own_settings


class DeepSnapshot(Snapshot):
    """Also what is changed in place, as adapters' scales and configs are, and where weights lie.

    It holds no weight, so that a model that has moved frees its memory.
    """

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        found: dict[int, Any] = {}
        for module in root.modules():
            for name, value in own_settings(module).items():
                _collect(getattr(value, "__dict__", None) if name == "config" else value, found)
        self.watch(found.values())
        self.held: list[Any] = [x for m in root.modules() for x in (m._parameters, m._buffers) if x]
        self.places = self._places()

    def holds(self) -> bool:
        return super().holds() and self._places() == self.places

    def _places(self) -> list[Any]:
        every = chain.from_iterable(map(dict.values, self.held))
        tensors: list[Any] = [x for x in every if x is not None]
        addresses = list(map(Tensor.data_ptr, tensors))
        sharded = () if all(addresses) else (x for x in tensors if hasattr(x, "to_local"))
        addresses += (x.to_local().data_ptr() for x in sharded)
        return [addresses, list(map(attrgetter("dtype"), tensors))]


def _collect(value: Any, found: dict[int, Any]) -> None:
    if type(value) in (dict, list, set) and id(value) not in found:
        found[id(value)] = value
        for inner in value.values() if isinstance(value, dict) else value:
            _collect(inner, found)
