"""A pinned model gets configs of its own, since other models may share the ones it came with."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from attnpin.compat import transformers as internals
from attnpin.compat.transformers import ATTENTION_FIELD, EXPERTS_FIELD


class PrivateConfigs:
    def __init__(self, root: nn.Module, attention: str, experts: str | None) -> None:
        shared = {id(config): config for _, _, config in _holders(root)}
        for config in list(shared.values()):
            shared.update({id(sub): sub for sub in _sub_configs(config)})
        originals = list(shared.values())
        # Copied together, so that sub-configs stay the same objects as their modules' configs.
        self.pairs = list(zip(originals, copy.deepcopy(originals), strict=True))
        fields = (ATTENTION_FIELD, EXPERTS_FIELD)
        self.before = [{key: vars(config).get(key) for key in fields} for config in originals]
        for _, private in self.pairs:
            setattr(private, ATTENTION_FIELD, attention)
            if experts is not None:
                setattr(private, EXPERTS_FIELD, experts)
            # Read back as the layers do, and not from where it was written.
            found = internals.attention_name(private), internals.experts_name(private)
            if found[0] != attention or (experts is not None and found[1] != experts):
                raise internals.renamed("where a config keeps its implementations")

    def install(self, root: nn.Module) -> None:
        _swap(root, {id(original): private for original, private in self.pairs})

    @contextmanager
    def eager(self) -> Iterator[None]:
        """transformers' own plain attention and experts, for a while."""
        fields = [(c, key) for _, c in self.pairs for key in (ATTENTION_FIELD, EXPERTS_FIELD)]
        ours = [(c, key, vars(c)[key]) for c, key in fields if _is_ours(vars(c).get(key))]
        for config, key, _ in ours:
            setattr(config, key, "eager")
        try:
            yield
        finally:
            for config, key, name in ours:
                setattr(config, key, name)

    def remove(self, root: nn.Module) -> None:
        """Hand the originals back, unless that would lose an edit made while pinned."""
        for (_, private), before in zip(self.pairs, self.before, strict=True):
            for key, value in before.items():
                if _is_ours(vars(private).get(key)):
                    setattr(private, key, value)
        if all(vars(original) == vars(private) for original, private in self.pairs):
            _swap(root, {id(private): original for original, private in self.pairs})


def _is_ours(name: Any) -> bool:
    return str(name).startswith("attnpin")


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
