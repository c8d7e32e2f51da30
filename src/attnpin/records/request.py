"""What selection knows of a call: plain values, with no tensors and no exact lengths."""

from typing import Any, NamedTuple

import torch

from attnpin.records.call import NO_WINDOW, Call, Layout
from attnpin.records.device import Device


class Request(NamedTuple):
    device: Device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    layout: Layout = "dense"
    grouped: bool = False  # fewer key/value heads than query heads
    causal: bool = False
    window: bool = False
    softcap: bool = False
    sinks: bool = False
    alibi: bool = False
    mask: bool = False
    bias: bool = False
    dropout: bool = False
    lse: bool = False
    page_size: int = 0  # 0 unless paged
    training: bool = False  # some input needs a gradient
    bias_gradient: bool = False
    alibi_gradient: bool = False
    deterministic: bool = False
    invariant: bool = False
    autotune: bool = True  # whether a kernel may be tuned by timing, unless deterministic
    mixed_bias: bool = False  # `bias` has another dtype than q

    def steady(self) -> "Request":
        """This request without what changes between one model's sampling and its training.

        An invariant policy chooses by this, so that its choice can't depend on layout or gradient
        mode, nor on the arguments that callers leave out when they decode. The chosen backend's
        objections to the whole request are then errors.
        """
        return self._replace(
            layout="dense",
            page_size=0,
            training=False,
            bias_gradient=False,
            alibi_gradient=False,
            causal=False,
            window=False,
            mask=False,
            dropout=False,
            lse=False,
        )


def describe(
    call: Call, device: Device, deterministic: bool, invariant: bool, autotune: bool = True
) -> Request:
    """The request that `call` makes."""
    return Request(device, *request_fields(call, deterministic, invariant, autotune))


def request_fields(
    call: Call, deterministic: bool, invariant: bool, autotune: bool
) -> tuple[Any, ...]:
    """A request's fields after `device`. Runs on every call, and under Dynamo."""
    q, k, v, sinks, slopes, bias = call.q, call.k, call.v, call.sinks, call.alibi_slopes, call.bias
    grad = torch.is_grad_enabled()
    bias_gradient = grad and bias is not None and bias.requires_grad
    alibi_gradient = grad and slopes is not None and slopes.requires_grad
    training = grad and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or bias_gradient
        or alibi_gradient
        or (sinks is not None and sinks.requires_grad)
    )
    q_shape, v_shape = q.shape, v.shape
    return (
        q.dtype,
        q_shape[-1],
        v_shape[-1],
        call.layout,
        q_shape[-2] != v_shape[-2],
        call.causal,
        call.window != NO_WINDOW,
        call.softcap != 0.0,
        sinks is not None,
        slopes is not None,
        call.mask is not None,
        bias is not None,
        call.dropout_p != 0.0,
        call.return_lse,
        0 if call.block_table is None else v_shape[1],
        training,
        bias_gradient,
        alibi_gradient,
        deterministic,
        invariant,
        autotune,
        bias is not None and bias.dtype != q.dtype,
    )
