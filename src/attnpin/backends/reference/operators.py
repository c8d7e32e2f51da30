"""Forward and backward, joined for autograd.

When traced they are custom operators, so that the graph holds no loop over blocks and serves every
length.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnpin.backends.reference.blocks import Problem
from attnpin.backends.reference.gradients import Gradients
from attnpin.backends.reference.inputs import DIFFERENTIABLE, SCHEMA, TENSORS, Inputs
from attnpin.records.tracing import is_traced


def attend(*arguments: Any) -> Any:
    """`out` and `lse`, given the fields of `Inputs`."""
    # A custom operator's first eager call imports Dynamo, which takes seconds.
    return (_forward_op if is_traced(arguments[0]) else _Eager.apply)(*arguments)


def _exact(x: Tensor) -> Any:
    """Backward, or a compiled graph, may run inside the caller's autocast."""
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x = Inputs(*arguments)
    problem = Problem(x)
    q = problem.q_BHQD
    out = q.new_zeros(*q.shape[:3], x.v.shape[-1])
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    if x.sinks is not None:
        lse[:] = x.sinks[:, None]
    with _exact(q):
        for block in problem.blocks():
            weights = block.weights if block.kept is None else block.weights * block.kept
            out[:, :, block.rows] = problem.times(weights, problem.v_BGKE[:, :, block.columns])
            lse[:, :, block.rows] = block.lse
    return problem.tokens_first(out, x.q), lse[0].clone() if problem.packed else lse


def _backward(
    grad_out: Tensor, grad_lse: Tensor, wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    """The gradients that `wanted` marks, in the order of `Inputs`."""
    problem = Problem(Inputs(*arguments))
    gradients = Gradients(problem, grad_out, grad_lse, wanted)
    with _exact(grad_out):
        for block in problem.blocks():
            gradients.add(block)
    totals = zip(gradients.totals(), wanted, strict=True)
    return [total for total, needed in totals if needed and total is not None]


_forward_op = torch.library.custom_op(
    "attnpin::reference", _forward, mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor)"
)
_backward_op = torch.library.custom_op(
    "attnpin::reference_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor grad_out, Tensor grad_lse, bool[] wanted, {SCHEMA}) -> Tensor[]",
)


@_forward_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(lse_shape, dtype=torch.float32)


@_backward_op.register_fake
def _(grad_out: Tensor, grad_lse: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, needed in zip(arguments, wanted, strict=False) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:TENSORS])
    ctx.scalars = inputs[TENSORS:]


def _differentiate(
    backward: Callable[..., list[Tensor]], ctx: Any, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:DIFFERENTIABLE])
    found = iter(backward(grad_out, grad_lse, wanted, *ctx.saved_tensors, *ctx.scalars))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


_forward_op.register_autograd(partial(_differentiate, _backward_op), setup_context=_save)


class _Eager(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(_forward)
    setup_context = staticmethod(_save)
    backward = staticmethod(partial(_differentiate, _backward))
