"""What the recurrent operators share: how slots divide into sequences, and pools of states.

The shape legend is that of `attnpin.kernels.recurrent`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnpin.kernels.recurrent import Division
from attnpin.ops import devices
from attnpin.records.torch_internals import dispatch_modes_open, is_jit_tracing

_INDICES = (torch.int32, torch.int64)
# The part of an operator's schema that `divide` fills.
DIVISION_SCHEMA = "Tensor? mask, Tensor? seq_idx, Tensor? cu_seqlens"


class StatePool(NamedTuple):
    """States that a call reads and then overwrites, as an inference engine keeps them."""

    states: Tensor
    slots: Tensor | None = None  # [N], each sequence's own place in `states`; None for in order
    resumes: Tensor | None = None  # [N], false to start a sequence from zeros; None for all true


State = Tensor | StatePool | None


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
    operator: Callable[[Tensor | None, bool], tuple[Tensor, Tensor]],
    in_place: Callable[[Tensor, Division], Tensor],
    inputs: tuple[Tensor | None, ...],
    division: Division,
    state: State,
    return_state: bool,
) -> tuple[Tensor, Tensor]:
    """The output and, if asked for, the last states.

    `operator` takes the first states and whether to give the last. `in_place` is its kernel alone,
    which saves copying a pool's states out and in again: most of the cost of a decoding step.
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
    # An empty sequence's slot means nothing. Such a one repeats the longest's write instead.
    boundaries, count = division.cu_seqlens, slots_N.shape[0]
    if count == 0 or inputs[0] is None or inputs[0].shape[1] == 0:
        return operator(None, False)[0], states
    source_N = torch.arange(count, device=states.device)
    if boundaries is not None:
        lengths_N = boundaries.diff()
        source_N = torch.where(lengths_N > 0, source_N, lengths_N.argmax())
    slots_N = slots_N.long()[source_N]
    held = states.index_select(0, slots_N)
    out, final = operator(_resumed(held, resumes_N), True)
    if boundaries is not None:
        final = torch.where(boundaries[-1] > 0, final.index_select(0, source_N), held)
    states[slots_N] = final
    return out, states


def _is_plain_call(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether neither autograd nor a tracer needs to see it."""
    if torch.compiler.is_compiling() or dispatch_modes_open() or is_jit_tracing():
        return False
    given = [x for x in tensors if x is not None]
    if torch.is_grad_enabled() and any(x.requires_grad for x in given):
        return False
    return all(type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta for x in given)


def _resumed(states: Tensor, resumes_N: Tensor | None) -> Tensor:
    if resumes_N is None:
        return states
    return torch.where(resumes_N.view(-1, *[1] * (states.ndim - 1)), states, 0)
