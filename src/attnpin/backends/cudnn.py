"""cuDNN's fused attention, through the ATen operator behind SDPA."""

import math
from functools import partial

import torch

from attnpin.backends.adapting.adapter import Adapter, Result
from attnpin.backends.adapting.biases import attend_centred
from attnpin.backends.adapting.masked import BIAS_IN_Q_DTYPE, attend_masked
from attnpin.backends.adapting.tensors import round_up
from attnpin.backends.limits import (
    HALF_FLOATS,
    IN_TRAINING,
    OFF,
    AtLeast,
    Between,
    Limit,
    OneOf,
    When,
    widths,
)
from attnpin.records.call import Call
from attnpin.records.request import Request


def _is_latent(request: Request) -> bool:
    return (
        (request.head_dim, request.value_dim) == (192, 128)
        and request.device.capability[0] in (9, 10)
        and request.device.cudnn_version >= 91100
    )


_NOT_LATENT = When("(or 192 and 128 on 9.x and 10.x from cuDNN 9.11)", lambda r: not _is_latent(r))


class Cudnn(Adapter):
    name = "cudnn"
    summary = "cuDNN's fused attention, through torch"
    invariance = "never"
    limits = (
        Limit("device.type", OneOf("cuda"), "it has only CUDA kernels"),
        Limit("dtype", HALF_FLOATS, "it has no float32 kernel"),
        Limit("device.capability", Between((8, 0), (12, 1)), "torch enables it for these alone"),
        Limit("device.cudnn_version", AtLeast(90000), "it needs cuDNN 9"),
        *widths(128, "torch enables no wider kernel everywhere", _NOT_LATENT),
        Limit("softcap", OFF, "torch's operator has none"),
        Limit("sinks", OFF, "torch's operator has none"),
        Limit("dropout", OFF, "it rounds the probability to sixteenths"),
        *BIAS_IN_Q_DTYPE,
        Limit("bias_gradient", OFF, "torch's operator takes the bias as a constant"),
        Limit("lse", OFF, "its backward drops the gradient of lse", IN_TRAINING),
        Limit("deterministic", OFF, "its backward has no fixed order", IN_TRAINING),
        Limit("invariant", OFF, "it picks its plan by batch size and length"),
    )

    def attend(self, call: Call, request: Request) -> Result:
        sizes = round_up(request.head_dim), round_up(request.value_dim)
        return attend_masked(partial(attend_centred, _kernel), call, request, sizes, request.dtype)


def _kernel(call: Call, request: Request) -> Result:
    k, v, bias = call.k, call.v, call.bias
    if bias is not None:
        # Finite, like the masks that torch and transformers give it.
        bias = bias.detach().clamp(min=torch.finfo(bias.dtype).min)
    one_key = k.shape[1] == 1
    if one_key:  # which cuDNN refuses. The same key twice gives the same output.
        k, v = k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)
        bias = None if bias is None else bias.repeat(1, 1, 1, 2)
    if bias is not None:
        bias = bias.expand(call.q.shape[0], -1, -1, -1)
    out_BHQE, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *(call.q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias),
        request.training or call.return_lse,
        is_causal=call.causal,
        scale=call.scale,
    )
    if not call.return_lse:
        return out_BHQE.transpose(1, 2), None
    lse = lse.reshape(out_BHQE.shape[:3])
    return out_BHQE.transpose(1, 2), lse - math.log(2) if one_key else lse
