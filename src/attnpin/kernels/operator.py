"""Makes a kernel differentiable and traceable without slowing its plain eager calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnpin.compat.torch import (
    dispatch_modes_open,
    has_dual_level,
    is_jit_tracing,
    is_transforming,
)
from attnpin.kernels.context import context
from attnpin.records.threads import Setting

_LIBRARY = torch.library.Library("attnpin", "FRAGMENT")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The operators whose Python reads no tensor's values, so that its calls of the core can be repeated
# as they are. A recorder runs any other afresh each time.
REPEATABLE = frozenset(
    {"linear", "batched_matmul", "norm", "activation", "row_sum"}
    | {"cpu_attention", "scan", "causal_conv1d"}
)


def _is_observed() -> bool:
    """Whether something records operators, and would miss a direct call."""
    modes = dispatch_modes_open()
    return bool((modes and modes > (context.core is not None)) or is_jit_tracing())


def _is_observed_or_recorded() -> bool:
    return bool(dispatch_modes_open() or is_jit_tracing())


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members: dict[str, Any] = {key: staticmethod(method) for key, method in methods.items()}
    members["generate_vmap_rule"] = True
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)


def _save_nothing(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    pass


def _no_gradient(ctx: Any, *grads: Tensor) -> Any:
    raise RuntimeError(
        "attnpin's kernels have no second derivative here. "
        "For one, use the 'reference' backend and no invariant policy."
    )


def operator(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] = _save_nothing,
    backward: Callable[..., Any] = _no_gradient,
) -> Callable[..., Any]:
    """Define `torch.ops.attnpin.<name>`, and return a function that takes the cheapest way in.

    A custom operator costs tens of microseconds and a decode step makes hundreds of calls, so it
    serves tracing only. `save` and `backward` are as for `torch.library.register_autograd`.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnpin::{name}", fake, lib=_LIBRARY)
    torch.library.register_autograd(f"attnpin::{name}", backward, setup_context=save, lib=_LIBRARY)
    registered = getattr(torch.ops.attnpin, name).default

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = kernel(*inputs)
        save(ctx, inputs, output)
        ctx.kernels = context.kernels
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

    observed = _is_observed if name in REPEATABLE else _is_observed_or_recorded

    def call(*inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return registered(*inputs)
        if is_transforming():
            return transformable.apply(*inputs)
        first = inputs[0]
        if type(first) not in _PLAIN_TYPES or first.is_meta or observed():
            return registered(*inputs)
        if torch.is_grad_enabled():
            for value in inputs:
                if isinstance(value, Tensor) and value.requires_grad:
                    return function.apply(*inputs)
        if has_dual_level():  # refuses a tangent instead of dropping it
            return function.apply(*inputs)
        return kernel(*inputs)

    return call
