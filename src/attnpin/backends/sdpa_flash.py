"""The flash kernels inside torch: one for CPUs, and a copy of FlashAttention 2 for CUDA.

Calling the ATen operator reaches the kernel without touching the flags that SDPA chooses by.
"""

import torch
from torch import Tensor

from attnpin.backends.adapting.adapter import Adapter, Result
from attnpin.backends.adapting.biases import centre
from attnpin.backends.adapting.masked import attend_masked
from attnpin.backends.adapting.tensors import round_up
from attnpin.backends.adapting.varlen import attend_varlen
from attnpin.backends.flash2 import ON_SMALL_GPU
from attnpin.backends.limits import (
    FLOATS,
    HALF_FLOATS,
    IN_TRAINING,
    OFF,
    ON_CPU,
    ON_GPU,
    Between,
    Limit,
    OneOf,
    widths,
)
from attnpin.records.call import Call
from attnpin.records.request import Request

_GPU_TRAINING = IN_TRAINING & ON_GPU
_LOWEST = torch.finfo(torch.float32).min


class SdpaFlash(Adapter):
    name = "sdpa_flash"
    summary = "the flash kernels inside torch's SDPA"
    invariance = "never"
    run_on = ("cpu",)
    limits = (
        Limit("device.type", OneOf("cpu", "cuda"), "it has no other kernels"),
        Limit("dtype", FLOATS, "float64 is left to reference", ON_CPU),
        Limit("dtype", HALF_FLOATS, "it has no float32 kernel", ON_GPU),
        Limit("device.capability", Between((8, 0), (12, 1)), "torch builds it for these alone"),
        *widths(256, "no wider tile is built", ON_GPU),
        *widths(192, "they have too little shared memory", IN_TRAINING & ON_SMALL_GPU),
        Limit("softcap", OFF, "torch builds it without"),
        Limit("dropout", OFF, "that kernel has none", ON_CPU),
        Limit("mask", OFF, "that kernel takes no mask", ON_GPU),
        Limit("bias", OFF, "that kernel takes no bias", ON_GPU),
        Limit("alibi", OFF, "torch builds it without", ON_GPU),
        Limit("bias_gradient", OFF, "its backward takes the bias as a constant", ON_CPU),
        Limit("alibi_gradient", OFF, "its backward takes the bias as a constant", ON_CPU),
        Limit("lse", OFF, "its backward drops the gradient of lse", _GPU_TRAINING),
        Limit("sinks", OFF, "they are built from lse, whose gradient it drops", _GPU_TRAINING),
        Limit("deterministic", OFF, "only a process-wide flag orders its backward", _GPU_TRAINING),
        Limit("invariant", OFF, "it picks tiles and splits by batch size and length"),
    )

    def attend(self, call: Call, request: Request) -> Result:
        width = max(request.head_dim, request.value_dim)
        if request.device.type == "cpu":
            return attend_masked(_cpu_kernel, call, request, (width, width), torch.float32)
        return attend_varlen(_cuda_kernel, call, request, (round_up(width), round_up(width)))


def _cpu_kernel(call: Call, request: Request) -> Result:
    q, k, v = call.q, call.k, call.v
    if request.training:
        # The 16-bit backward rounds dk and dv after every tile, and breaks the accuracy rule.
        q, k, v = q.float(), k.float(), v.float()
    out, lse = _cpu_attention(call, request, q, k, v)
    out = out.to(call.q.dtype)
    if not call.return_lse:
        return out, None
    lse = lse.detach()
    if request.training:
        # The operator's lse has no gradient. With P the weights, that gradient is scale * P k for
        # q and scale * P^T q for k, which is also the gradient of scale * q . (P k) at fixed P.
        mean_key = _cpu_attention(call, request, q.detach(), k.detach(), k)[0]
        stand_in = (q * mean_key).sum(-1).mT * call.scale
        lse = lse + (stand_in - stand_in.detach())
    return out, lse


def _cpu_attention(call: Call, request: Request, *qkv: Tensor) -> tuple[Tensor, Tensor]:
    """The operator, with the right gradient for rows of a huge bias."""
    risky = request.training and (request.bias or request.alibi)
    centred = centre(call.bias.detach()) if risky and call.bias is not None else None
    if centred is None:
        return _cpu_operator(call, *qkv)
    # A swamped row stays so. Its keys' weights are then all rebuilt as exactly 1, which is too
    # much by their number.
    swamped_BHQ, tied_BHQK = centred.swamped_BHQ, centred.bias_BHQK == 0
    lowest_BHQK = torch.where(tied_BHQK, _LOWEST, -torch.inf)
    bias = torch.where(swamped_BHQ[..., None], lowest_BHQK, centred.bias_BHQK)
    out, lse = _cpu_operator(call._replace(bias=bias), *qkv)
    share_BQH1 = 1 / torch.where(swamped_BHQ, tied_BHQK.sum(-1), 1).mT[..., None]
    out = out.detach() + (out - out.detach()) * share_BQH1
    return out, torch.where(swamped_BHQ, 0, lse) + centred.shift_BHQ


def _cpu_operator(call: Call, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out_BHQE, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)),
        is_causal=call.causal,
        attn_mask=None if call.bias is None else call.bias.detach(),
        scale=call.scale,
    )
    return out_BHQE.transpose(1, 2), lse


def _cuda_kernel(call: Call, request: Request) -> Result:
    packed = call.cu_seqlens_q is not None
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        *(call.q, call.k, call.v, call.cu_seqlens_q, call.cu_seqlens_k),
        call.max_seqlen_q if packed else call.q.shape[1],
        call.max_seqlen_k if packed else call.k.shape[1],
        call.dropout_p,
        call.causal,  # bottom-right, at this level
        False,
        scale=call.scale,
        window_size_left=call.reach[0],
        window_size_right=call.reach[1],
    )
    return out, lse if call.return_lse else None
