"""The short causal convolution. The shape legend is that of `attnpin.kernels.recurrent`."""

from typing import Any, Literal

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.kernels.recurrent import Convolution, Division
from attnpin.ops import devices, sequences
from attnpin.ops.sequences import DIVISION_SCHEMA, State, check_shape

# The kernels hold a whole window in cache, or in registers.
_WIDEST = 32
_INPUTS = (
    f"Tensor x, Tensor weight, Tensor? bias, Tensor? initial, {DIVISION_SCHEMA}, SymInt kept, "
    "bool silu"
)


def _records(inputs: tuple[Any, ...]) -> tuple[Convolution, Division]:
    initial = None if inputs[3] is None else inputs[3].contiguous()
    return Convolution._make((*inputs[:3], initial, *inputs[7:9])), Division(*inputs[4:7])


def _allocate_final(inputs: tuple[Any, ...]) -> Tensor:
    """An operator can't return None, so what isn't wanted is an empty vector."""
    x, _, _, initial, _, _, cu_seqlens, kept, _, wanted = inputs
    shape = (Division(cu_seqlens=cu_seqlens).sequences(x), kept, x.shape[2])
    return (x if initial is None else initial).new_empty(shape if wanted else 0)


def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    final = _allocate_final(inputs)
    kernels = devices.recurrences(final)
    return kernels.convolution(*_records(inputs), final if inputs[9] else None), final


def _gradients(dout: Tensor, dfinal: Tensor | None, *inputs: Any) -> tuple[Tensor, ...]:
    kernels = devices.recurrences(dout)
    dx, dweight, dbias, dinitial = kernels.convolution_gradients(*_records(inputs), dout, dfinal)
    return dx, dweight, dbias, dx.new_empty(0) if dinitial is None else dinitial


def _allocate_gradients(dout: Tensor, dfinal: Tensor | None, *inputs: Any) -> tuple[Tensor, ...]:
    x, weight_CW, _, initial = inputs[:4]
    return (
        x.new_empty(x.shape),
        x.new_empty(weight_CW.shape[::-1], dtype=torch.float32),
        x.new_empty(x.shape[2], dtype=torch.float32),
        x.new_empty(0) if initial is None else initial.new_empty(initial.shape),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.settings, ctx.with_final = inputs[7:9], inputs[9]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    x, weight, bias, initial = tensors[:4]
    dout = torch.zeros_like(x) if dout is None else dout
    dfinal = dfinal if ctx.with_final else None
    dx, dweight_WC, dbias, dinitial = _convolution_backward(dout, dfinal, *tensors, *ctx.settings)
    return (
        dx,
        dweight_WC.t().to(weight.dtype),
        None if bias is None else dbias.to(bias.dtype),
        None if initial is None else dinitial,
        *(None,) * 6,
    )


_convolution = operator(
    f"causal_conv1d({_INPUTS}, bool with_final) -> (Tensor, Tensor)",
    _forward,
    lambda *inputs: (inputs[0].new_empty(inputs[0].shape), _allocate_final(inputs)),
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
