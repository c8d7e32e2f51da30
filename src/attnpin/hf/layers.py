"""Kinds of layer in transformers that need more than the guard, each known by its own code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.transformers import INTERPOLATORS, names_used
from attnpin.invariance import replacements
from attnpin.invariance.forwards import Forward, Guard
from attnpin.invariance.mode import Allowing
from attnpin.ops import products
from attnpin.ops.opaque import elementwise


def _sum_anywhere(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    if not isinstance(dim, int):
        return None
    total = replacements.total(input.movedim(dim, -1), -1)
    return total.unsqueeze(dim) if keepdim and total is not None else total


def _eager_linspace(*args: Any, **kwargs: Any) -> Tensor | None:
    return None if torch.compiler.is_compiling() else torch.linspace(*args, **kwargs)


# No sum here runs over a row's tokens, or over more than one image.
_ALLOWANCES: dict[str, dict[str, Callable[..., Any]]] = {
    # It scores keys, and moves them past padding by adding each to zero. Ties go to the earlier
    # key, as `topk` has it under any pin.
    "indexer": {"matmul": products.matmul, "scatter_add_": Tensor.scatter_add_},
    # A mean over each block of an image's patches, to which the padding after them adds zeros.
    "pooled patches": {"matmul": products.matmul},
    "every expert": {"sum": _sum_anywhere},
    "interpolated positions": {"sum": _sum_anywhere, "linspace": _eager_linspace},
}
_BY_NAME = {"Llama4TextMoe.forward": "every expert", "Gemma4VisionPooler.forward": "pooled patches"}


class Allowance(Guard):
    """Lets one module's code use operators that could mix tokens anywhere else."""

    kind: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.watch(self._allowing, args, kwargs)

    def _allowing(self, *args: Any, **kwargs: Any) -> Any:
        return allowing(self.kind, self.original, args, kwargs)


class Temperature(Guard):
    """Llama 4 scales queries by their slots, padding and other documents included. So its own
    scaling is turned off, and the attention function scales by `ranks_BS` instead."""

    module: Any

    def take_over(self) -> None:
        self.module.attn_temperature_tuning = False

    def hand_back(self) -> None:
        self.module.attn_temperature_tuning = True

    def scaled(self, q_BSHD: Tensor, ranks_BS: Tensor) -> Tensor:
        if self.module.attn_temperature_tuning:
            raise ValueError(
                f"attn_temperature_tuning of {self.label} was set while the model was pinned. "
                "Call attnpin.unpin(model) before changing it."
            )
        steps_BS = elementwise("div", ranks_BS.float() + 1.0, self.module.floor_scale).floor()
        scales_BS = elementwise("log1p", steps_BS) * self.module.attn_scale + 1.0
        return (q_BSHD * scales_BS[..., None, None].to(q_BSHD.device)).to(q_BSHD.dtype)


class PlainTemperature(Temperature):
    """The same under a pin that is not invariant."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)


def allowing(kind: str | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if kind is None:
        return function(*args, **kwargs)
    with Allowing(_ALLOWANCES[kind]):
        return function(*args, **kwargs)


def allowance_for(module: nn.Module) -> str | None:
    forward = type(module).forward
    if not forward.__module__.startswith("transformers."):
        return None
    if is_indexer(module):
        return "indexer"
    if INTERPOLATORS & names_used(forward):
        return "interpolated positions"
    return _BY_NAME.get(forward.__qualname__)


def is_indexer(module: nn.Module) -> bool:
    """Whether it picks each query's keys one by one, as DeepSeek-V3.2's does."""
    return {"prepare_indexer_keys", "select_indexer_tokens"} <= names_used(type(module).forward)


def forward_for(module: nn.Module, name: str, invariant: bool) -> Forward | None:
    settings = vars(module)
    if settings.get("attn_temperature_tuning") and not settings.get("use_rope", True):
        return (Temperature if invariant else PlainTemperature)(module, name)
    kind = allowance_for(module) if invariant else None
    if kind is None:
        return None
    forward = Allowance(module, name)
    forward.kind = kind
    return forward
