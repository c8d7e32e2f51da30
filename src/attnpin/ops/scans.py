"""The gated delta rule and Mamba-2's scan: two settings of one recurrence.

The shape legend is that of `attnpin.kernels.recurrent`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.kernels.recurrent import Division, Scan, Scans, record_width, takes_chunks
from attnpin.ops import devices, sequences, sums
from attnpin.ops.activations import activation
from attnpin.ops.products import column_sum, for_each_token
from attnpin.ops.reductions import row_sum
from attnpin.ops.sequences import DIVISION_SCHEMA, State, check_shape

# A state of this many rows and columns still fits a processor's cache, or a GPU's registers.
_WIDEST = 512
_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? skip, Tensor? initial"
_INPUTS = f"{_TENSORS}, {DIVISION_SCHEMA}, float scale, bool normalize, bool delta, bool chunked"


class AsPinned(NamedTuple):
    """Given as `state`, asks for a pinned model's arithmetic: chunks, where the device takes them.

    States are then records, of the shape that `record_shape` gives. The public states can't hold
    an open chunk, so without this every call is the recurrence, even one that has no state.
    """

    state: State


def record_shape(device_type: str, heads: int, K: int, V: int) -> tuple[int, int] | None:
    """That of one sequence, or None if a pinned model runs the recurrence here too."""
    return (heads, record_width(K, V)) if takes_chunks(device_type, K, V) else None


def _kernels(x: Tensor, chunked: bool) -> Scans:
    kernels = devices.recurrences(x)
    return kernels.chunked if chunked else kernels


class _Inputs(NamedTuple):
    """The operators' flat inputs, by name."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    skip: Tensor | None
    initial: Tensor | None
    mask: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    normalize: bool
    delta: bool
    chunked: bool
    with_final: bool = False

    @property
    def call(self) -> Scan:
        initial = None if self.initial is None else self.initial.contiguous()
        tensors = self.q, self.k, self.v, self.g, self.beta, self.skip, initial
        return Scan(*tensors, self.scale, self.normalize, self.delta)

    @property
    def division(self) -> Division:
        return Division(self.mask, self.seq_idx, self.cu_seqlens)

    def new_final(self) -> Tensor:
        """An operator can't return None, so what isn't wanted is an empty vector."""
        K, (H, V) = self.k.shape[3], self.v.shape[2:]
        each = (record_width(K, V),) if self.chunked else (K, V)
        shape = (self.division.sequences(self.v), H, *each)
        return self.g.new_empty(shape if self.with_final else 0)


def _forward(*flat: Any) -> tuple[Tensor, Tensor]:
    given = _Inputs(*flat)
    final = given.new_final()
    kernels = _kernels(final, given.chunked)
    return kernels.scan(given.call, given.division, final if given.with_final else None), final


def _allocate(*flat: Any) -> tuple[Tensor, Tensor]:
    given = _Inputs(*flat)
    return given.v.new_empty(given.v.shape), given.new_final()


def _sum_parts(parts: Tensor, like: Tensor) -> Tensor:
    total, *others = parts.unbind(3)
    for other in others:
        total = total + other
    return total.to(like.dtype)


