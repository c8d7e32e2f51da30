"""The short causal convolution. The shape legend is that of `attnpin.kernels.recurrent`."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.kernels.recurrent import Convolution, Division
from attnpin.ops import devices, sequences, sums
from attnpin.ops.sequences import DIVISION_SCHEMA, State, check_shape

# The kernels hold a whole window in cache, or in registers.
_WIDEST = 32
_INPUTS = (
    f"Tensor x, Tensor weight, Tensor? bias, Tensor? initial, {DIVISION_SCHEMA}, SymInt kept, "
    "bool silu"
)


class _Inputs(NamedTuple):
    """The operators' flat inputs, by name."""

    x: Tensor
    weight_CW: Tensor
    bias: Tensor | None
    initial: Tensor | None
    mask: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None
    kept: int
    silu: bool
    with_final: bool = False

    @property
    def call(self) -> Convolution:
        initial = None if self.initial is None else self.initial.contiguous()
        return Convolution(self.x, self.weight_CW, self.bias, initial, self.kept, self.silu)

    @property
    def division(self) -> Division:
        return Division(self.mask, self.seq_idx, self.cu_seqlens)

    def new_final(self) -> Tensor:
        """An operator can't return None, so what isn't wanted is an empty vector."""
        shape = (self.division.sequences(self.x), self.kept, self.x.shape[2])
        like = self.x if self.initial is None else self.initial
        return like.new_empty(shape if self.with_final else 0)


def _forward(*flat: Any) -> tuple[Tensor, Tensor]:
    given = _Inputs(*flat)
    final = given.new_final()
    wanted = final if given.with_final else None
    return devices.recurrences(final).convolution(given.call, given.division, wanted), final


def _allocate(*flat: Any) -> tuple[Tensor, Tensor]:
    given = _Inputs(*flat)
    return given.x.new_empty(given.x.shape), given.new_final()


