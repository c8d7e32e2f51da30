"""What the recurrent operators share: how slots divide into sequences, and pools of states.

The shape legend is that of `attnpin.kernels.recurrent`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnpin.compat.torch import assert_async, dispatch_modes_open, is_jit_tracing
from attnpin.kernels.graphs import only_capture_watches
from attnpin.kernels.recurrent import Division
from attnpin.ops import devices

_INDICES = (torch.int32, torch.int64)
# The part of an operator's schema that `divide` fills.
DIVISION_SCHEMA = "Tensor? mask, Tensor? seq_idx, Tensor? cu_seqlens"


class StatePool(NamedTuple):
    """States that a call reads and then overwrites, as an inference engine keeps them."""

    states: Tensor
    slots: Tensor | None = None  # [N], each sequence's own place in `states`; None for in order
    resumes: Tensor | None = None  # [N], false to start a sequence from zeros; None for all true


State = Tensor | StatePool | None
# Takes the first states and whether to give the last. Gives the output and those.
Operator = Callable[[Tensor | None, bool], tuple[Tensor, Tensor]]


def check_shape(name: str, x: Tensor, like: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} is {tuple(x.shape)}, but must be {shape}: {meaning}.")
    if x.device != like.device:
        raise ValueError(f"{name} is on {x.device} and the input on {like.device}. Move {name}.")


def _check_kind(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    devices.check_tensor(name, x)
    if x.dtype not in dtypes:
        raise TypeError(f"{name} is {x.dtype}. Convert it to {dtypes[0]}.")


def divide(
    x: Tensor, mask: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None
) -> Division:
    for name, given, dtypes in (("mask", mask, (torch.bool,)), ("seq_idx", seq_idx, _INDICES)):
        if given is not None:
            _check_kind(name, given, dtypes)
            check_shape(name, given, x, tuple(x.shape[:2]), "[batch, tokens]")
    if cu_seqlens is not None:
        _check_kind("cu_seqlens", cu_seqlens, _INDICES)
        check_shape("cu_seqlens", cu_seqlens, x, (max(cu_seqlens.numel(), 1),), "[sequences + 1]")
        if x.shape[0] != 1:
            raise ValueError(
                f"cu_seqlens divides one row, but the batch has {x.shape[0]}. Lay the sequences "
                "end to end as [1, tokens, ...], or pass seq_idx."
            )
    return Division(mask, seq_idx, cu_seqlens)


def states_in(state: State) -> Tensor | None:
    states = state.states if isinstance(state, StatePool) else state
    if states is not None:
        devices.check_float("state", states)
    return states


def check_state(
    state: State, x: Tensor, division: Division, each: tuple[int, ...], meaning: str
) -> None:
    states, count = states_in(state), division.sequences(x)
    if states is None:
        return
    if isinstance(state, StatePool):
        for name, given, dtypes in (
            ("slots", state.slots, _INDICES),
            ("resumes", state.resumes, (torch.bool,)),
        ):
            if given is not None:
                _check_kind(name, given, dtypes)
                check_shape(name, given, x, (count,), "one for each sequence")
        if state.slots is not None and states.ndim > 0:
            count = states.shape[0]
    check_shape("state", states, x, (count, *each), meaning)


def transposed(state: State) -> State:
    """With the last two dimensions swapped."""
    if isinstance(state, StatePool):
        return StatePool(state.states.mT, state.slots, state.resumes)
    return None if state is None else state.mT


def carry(
    operator: Operator,
    in_place: Callable[[Tensor, Division], Tensor],
    inputs: tuple[Tensor | None, ...],
    division: Division,
    state: State,
    return_state: bool,
) -> tuple[Tensor, Tensor]:
    """The output and, if asked for, the last states.

    `in_place` is the operator's kernel alone. It saves copying a pool's states out and in again,
    which would be most of the cost of a decoding step.
    """
    if not isinstance(state, StatePool):
        return operator(state, return_state)
    if return_state:
        raise ValueError("a StatePool is updated in place, so leave return_state out.")
    states, slots_N, resumes_N = state
    if division.seq_idx_BS is None and _is_plain_call((*inputs, states)) and states.stride(-1) == 1:
        out = in_place(states, Division(*division[:3], slots_N, resumes_N))
        torch.autograd.graph.increment_version(states)
        return out, states
    if slots_N is None:
        out, final = operator(_resumed(states.clone(), resumes_N), True)
        return out, states.copy_(final)
    if slots_N.shape[0] == 0 or inputs[0] is None or inputs[0].shape[1] == 0:
        return operator(None, False)[0], states
    return _through_copies(operator, state, slots_N.long(), division.cu_seqlens), states


def _through_copies(
    operator: Operator, pool: StatePool, slots_N: Tensor, cu_seqlens: Tensor | None
) -> Tensor:
    """An empty sequence's slot means nothing, but leaving it out would make a shape depend on
    values. So it repeats the longest sequence's write, or if all are empty, rewrites slot 0."""
    own_N = torch.arange(slots_N.shape[0], device=slots_N.device)
    lengths_N = torch.ones_like(own_N) if cu_seqlens is None else cu_seqlens.diff()
    source_N = torch.where(lengths_N > 0, own_N, lengths_N.argmax())
    slots_N = torch.where(lengths_N.any(), slots_N[source_N], 0)
    ordered_N, order_N = slots_N.sort()
    shared = (ordered_N.diff() == 0) & (source_N[order_N].diff() != 0)
    assert_async(~shared.any(), "attnpin: each sequence needs a slot of its own in the pool")
    held = pool.states.index_select(0, slots_N)
    out, final = operator(_resumed(held, pool.resumes), True)
    if cu_seqlens is not None:
        repeated = torch.where(lengths_N.any(), final.index_select(0, source_N), held).detach()
        final = torch.where(_for_each(lengths_N > 0, final), final, repeated)
    pool.states[slots_N] = final
    return out


def _is_plain_call(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether neither autograd nor a tracer needs to see it."""
    if torch.compiler.is_compiling() or is_jit_tracing():
        return False
    if dispatch_modes_open() and not only_capture_watches():
        return False
    given = [x for x in tensors if x is not None]
    if torch.is_grad_enabled() and any(x.requires_grad for x in given):
        return False
    return all(type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta for x in given)


def _for_each(flags_N: Tensor, states: Tensor) -> Tensor:
    return flags_N.view(-1, *[1] * (states.ndim - 1))


def _resumed(states: Tensor, resumes_N: Tensor | None) -> Tensor:
    return states if resumes_N is None else torch.where(_for_each(resumes_N, states), states, 0)
