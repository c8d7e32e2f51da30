"""The names that transformers' users import from here."""

import sys
from types import ModuleType
from typing import Any

from attnpin.hf import configs, entries, state
from attnpin.invariance import forwards, leaves
from attnpin.invariance.compilers import EXACT_OPTIONS
from attnpin.invariance.compiling import compile
from attnpin.pinning import pin, unpin

__all__ = ["EXACT_OPTIONS", "compile", "pin", "unpin"]


class _Discarded:
    def __new__(cls, *fields: Any) -> Any:
        return None


def _keep_for_pickles(name: str, **classes: Any) -> None:
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}")
    vars(module).update(classes)


# Models pickled by release 0.1 name their classes by these paths, beneath this module. Whatever
# those classes have gained since has a default, and is worked out at the first pass.
_keep_for_pickles("configs", PrivateConfigs=configs.PrivateConfigs)
_keep_for_pickles("entries", Entry=entries.ModelEntry)
_keep_for_pickles("inputs", Habits=_Discarded)
_keep_for_pickles("state", Pin=state.ModelPin)
_keep_for_pickles(
    "forwards",
    Forward=forwards.Forward,
    Guard=forwards.Guard,
    _WatchedCheckpoint=forwards._WatchedCheckpoint,
)
_keep_for_pickles("leaves", **{kind.__name__: kind for kind in leaves.Leaf.__subclasses__()})