def _gradients(dout: Tensor, dfinal: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    given, kernels = _Inputs(*flat), devices.recurrences(dout)
    *gradients, dinitial = kernels.convolution_gradients(given.call, given.division, dout, dfinal)
    return *gradients, given.x.new_empty(0) if dinitial is None else dinitial


def _allocate_gradients(dout: Tensor, dfinal: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    x, weight_CW, _, initial, *_ = flat
    return (
        x.new_empty(x.shape),
        x.new_empty(weight_CW.shape[::-1], dtype=torch.float32),
        x.new_empty(x.shape[2], dtype=torch.float32),
        x.new_empty(0) if initial is None else initial.new_empty(initial.shape),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, kept, silu, ctx.with_final = inputs
    ctx.save_for_backward(*tensors)
    ctx.settings = kept, silu
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
    flat = (*ctx.saved_tensors, *ctx.settings)
    given = _Inputs(*flat)
    dout = torch.zeros_like(given.x) if dout is None else dout
    dfinal = dfinal if ctx.with_final else None
    dx, dweight_WC, dbias, dinitial = _convolution_backward(dout, dfinal, *flat)
    diverted = getattr(ctx, "rows", None) is not None and dfinal is None
    for_weight, for_bias = _add_to_sums(ctx, given, dout) if diverted else (True, True)
    return (
        dx,
        dweight_WC.t().to(given.weight_CW.dtype) if for_weight else None,
        dbias.to(given.bias.dtype) if for_bias and given.bias is not None else None,
        None if given.initial is None else dinitial,
        *(None,) * 6,
    )


def _add_to_sums(ctx: Any, given: _Inputs, dout: Tensor) -> tuple[bool, bool]:
    """Each token's share. Returns whether the weight and the bias still need their gradients."""
    weight, bias = (
        sums.for_rows(ctx, index, dout.shape[:2], as_it_is=True) if needed else None
        for index, needed in enumerate(ctx.needs_input_grad[1:3], 1)
    )
    if weight is None and bias is None:
        return True, True
    plain = given._replace(x=given.x.float(), silu=False)
    plain = plain._replace(initial=None if given.initial is None else given.initial.float())
    dsum_BSC = dout.float()
    if given.silu:
        dsum_BSC = devices.primitives(dout).activation_gradient(
            _forward(*plain)[0], dsum_BSC, "silu"
        )
    dsum_BSC = given.division.without_padding(dsum_BSC)
    if bias is not None:
        bias.add_rows(dsum_BSC)
    channels, width = given.weight_CW.shape
    if weight is not None and weight.sums is not None:
        # A weight of one 1 picks the input that this column meets, past padding and boundaries.
        for column, picks_W in enumerate(torch.eye(width, device=dout.device)):
            met_BSC, _ = _forward(*plain._replace(weight_CW=picks_W.repeat(channels, 1), bias=None))
            weight._replace(sums=weight.sums[:, column]).add_rows(dsum_BSC, met_BSC)
    return weight is None, bias is None


_convolution = operator(
    f"causal_conv1d({_INPUTS}, bool with_final) -> (Tensor, Tensor)",
    _forward,
    _allocate,
    _save,
    _backward,
)
_convolution_backward = operator(
    f"causal_conv1d_backward(Tensor dout, Tensor? dfinal, {_INPUTS}) -> "
    "(Tensor, Tensor, Tensor, Tensor)",
    _gradients,
    _allocate_gradients,
)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    devices.check_float("x", x)
    devices.check_float("weight", weight)
    if x.ndim != 3 or weight.ndim != 2 or x.shape[2] == 0 or not 1 <= weight.shape[1] <= _WIDEST:
        raise ValueError(
            f"x is {tuple(x.shape)} and weight {tuple(weight.shape)}. Pass [batch, tokens, "
            f"channels] and [channels, width], with a width from 1 to {_WIDEST}. For an "
            "nn.Conv1d, pass weight.squeeze(1)."
        )
    meaning = "[channels, width], where x is [batch, tokens, channels]"
    check_shape("weight", weight, x, (x.shape[2], weight.shape[1]), meaning)
    if bias is not None:
        devices.check_float("bias", bias)
        check_shape("bias", bias, x, (x.shape[2],), "one value for each channel")


def _inputs_kept(state: State, x: Tensor, width: int) -> int:
    states = sequences.states_in(state)
    if states is None:
        return width - 1
    if states.dtype not in (x.dtype, torch.float32):
        raise TypeError(
            f"state is {states.dtype}, which would round x's {x.dtype} values. Keep it in x's "
            "dtype or float32."
        )
    if states.ndim != 3 or not width - 1 <= states.shape[2] <= _WIDEST:
        raise ValueError(
            f"state is {tuple(states.shape)}. Pass [sequences, channels, inputs], with the last "
            f"{width - 1} to {_WIDEST} inputs."
        )
    return states.shape[2]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = None,
    mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state: State = None,
    return_state: bool = False,
) -> Any:
    """Convolves each channel over a token and the `width - 1` tokens before it.

    Args:
        x: `[batch, tokens, channels]`. The output has its shape and dtype.
        weight: `[channels, width]`. The last column meets the token itself.
        bias: `[channels]`.
        state: `[sequences, channels, at least width - 1]`, the inputs so far with the newest last,
            or a `StatePool` of those.

    The other arguments are those of `gated_delta_rule`.
    """
    _check(x, weight, bias)
    if activation not in (None, "silu"):
        raise ValueError(f"activation is {activation!r}. Use 'silu', or apply it to the result.")
    division = sequences.divide(x, mask, seq_idx, cu_seqlens)
    kept, silu = _inputs_kept(state, x, weight.shape[1]), activation == "silu"
    sequences.check_state(state, x, division, (x.shape[2], kept), "[sequences, channels, inputs]")

    def in_place(states: Tensor, pooled: Division) -> Tensor:
        call = Convolution(x, weight, bias, states, kept, silu)
        return devices.recurrences(x).convolution(call, pooled, states)

    def functional(initial: Tensor | None, with_final: bool) -> tuple[Tensor, Tensor]:
        return _convolution(x, weight, bias, initial, *division[:3], kept, silu, with_final)

    state = sequences.transposed(state)
    out, final = sequences.carry(
        functional, in_place, (x, weight, bias), division, state, return_state
    )
    return (out, final.mT) if return_state else out
