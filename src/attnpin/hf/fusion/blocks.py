"""Gated MLPs and residual layers, whose own code only calls their children.

Each form here is written once, with a fused operator in it. It replaces a forward that takes the
same steps on symbols, for some assignment of that forward's names to its parts.
"""

import inspect
from collections.abc import Callable, Iterator
from itertools import permutations
from types import FunctionType
from typing import Any

from torch import Tensor, is_grad_enabled

from attnpin.compat.torch import DisableTorchFunction
from attnpin.hf.fusion.projections import gated_projection
from attnpin.hf.fusion.symbols import proven_steps, steps_of
from attnpin.invariance.leaves import Activate, RMSNorm, lone_leaf
from attnpin.ops.activations import gated
from attnpin.ops.devices import FLOATS

Method = Callable[..., Any]


def _gated_by(activation: Any, gate: Any, up: Any) -> Any:
    with DisableTorchFunction():
        plain = type(gate) is type(up) is Tensor and gate.dtype == up.dtype in FLOATS
        if plain and gate.shape == up.shape and (leaf := lone_leaf(activation, Activate)):
            return gated(gate, up, leaf.kind)
    return activation(gate) * up


def _added_and_normed(norm: Any, first: Any, second: Any) -> Any:
    with DisableTorchFunction():
        plain = type(first) is type(second) is Tensor and first.device == second.device
        plain = plain and first.dtype in FLOATS and second.dtype in FLOATS
        if plain and first.shape == second.shape and (leaf := lone_leaf(norm, RMSNorm)):
            return leaf.compute(first, second)
    total = first + second
    return total, norm(total)


def _gated_mlp(written: Method, down: str, activation: str, gate: str, up: str) -> Method:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return written(self, *args, **kwargs)
        act, gates, ups = getattr(self, activation), getattr(self, gate), getattr(self, up)
        hidden = None if is_grad_enabled() else gated_projection(act, gates, ups, *args)
        if hidden is None:
            hidden = _gated_by(act, gates(*args), ups(*args))
        return getattr(self, down)(hidden)

    return forward


def _merged_mlp(written: Method, both: str, activation: str, down: str) -> Method:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return written(self, *args, **kwargs)
        halves = getattr(self, both)(*args).chunk(2, dim=-1)
        return getattr(self, down)(_gated_by(getattr(self, activation), *halves))

    return forward


def _gate_of_halves(written: Method, activation: str) -> Method:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return written(self, *args, **kwargs)
        return _gated_by(getattr(self, activation), *args[0].chunk(2, dim=-1))

    return forward


def _residual_layer(
    written: Method, first_norm: str, attention: str, second_norm: str, mlp: str
) -> Method:
    _, hidden, *others = inspect.signature(written).parameters.values()
    input_name = hidden.name
    named = [each for each in others if each.kind != each.VAR_KEYWORD]
    defaults = {each.name: each.default for each in named if each.default is not each.empty}
    required = {each.name for each in named} - defaults.keys()
    steps = "".join(proven_steps(written, _keywords(written)) or ())  # type: ignore[arg-type]
    unused = [each.name for each in named if f"<{each.name}>" not in steps]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or input_name in kwargs or not required <= kwargs.keys():
            return written(self, *args, **kwargs)
        passed = defaults | kwargs
        for name in unused:
            del passed[name]
        x, _ = getattr(self, attention)(hidden_states=getattr(self, first_norm)(*args), **passed)
        x, normed = _added_and_normed(getattr(self, second_norm), *args, x)
        return x + getattr(self, mlp)(normed)

    return forward


# Each with the number of children that it calls, and the methods of tensors.
_OF_ONE_INPUT = (
    (_gated_mlp, 4, ()),
    (_merged_mlp, 3, ("chunk",)),
    (_gate_of_halves, 1, ("chunk",)),
)
_OF_ANY_KEYWORDS = ((_residual_layer, 4, ()),)


def fused(written: FunctionType) -> Method | None:
    keywords = _keywords(written)
    if (steps := proven_steps(written, keywords)) is not None:
        for candidate in _candidates(written):
            if steps_of(candidate, keywords) == steps:
                return candidate
    return None


def _candidates(written: FunctionType) -> Iterator[Method]:
    """Only forms that take the trial's call: one that passed it on to `written` would agree."""
    code = written.__code__
    forms: Any = () if _keywords(written) else _OF_ONE_INPUT
    if _keywords(written) and code.co_flags & inspect.CO_VARKEYWORDS:
        forms = _OF_ANY_KEYWORDS
    for form, count, methods in forms:
        if len(children := [name for name in code.co_names if name not in methods]) == count:
            yield from (form(written, *parts) for parts in permutations(children))


def _keywords(written: Method) -> tuple[str, ...]:
    """Every parameter after the input. The name of `**kwargs` stands for any that it may hold."""
    return tuple(inspect.signature(written).parameters)[2:]