def _gradients(dout: Tensor, dfinal: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    given = _Inputs(*flat)
    kernels = _kernels(dout, given.chunked)
    dq, dk, *others, dinitial = kernels.scan_gradients(given.call, given.division, dout, dfinal)
    dinitial = given.g.new_empty(0) if dinitial is None else dinitial
    return _sum_parts(dq, given.q), _sum_parts(dk, given.k), *others, dinitial


def _allocate_gradients(dout: Tensor, dfinal: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    given = _Inputs(*flat)
    dinitial = given.g.new_empty(0 if given.initial is None else given.initial.shape)
    tensors = given.q, given.k, given.v, given.g, given.beta
    return (*(x.new_empty(x.shape) for x in tensors), dinitial)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, scale, normalize, delta, chunked, ctx.with_final = inputs
    ctx.save_for_backward(*tensors)
    ctx.settings = scale, normalize, delta, chunked
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
    flat = (*ctx.saved_tensors, *ctx.settings)
    given, needed = _Inputs(*flat), _Inputs(*ctx.needs_input_grad)
    dout = torch.zeros_like(given.v) if dout is None else dout
    *gradients, dinitial = _scan_backward(dout, dfinal if ctx.with_final else None, *flat)
    dskip = None
    if given.skip is not None and needed.skip:
        shares_BSH = given.division.without_padding(row_sum(dout.float() * given.v.float()))
        if target := sums.for_rows(ctx, 5, shares_BSH.shape[:2]):
            target.add_rows(shares_BSH)
        else:
            dskip = column_sum(shares_BSH)
    return *gradients, dskip, None if given.initial is None else dinitial, *(None,) * 8


_scan = operator(
    f"scan({_INPUTS}, bool with_final) -> (Tensor, Tensor)",
    _forward,
    _allocate,
    _save,
    _backward,
)
_scan_backward = operator(
    f"scan_backward(Tensor dout, Tensor? dfinal, {_INPUTS}) -> ({', '.join(['Tensor'] * 6)})",
    _gradients,
    _allocate_gradients,
)


def _check_heads(named: dict[str, Tensor]) -> None:
    """`named` holds the queries, keys and values, under the caller's names for them."""
    for name, x in named.items():
        devices.check_float(name, x)
        if x.ndim != 4 or x.shape[2] == 0 or not 1 <= x.shape[3] <= _WIDEST:
            raise ValueError(
                f"{name} is {tuple(x.shape)}. Pass [batch, tokens, heads, dim], with at least one "
                f"head and a dim from 1 to {_WIDEST}."
            )
    (q_name, q), (k_name, k), (v_name, v) = named.items()
    check_shape(k_name, k, v, (*v.shape[:2], *k.shape[2:]), f"it has {v_name}'s batch and tokens")
    check_shape(q_name, q, v, tuple(k.shape), f"the shape of {k_name}")
    if v.shape[2] % k.shape[2]:
        raise ValueError(
            f"{v_name} has {v.shape[2]} heads and {k_name} has {k.shape[2]}, so they can't be "
            "grouped evenly. Inputs are [batch, tokens, heads, dim]."
        )


def _per_head(name: str, x: Tensor, v: Tensor) -> Tensor:
    devices.check_float(name, x)
    check_shape(name, x, v, tuple(v.shape[:3]), "[batch, tokens, heads]")
    return x.float()


def _parameter(name: str, x: Tensor, v: Tensor) -> Tensor:
    devices.check_float(name, x)
    check_shape(name, x, v, (v.shape[2],), "one value for each head")
    return x.float()


def _check_state(
    state: State | AsPinned, v: Tensor, division: Division, K: int, one_decay: bool, by_rows: bool
) -> tuple[State, bool]:
    """Gives it bare, and whether the call goes in chunks."""
    (H, V), record = v.shape[2:], None
    if isinstance(state, AsPinned):
        state, record = state.state, record_shape(v.device.type, H, K, V) if one_decay else None
    states = sequences.states_in(state)
    if states is not None and states.dtype != torch.float32:
        raise TypeError(
            f"state is {states.dtype}, which would round it between calls but not within one. "
            "Keep it in float32."
        )
    if record is None:
        each, names = ((H, K, V), "K, V") if by_rows else ((H, V, K), "dim, state size")
        sequences.check_state(state, v, division, each, f"[sequences, heads, {names}]")
        return state, False
    if states is not None and states.ndim == 4:
        raise ValueError(
            f"This recurrent state is {tuple(states.shape)}, as an unpinned model or a CPU leaves "
            f"it. On {v.device.type} a pinned model takes its tokens in chunks, and needs the open "
            "chunk's too to keep the bits of training. Start from an empty cache."
        )
    sequences.check_state(state, v, division, record, "[sequences, heads, a record]")
    return state, True


def _run(
    tensors: tuple[Any, ...],
    settings: tuple[float, bool, bool],
    chunked: bool,
    division: Division,
    state: State,
    return_state: bool,
) -> tuple[Tensor, Tensor]:
    def in_place(states: Tensor, pooled: Division) -> Tensor:
        call = Scan._make((*tensors, states, *settings))
        return _kernels(states, chunked).scan(call, pooled, states)

    def functional(initial: Tensor | None, with_final: bool) -> tuple[Tensor, Tensor]:
        return _scan(*tensors, initial, *division[:3], *settings, chunked, with_final)

    return sequences.carry(functional, in_place, tensors, division, state, return_state)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state: State = None,
    return_state: bool = False,
) -> Any:
    """For each token: `S *= exp(g)`, `S += outer(k, beta * (v - k @ S))`, `out = scale * q @ S`.

    Args:
        q, k: `[batch, tokens, key heads, K]`. Neighbouring value heads share a key head.
        v: `[batch, tokens, heads, V]`. The output has its shape and dtype.
        g: the decay's logarithm, `[batch, tokens, heads]` or `[batch, tokens, heads, K]`.
        beta: `[batch, tokens, heads]`.
        scale: `K ** -0.5` by default.
        normalize_qk: first divide q and k by `sqrt(sum of squares + 1e-6)`.
        mask: boolean `[batch, tokens]`. False slots act as if removed, and give zeros.
        seq_idx: integer `[batch, tokens]`. The state starts again from zeros where it changes.
        cu_seqlens: the boundaries of the sequences in a batch of one. Otherwise each row is one.
        state: float32 `[sequences, heads, K, V]` to start from, or a `StatePool` of those.
        return_state: return `(out, each sequence's last state)`.
    """
    _check_heads({"q": q, "k": k, "v": v})
    devices.check_float("g", g)
    if g.ndim == 4:
        check_shape("g", g, v, (*v.shape[:3], k.shape[3]), "[batch, tokens, heads, K]")
    division = sequences.divide(v, mask, seq_idx, cu_seqlens)
    state, chunked = _check_state(state, v, division, k.shape[3], g.ndim != 4, by_rows=True)
    g = g.float() if g.ndim == 4 else _per_head("g", g, v).unsqueeze(-1)
    settings = (k.shape[3] ** -0.5 if scale is None else float(scale), bool(normalize_qk), True)
    tensors = (q, k, v, g, _per_head("beta", beta, v), None)
    out, final = _run(tensors, settings, chunked, division, state, return_state)
    return (out, final) if return_state else out


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state: State = None,
    return_state: bool = False,
) -> Any:
    """For each token: `S = exp(dt * A) * S + outer(dt * x, B)`, `out = S @ C + D * x`.

    Args:
        x: `[batch, tokens, heads, dim]`. The output has its shape and dtype.
        dt: `[batch, tokens, heads]`. It gets `dt_bias`, then softplus, then `dt_limit`.
        A, D, dt_bias: `[heads]`.
        B, C: `[batch, tokens, groups, state size]`. Neighbouring heads share a group.
        state: float32 `[sequences, heads, dim, state size]`, or a `StatePool` of those.

    The other arguments are those of `gated_delta_rule`.
    """
    _check_heads({"C": C, "B": B, "x": x})
    division = sequences.divide(x, mask, seq_idx, cu_seqlens)
    state, chunked = _check_state(state, x, division, B.shape[3], one_decay=True, by_rows=False)
    dt = division.without_padding(_per_head("dt", dt, x))
    if dt_bias is not None:
        dt = dt + for_each_token(_parameter("dt_bias", dt_bias, x), dt)
    dt = (activation(dt, "softplus") if dt_softplus else dt).clamp(dt_limit[0], dt_limit[1])
    g = dt * for_each_token(_parameter("A", A, x), dt)
    tensors = (C, B, x, g.unsqueeze(-1), dt, None if D is None else _parameter("D", D, x))
    state = state if chunked else sequences.transposed(state)
    out, final = _run(tensors, (1.0, False, False), chunked, division, state, return_state)
    return (out, final if chunked else final.mT) if return_state else out
