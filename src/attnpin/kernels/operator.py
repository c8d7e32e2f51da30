"""Makes a kernel differentiable and traceable without slowing its plain eager calls."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnpin.compat.torch import (
    dispatch_modes_open,
    dual_level,
    is_jit_tracing,
    is_transforming,
)
from attnpin.kernels.context import context
from attnpin.kernels.primitives import Primitives
from attnpin.records.threads import Setting

_LIBRARY = torch.library.Library("attnpin", "FRAGMENT")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The operators whose Python reads no tensor's values, so that its calls of the core can be repeated
# as they are. A recorder runs any other afresh each time.
REPEATABLE = frozenset(
    {"linear", "batched_matmul", "norm", "activation", "row_sum"}
    | {"added_norm", "gated", "rotate", "softmax", "route"}
    | {"linears", "gated_linear", "store"}
    | {"sort_choices", "spread_choices", "combine_choices"}
    | {"cpu_attention", "scan", "causal_conv1d"}
)


class Devices(Protocol):
    def primitives(self, x: Tensor) -> Primitives: ...


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members: dict[str, Any] = {key: staticmethod(method) for key, method in methods.items()}
    members["generate_vmap_rule"] = True
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)


def _save_nothing(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    pass


def no_gradient(ctx: Any, *grads: Tensor) -> Any:
    raise RuntimeError(
        "attnpin's kernels have no second derivative here. "
        "For one, use the 'reference' backend and no invariant policy."
    )


def operator(
    schema: str,
    source: Callable[..., Any] | Devices,
    fake: Callable[..., Any],
    save: Callable[..., None] = _save_nothing,
    backward: Any = no_gradient,
) -> Callable[..., Any]:
    """Define `torch.ops.attnpin.<name>`, and return a function that takes the cheapest way in.

    A custom operator costs tens of microseconds and a decode step makes hundreds of calls, so it
    serves tracing only. `save` and `backward` are as for `torch.library.register_autograd`.
    `source` is the kernel, or else finds the primitive of this name for the first input.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    devices: Any = None if callable(source) else source

    def primitive(*inputs: Any) -> Any:
        return getattr(devices.primitives(inputs[0]), name)(*inputs)

    kernel = source if callable(source) else primitive
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnpin::{name}", fake, lib=_LIBRARY)
    if backward is not None:  # one that writes in place can have none
        torch.library.register_autograd(
            f"attnpin::{name}", backward, setup_context=save, lib=_LIBRARY
        )
    registered = getattr(torch.ops.attnpin, name).default

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = kernel(*inputs)
        save(ctx, inputs, output)
        ctx.kernels, ctx.rows = context.kernels, context.rows
        return output

    def backward_on_same_kernels(ctx: Any, *grads: Tensor) -> Any:
        if ctx.kernels is None:
            return backward(ctx, *grads)
        with Setting(context, kernels=ctx.kernels):
            return backward(ctx, *grads)

    function = _function(name, forward=forward, backward=backward_on_same_kernels)
    # torch.func needs this form, which binds its arguments anew, slowly, on every call.
    transformable = _function(
        name, forward=lambda *inputs: registered(*inputs), setup_context=save, backward=backward
    )

    is_repeatable = name in REPEATABLE

    def call(*inputs: Any) -> Any:
        if is_dynamo_compiling():  # any other tracer opens a dispatch mode
            return registered(*inputs)
        if is_transforming():
            return transformable.apply(*inputs)
        first, observers = inputs[0], dispatch_modes_open()  # which would miss a direct call
        if observers and is_repeatable and context.core is not None:
            observers -= 1
        if type(first) not in _PLAIN_TYPES or first.is_meta or observers or is_jit_tracing():
            return registered(*inputs)
        if torch.is_grad_enabled():
            for value in inputs:
                if isinstance(value, Tensor) and value.requires_grad:
                    return function.apply(*inputs)
        if dual_level() >= 0:  # refuses a tangent instead of dropping it
            return function.apply(*inputs)
        return (kernel if devices is None else getattr(devices.primitives(first), name))(*inputs)

    return call
