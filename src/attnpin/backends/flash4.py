"""FlashAttention 4, from the `flash-attn-4` package.

The package has no custom operators. Eager calls use its public functions; traced ones use the two
operators here, whose backward is the function that the package's own autograd calls.
"""

from typing import Any

import torch
from torch import Tensor

from attnpin.backends.adapting.adapter import Result
from attnpin.backends.adapting.flash import COMMON_LIMITS, LATENT_WIDTHS, FlashAdapter, opaque
from attnpin.backends.adapting.packages import find_package
from attnpin.backends.adapting.tensors import round_up
from attnpin.backends.base import Installation
from attnpin.backends.limits import IN_TRAINING, OFF, AtLeast, Between, Limit, When, widths
from attnpin.records.call import UNLIMITED, Call
from attnpin.records.request import Request
from attnpin.records.tracing import is_traced


def _uses_wide_kernel(request: Request) -> bool:
    """On Blackwell, whatever is wider than 128 and not 192/128 is padded to 256."""
    sizes = (request.head_dim, request.value_dim)
    return request.device.capability[0] in (10, 11) and max(sizes) > 128 and sizes != LATENT_WIDTHS


_WIDE = When("above 128 dimensions on 10.x and 11.x", _uses_wide_kernel)
_ON_12 = When("on 12.x", lambda r: r.device.capability[0] == 12)
_ON_PORTS = When("on 8.x and 12.x", lambda r: r.device.capability[0] in (8, 12))
_WIDE_LACKS = "not every release's 256-wide kernel has it"


class Flash4(FlashAdapter):
    name = "flash4"
    summary = "FlashAttention 4"
    limits = (
        *COMMON_LIMITS,
        Limit("device.capability", Between((8, 0), (12, 9)), "it is written for these alone"),
        Limit("device.capability", AtLeast((9, 0)), "it has no backward for 8.x", IN_TRAINING),
        *widths(128, "it doesn't check that wider tiles fit there", _ON_PORTS),
        Limit("alibi", OFF, "only a score_mod could add it, and the adapter passes none"),
        Limit("dropout", OFF, "the kernel has none"),
        Limit("deterministic", OFF, "that backward has no fixed order", IN_TRAINING & _ON_12),
        Limit("sinks", OFF, "that backward has none", IN_TRAINING & _ON_12),
        Limit("softcap", OFF, "that backward has none", IN_TRAINING & _ON_12),
        Limit("deterministic", OFF, _WIDE_LACKS, _WIDE),
        Limit("softcap", OFF, _WIDE_LACKS, _WIDE),
        Limit("sinks", OFF, _WIDE_LACKS, _WIDE),
        Limit("window", OFF, _WIDE_LACKS, _WIDE),
    )

    def installation(self) -> Installation:
        install = "pip install --pre flash-attn-4"
        return find_package("flash-attn-4", "flash_attn.cute", "flash_attn_func", install)

    def widths(self, request: Request) -> tuple[int, int]:
        if (request.head_dim, request.value_dim) == LATENT_WIDTHS:
            return LATENT_WIDTHS
        # Its paged loader for Hopper needs a multiple of 16.
        width = round_up(max(request.head_dim, request.value_dim), 16)
        return (256, 256) if _uses_wide_kernel(request) else (width, width)

    def takes_sinks(self, request: Request) -> bool:
        return True

    def can_read_cache(self, call: Call, request: Request) -> bool:
        return 9 <= request.device.capability[0] <= 11 and not _uses_wide_kernel(request)

    def kernel(self, call: Call, request: Request) -> Result:
        return _attend(call, request.deterministic, False if request.invariant else None)

    def cache_kernel(self, call: Call) -> Result:
        return _attend(call, False, None)


def _attend(call: Call, deterministic: bool, pack_gqa: bool | None) -> Result:
    sinks = None if call.sinks is None else call.sinks.float().contiguous()
    longest_q = None if call.cu_seqlens_q is None else call.max_seqlen_q
    longest_k = None if call.cu_seqlens_k is None else call.max_seqlen_k
    function = _forward_op if is_traced(call.q) else _forward
    out, lse = function(
        *(call.q, call.k, call.v, sinks, call.cu_seqlens_q, call.cu_seqlens_k, call.kv_lens),
        *(call.block_table, longest_q, longest_k, call.scale, call.causal, *call.reach),
        *(call.softcap, deterministic, pack_gqa),
    )
    return out, lse if call.return_lse else None


def _window(causal: bool, left: int, right: int) -> tuple[int | None, int | None]:
    """Some releases read -1 as an offset, so unlimited has to be `None`."""
    return None if left == UNLIMITED else left, None if causal or right == UNLIMITED else right


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    kv_lens: Tensor | None,
    block_table: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    deterministic: bool,
    pack_gqa: bool | None,
) -> tuple[Tensor, Tensor]:
    from flash_attn import cute

    keywords = {
        "softmax_scale": scale,
        "causal": causal,
        "window_size": _window(causal, left, right),
        "learnable_sink": sinks,
        "softcap": softcap,
        "num_splits": 1,
        "pack_gqa": pack_gqa,
        "deterministic": deterministic,
        "return_lse": True,
    }
    if cu_seqlens_q is None and kv_lens is None:
        out, lse = cute.flash_attn_func(q, k, v, **keywords)
    else:
        out, lse = cute.flash_attn_varlen_func(
            q,
            k,
            v,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_k=max_seqlen_k,
            seqused_k=kv_lens,
            page_table=block_table,
            **keywords,
        )
    return out.contiguous(), lse.contiguous()


_forward_op = opaque("flash4", _forward)
_TENSORS = 6  # of `_forward`'s arguments, those that backward needs


@torch.library.custom_op("attnpin::flash4_backward", mutates_args=())
def _backward_op(
    grad_out: Tensor,
    grad_lse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    deterministic: bool,
) -> list[Tensor]:
    """The gradients of q, k and v, then of the sinks if there are any."""
    from flash_attn.cute import interface

    window = _window(causal, left, right)
    gradients = interface._flash_attn_bwd(
        *(q, k, v, out, grad_out, lse),
        softmax_scale=scale,
        causal=causal,
        softcap=softcap,
        window_size_left=window[0],
        window_size_right=window[1],
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        deterministic=deterministic,
        dlse=grad_lse,
        learnable_sink=sinks,
    )
    return [gradient.contiguous() for gradient in gradients]


@_backward_op.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[4:8] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS + 2 : -1]  # neither the cache's arguments nor pack_gqa


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _backward_op(grad_out, grad_lse, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_forward_op.register_autograd(_differentiate, setup_context=_save)
