"""Send tokens to experts, and add up what comes back.

T tokens, C choices for each, X experts, R = T * C rows of N elements.
"""

from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.operator import no_gradient, operator
from attnpin.kernels.primitives import new_spread_choices
from attnpin.ops import devices

MOST_EXPERTS = 4096  # that `route` takes: a GPU holds one token's in registers


def _allocate_route(logits_TX: Tensor, choices: int, _: bool, dtype: torch.dtype) -> Any:
    return (
        logits_TX.new_empty((logits_TX.shape[0], choices), dtype=dtype),
        logits_TX.new_empty((logits_TX.shape[0], choices), dtype=torch.long),
        logits_TX.new_empty(logits_TX.shape, dtype=torch.float32),
    )


def _save_route(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (logits_TX, _, normalize, _), (_, chosen_TC, chances_TX) = inputs, output
    ctx.settings = normalize, logits_TX.dtype
    ctx.save_for_backward(chances_TX, chosen_TC)
    ctx.mark_non_differentiable(chances_TX)
    ctx.set_materialize_grads(False)


def _route_backward(ctx: Any, grad_TC: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    found = None if grad_TC is None else _route_gradient(*ctx.saved_tensors, grad_TC, *ctx.settings)
    return found, None, None, None


_route_gradient = operator(
    "route_gradient(Tensor chances, Tensor chosen, Tensor grad, bool normalize, ScalarType dtype) "
    "-> Tensor",
    devices,
    lambda chances, *rest: chances.new_empty(chances.shape, dtype=rest[-1]),
)
_route = operator(
    "route(Tensor logits, int choices, bool normalize, ScalarType dtype) "
    "-> (Tensor, Tensor, Tensor)",
    devices,
    _allocate_route,
    _save_route,
    _route_backward,
)


def route(
    logits_TX: Tensor, choices: int, normalize: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The largest of a softmax, scaled to a sum of 1 if `normalize`, and whose they are."""
    experts = logits_TX.shape[1]
    if not 1 <= choices <= experts <= MOST_EXPERTS:
        raise ValueError(
            f"A token can't choose {choices} of {experts} experts. Choose from one to all of "
            f"them, among at most {MOST_EXPERTS}."
        )
    return _route(logits_TX, choices, normalize, dtype)[:2]


# As `Primitives.sort_choices`.
sort_choices = operator(
    "sort_choices(Tensor chosen, SymInt experts) -> (Tensor, Tensor)",
    devices,
    lambda chosen, experts: (
        chosen.new_empty(chosen.shape, dtype=torch.long),
        chosen.new_empty(experts, dtype=torch.int32),
    ),
)


def _save_spread(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x_TN, places_TC, weights_TC, others_RN, _ = inputs
    ctx.dtype, ctx.is_gradient = x_TN.dtype, weights_TC is not None or others_RN is not None
    ctx.save_for_backward(places_TC)
    ctx.set_materialize_grads(False)


def _spread_backward(ctx: Any, grad_RN: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if ctx.is_gradient:
        no_gradient(ctx)
    found = None if grad_RN is None else _combine(grad_RN, *ctx.saved_tensors, None, ctx.dtype)
    return found, None, None, None, None


def _combine_backward(ctx: Any, grad_TN: Tensor) -> tuple[Tensor | None, ...]:
    rows_RN, places_TC, weights_TC = ctx.saved_tensors
    others_RN = rows_RN if ctx.needs_input_grad[2] else None
    drows_RN, dweights_TC = _spread(grad_TN, places_TC, weights_TC, others_RN, rows_RN.dtype)
    return drows_RN, None, None if others_RN is None else dweights_TC, None


_spread = operator(
    "spread_choices(Tensor x, Tensor places, Tensor? weights, Tensor? others, ScalarType dtype) "
    "-> (Tensor, Tensor)",
    devices,
    new_spread_choices,
    _save_spread,
    _spread_backward,
)
_combine = operator(
    "combine_choices(Tensor rows, Tensor places, Tensor? weights, ScalarType dtype) -> Tensor",
    devices,
    lambda rows, places, _, dtype: rows.new_empty((places.shape[0], rows.shape[1]), dtype=dtype),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:3]),
    _combine_backward,
)


def spread(x_TN: Tensor, places_TC: Tensor) -> Tensor:
    """`[R, N]`, with a copy of each token at each of its places. They cover every row once."""
    devices.check_float("the experts' input", x_TN)
    return _spread(x_TN, places_TC, None, None, x_TN.dtype)[0]


def combine(rows_RN: Tensor, places_TC: Tensor, weights_TC: Tensor, dtype: torch.dtype) -> Tensor:
    """`[T, N]`: each token's rows times their weights, added in float32 a choice at a time."""
    devices.check_float("the experts' output", rows_RN)
    devices.check_float("the experts' weights", weights_TC)
    if weights_TC.shape != places_TC.shape:
        weights_TC = weights_TC.expand(places_TC.shape)
    return _combine(rows_RN, places_TC, weights_TC, dtype)
