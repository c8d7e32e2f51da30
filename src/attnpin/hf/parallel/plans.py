"""What is to be done to a model, worked out in full before anything is."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from attnpin.distributed.groups import Sizes
from attnpin.distributed.hooks import Call, Steps
from attnpin.distributed.weights import Part, Parts


class Plan:
    def __init__(self, root: Any) -> None:
        self.config = root.config.get_text_config()
        self.parts: Parts = {}
        self.steps: list[tuple[nn.Module, Callable[[Call], Steps]]] = []
        self.settings: list[tuple[nn.Module, str, Any]] = []  # such as counts, now one rank's
        self.heads: dict[nn.Module, int] = {}  # on one rank, for attention layers that are split

    def add(self, module: nn.Module, steps: Callable[[Call], Steps]) -> None:
        self.steps.append((module, steps))

    def split(self, weight: Any, dim: int, over: tuple[str, ...], sizes: Sizes, rank: int) -> None:
        self.parts[weight] = Part(over, dim, sum(sizes[:rank]), sizes[rank])


def decoder_layers(root: Any) -> tuple[Any, list[nn.Module]]:
    """The text decoder, and its layers if they lie in one list."""
    outer = root.get_decoder()
    lists = [
        (module, child)
        for module in outer.modules()
        for child in module.children()
        if isinstance(child, nn.ModuleList) and any(map(is_layer, child.modules()))
    ]
    if len(lists) != 1:
        return outer, []
    return lists[0][0], list(_outermost_layers(lists[0][1]))


def _outermost_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if is_layer(child) else _outermost_layers(child)


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def is_attention(module: nn.Module) -> bool:
    """Whether it is an attention layer, and not merely something that holds one."""
    named = [m for m in module.modules() if type(m).__name__.endswith(("Attention", "MLA"))]
    return named == [module]
