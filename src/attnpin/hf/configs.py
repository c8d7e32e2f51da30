"""A pinned model gets configs of its own, since other models may share the ones it came with."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

# The public properties would also overwrite every sub-config's value.
_ATTENTION = "_attn_implementation_internal"
_EXPERTS = "_experts_implementation_internal"


class PrivateConfigs:
    def __init__(self, root: nn.Module, attention: str, experts: str | None) -> None:
        shared = {id(config): config for _, _, config in _holders(root)}
        for config in list(shared.values()):
            shared.update({id(sub): sub for sub in _sub_configs(config)})
        originals = list(shared.values())
        # Copied together, so that sub-configs stay the same objects as their modules' configs.
        self.pairs = list(zip(originals, copy.deepcopy(originals), strict=True))
        self.before = [{key: vars(c).get(key) for key in (_ATTENTION, _EXPERTS)} for c in originals]
        for _, private in self.pairs:
            setattr(private, _ATTENTION, attention)
            if experts is not None:
                setattr(private, _EXPERTS, experts)

    def install(self, root: nn.Module) -> None:
        _swap(root, {id(original): private for original, private in self.pairs})

    def remove(self, root: nn.Module) -> None:
        """Hand the originals back, unless that would lose an edit made while pinned."""
        for (_, private), before in zip(self.pairs, self.before, strict=True):
            for key, value in before.items():
                if str(vars(private).get(key)).startswith("attnpin"):
                    setattr(private, key, value)
        if all(vars(original) == vars(private) for original, private in self.pairs):
            _swap(root, {id(private): original for original, private in self.pairs})


def _holders(root: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    return [
        (module, key, value)
        for module in root.modules()
        for key, value in vars(module).items()
        if isinstance(value, PreTrainedConfig)
    ]


def _sub_configs(config: Any) -> list[Any]:
    direct = [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]
    return direct + [deeper for sub in direct for deeper in _sub_configs(sub)]


def _swap(root: nn.Module, replacements: dict[int, Any]) -> None:
    for module, key, config in _holders(root):
        vars(module)[key] = replacements.get(id(config), config)
