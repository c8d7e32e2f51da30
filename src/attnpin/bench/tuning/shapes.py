"""The shapes that a model gives the kernels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn


class Weight(NamedTuple):
    inputs: int
    outputs: int
    outputs_first: bool = True  # in memory, as in `nn.Linear`
    experts: int = 0


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int
    value_width: int


class Shapes(NamedTuple):
    weights: tuple[Weight, ...]
    heads: tuple[Heads, ...]


QWEN3_1_7B = Shapes(
    (
        Weight(2048, 2048),
        Weight(2048, 1024),
        Weight(2048, 6144),
        Weight(6144, 2048),
        Weight(2048, 151936),
    ),
    (Heads(16, 8, 128, 128),),
)


def of_model(model: Any) -> Shapes:
    """Of a transformers model, which may be on the meta device. Each shape is listed once."""
    weights = [weight for module in model.modules() for weight in _weights(module)]
    heads = [_heads(module) for module in model.modules() if _attends(module)]
    return Shapes(tuple(dict.fromkeys(weights)), tuple(dict.fromkeys(heads)))


def _weights(module: Any) -> Iterator[Weight]:
    from transformers.pytorch_utils import Conv1D

    if isinstance(module, nn.Linear):
        yield Weight(module.in_features, module.out_features)
    elif isinstance(module, Conv1D):
        inputs, outputs = module.weight.shape
        yield Weight(inputs, outputs, outputs_first=False)
    elif hasattr(module, "is_transposed"):  # experts
        for stack in module.parameters(recurse=False):
            if stack.ndim == 3:
                count, inputs, outputs = (stack if module.is_transposed else stack.mT).shape
                yield Weight(inputs, outputs, not module.is_transposed, count)
    elif hasattr(module, "top_k") and isinstance(getattr(module, "weight", None), nn.Parameter):
        yield Weight(module.weight.shape[-1], module.weight.shape[0])  # a router


def _head_width(module: Any) -> int:
    names = ("qk_head_dim", "head_dim", "head_size")
    return next(filter(None, (getattr(module, name, 0) for name in names)), 0)


def _attends(module: Any) -> bool:
    return hasattr(module, "is_causal") and hasattr(module, "config") and _head_width(module) > 0


def _heads(module: Any) -> Heads:
    queries = getattr(module, "num_heads", None) or module.config.num_attention_heads
    width = _head_width(module)
    keys = queries // getattr(module, "num_key_value_groups", 1)
    return Heads(queries, keys, width, getattr(module, "v_head_dim", width))
