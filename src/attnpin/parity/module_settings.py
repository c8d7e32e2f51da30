"""The settings of a model that has no config."""

import dataclasses
import re
from typing import Any

from torch import nn

from attnpin.distributed.wrappers import plain_name, unwrap
from attnpin.records import settings

# What a module of the user's may keep beside its settings, and differs from rank to rank.
_STATE = re.compile(r"(.*_)?(rank|device|seed|steps?|calls|count(er)?|cached?)(_.*)?")


def from_modules(model: nn.Module) -> dict[str, Any]:
    """The numbers that its modules hold, themselves or in a dataclass."""
    found = {}
    for name, module in unwrap(model).named_modules():
        held = dict(vars(module))
        for key, value in vars(module).items():
            if dataclasses.is_dataclass(value) and not key.startswith("_"):
                fields = dataclasses.fields(value)
                held |= {f"{key}.{field.name}": getattr(value, field.name) for field in fields}
        for key, value in held.items():
            last = key.rpartition(".")[2]
            counts = not (settings.HARMLESS.fullmatch(last) or _STATE.fullmatch(last))
            if counts and isinstance(value, (int, float)):
                found[plain_name(f"{name}.{key}")] = settings.plain(value)
    return found
