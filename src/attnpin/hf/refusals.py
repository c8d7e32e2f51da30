"""What can't be pinned, or can't be invariant, and can be told by looking at a model."""

import inspect
from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from attnpin.compat import transformers as internals
from attnpin.compat.torch import assert_async
from attnpin.invariance.refusals import WITHOUT_GUARANTEE, describe
from attnpin.invariance.weights import SPLIT
from attnpin.records.errors import BackendError, InvarianceError


def require(condition: Tensor, error: type[Exception], message: str) -> None:
    """Raise unless `condition` holds. A traced one is checked when the graph runs."""
    if is_tracing(condition):
        assert_async(condition, message)
    elif not condition:
        raise error(message)


def check_attention(modules: list[tuple[str, nn.Module]], invariant: bool) -> None:
    """Every attention layer must take its function from transformers' registry."""
    error = InvarianceError if invariant else BackendError
    layers = [(name, module) for name, module in modules if _is_attention(module)]
    for name, module in layers:
        innermost = not any(map(_is_attention, list(module.modules())[1:]))
        if innermost and not uses_registry(module) and type(module) is not nn.MultiheadAttention:
            raise error(
                f"{describe(name, module)} computes attention itself, without transformers' "
                "AttentionInterface, so a pin would not reach it. Have it look up its function in "
                "ALL_ATTENTION_FUNCTIONS, or pin only a part of the model that does."
            )
    if not layers:
        raise error(f"{type(modules[0][1]).__name__} has no attention layer to pin.")


def check_settings(name: str, module: nn.Module) -> None:
    """Refuse a setting of transformers' that can't be invariant."""
    internals.check_wrapping(module)
    if internals.is_split_by_transformers(module):
        raise InvarianceError(f"{describe(name, module)} {SPLIT}")
    for kind in internals.rope_types(module):
        if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope"):
            raise InvarianceError(
                f"{describe(name, module)} uses {kind!r} rotary scaling, which changes every "
                "position's angles with the batch's longest sequence. Use a fixed scaling such as "
                f"'yarn' or 'linear', or {WITHOUT_GUARANTEE}."
            )


def check_cache(cache: Any) -> None:
    for layer in getattr(cache, "layers", ()):
        if "Quantized" in type(layer).__name__:
            raise InvarianceError(
                f"The cache has a {type(layer).__name__}, which rounds keys that one pass over "
                "all the tokens would not. Use a dynamic or static cache."
            )


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") or uses_registry(module)


def uses_registry(module: nn.Module) -> bool:
    kind: Any = type(module)
    return _class_uses_registry(kind)


@cache
def _class_uses_registry(kind: Any) -> bool:
    for base in kind.__mro__:
        functions = filter(inspect.isfunction, vars(base).values())
        names = {name for function in functions for name in internals.names_used(function)}
        if "ALL_ATTENTION_FUNCTIONS" in names:
            return True
        if "forward" in vars(base) and "forward" not in names:  # it doesn't hand over to its base
            return False
    return False
