"""FlashAttention 3, built from the `hopper` folder of the flash-attention repository."""

import importlib.util
import inspect
import sys
from typing import Any

from torch import Tensor

from attnpin.backends.adapting.adapter import Result
from attnpin.backends.adapting.flash import (
    COMMON_LIMITS,
    LATENT_WIDTHS,
    NO_LSE_GRADIENT,
    FlashAdapter,
    boundaries,
    opaque,
)
from attnpin.backends.adapting.packages import find_package
from attnpin.backends.base import Installation
from attnpin.backends.limits import IF_DETERMINISTIC, IN_TRAINING, OFF, Between, Limit, widths
from attnpin.compat.dynamo import constant
from attnpin.records.call import Call
from attnpin.records.request import Request
from attnpin.records.tracing import is_traced

_INSTALL = "pip install --no-build-isolation . in flash-attention's hopper folder"


class Flash3(FlashAdapter):
    name = "flash3"
    summary = "FlashAttention 3"
    limits = (
        *COMMON_LIMITS,
        Limit("device.capability", Between((8, 0), (9, 0)), "it is built for Ampere to Hopper"),
        *widths(192, "no wider backward has a fixed order", IN_TRAINING & IF_DETERMINISTIC),
        *NO_LSE_GRADIENT,
        Limit("alibi", OFF, "the kernel has none"),
        Limit("dropout", OFF, "the kernel has none"),
    )

    def installation(self) -> Installation:
        module = "flash_attn_3.flash_attn_interface" if _is_nested() else "flash_attn_interface"
        found = find_package("flash-attn-3", module, "flash_attn_func", _INSTALL)
        if found.problem is None and _predates_lse(_interface().flash_attn_func):
            problem = "this build of flash-attn-3 is too old: it has no return_attn_probs"
            return Installation(found.version, problem, f"update the source, then {_INSTALL}")
        return found

    def widths(self, request: Request) -> tuple[int, int]:
        sizes = (request.head_dim, request.value_dim)
        if sizes == LATENT_WIDTHS and request.device.capability[0] == 9:
            return sizes
        return super().widths(request)

    def kernel(self, call: Call, request: Request) -> Result:
        keywords = {
            "softmax_scale": call.scale,
            "causal": call.causal,
            "window_size": call.reach,
            "softcap": call.softcap,
            "num_splits": 1,
            "pack_gqa": False if request.invariant else None,  # None chooses by length
            "deterministic": request.deterministic,
            "return_attn_probs": call.return_lse,
        }
        if call.cu_seqlens_q is None:
            result = _interface().flash_attn_func(call.q, call.k, call.v, **keywords)
        else:
            keywords.update(boundaries(call))
            result = _interface().flash_attn_varlen_func(call.q, call.k, call.v, **keywords)
        return (result[0], result[1]) if call.return_lse else (result, None)

    def cache_kernel(self, call: Call) -> Result:
        assert call.kv_lens is not None
        function = _from_cache_op if is_traced(call.q) else _from_cache
        longest_q = None if call.cu_seqlens_q is None else call.max_seqlen_q
        return function(
            *(call.q, call.k, call.v, call.kv_lens, call.block_table, call.cu_seqlens_q, longest_q),
            *(call.scale, call.causal, *call.reach, call.softcap),
        )


@constant
def _is_nested() -> bool:
    """Whether the interface is a module of the `flash_attn_3` package, as in newer builds."""
    if "flash_attn_3.flash_attn_interface" in sys.modules:
        return True
    if "flash_attn_interface" in sys.modules:
        return False
    return importlib.util.find_spec("flash_attn_interface") is None


def _interface() -> Any:
    if _is_nested():
        from flash_attn_3 import flash_attn_interface
    else:
        import flash_attn_interface
    return flash_attn_interface


def _predates_lse(function: Any) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    return "sm_margin" in parameters and "return_attn_probs" not in parameters


def _from_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lens: Tensor,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    max_seqlen_q: int | None,
    scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    out, lse, *_ = _interface().flash_attn_with_kvcache(
        q,
        k,
        v,
        cache_seqlens=kv_lens,
        page_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        softmax_scale=scale,
        causal=causal,
        window_size=(left, right),
        softcap=softcap,
        return_softmax_lse=True,
    )
    return out.contiguous(), lse.contiguous()


# The package's own operator refuses to be traced while it may choose the number of splits.
_from_cache_op = opaque("flash3_from_cache", _from_cache)
