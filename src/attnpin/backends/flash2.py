"""FlashAttention 2, from the `flash-attn` package."""

from torch import Tensor

from attnpin.backends.adapting.adapter import Result
from attnpin.backends.adapting.flash import (
    COMMON_LIMITS,
    NO_LSE_GRADIENT,
    FlashAdapter,
    boundaries,
    opaque,
)
from attnpin.backends.adapting.packages import find_package
from attnpin.backends.base import Installation
from attnpin.backends.limits import (
    IF_INVARIANT,
    IN_TRAINING,
    OFF,
    WITH_DROPOUT,
    AtLeast,
    Limit,
    When,
    widths,
)
from attnpin.records.call import Call
from attnpin.records.request import Request
from attnpin.records.tracing import is_traced

PAGE_MULTIPLE = 256
ON_SMALL_GPU = When(
    "on 8.6 to 8.9 and 12.x",
    lambda r: (8, 6) <= r.device.capability < (9, 0) or r.device.capability[0] == 12,
)
_WITH_ALIBI = When("with ALiBi", lambda r: r.alibi)
_SHIFTED_LSE = "its causal ALiBi shifts each row's scores, and so its lse"


class Flash2(FlashAdapter):
    name = "flash2"
    summary = "FlashAttention 2"
    limits = (
        *COMMON_LIMITS,
        Limit("device.capability", AtLeast((8, 0)), "it needs Ampere or later"),
        *widths(
            192, "they have too little shared memory", IN_TRAINING & WITH_DROPOUT & ON_SMALL_GPU
        ),
        *NO_LSE_GRADIENT,
        Limit("softcap", OFF, "no kernel has both", WITH_DROPOUT),
        Limit("lse", OFF, _SHIFTED_LSE, _WITH_ALIBI),
        Limit("sinks", OFF, _SHIFTED_LSE, _WITH_ALIBI),
        Limit("alibi_gradient", OFF, "it takes the slopes as constants"),
        Limit("dropout", OFF, "its random numbers follow the batch", IF_INVARIANT),
    )

    def installation(self) -> Installation:
        install = "pip install flash-attn --no-build-isolation"
        return find_package("flash-attn", "flash_attn", "flash_attn_func", install)

    def can_read_cache(self, call: Call, request: Request) -> bool:
        return call.cu_seqlens_q is None and request.page_size % PAGE_MULTIPLE == 0

    def kernel(self, call: Call, request: Request) -> Result:
        import flash_attn

        keywords = {
            "dropout_p": call.dropout_p,
            "softmax_scale": call.scale,
            "causal": call.causal,
            "window_size": call.reach,
            "softcap": call.softcap,
            "alibi_slopes": _slopes(call),
            "deterministic": request.deterministic,
            "return_attn_probs": call.return_lse,
        }
        if call.cu_seqlens_q is None:
            result = flash_attn.flash_attn_func(call.q, call.k, call.v, **keywords)
        else:
            keywords.update(boundaries(call))
            result = flash_attn.flash_attn_varlen_func(call.q, call.k, call.v, **keywords)
        return (result[0], result[1]) if call.return_lse else (result, None)

    def cache_kernel(self, call: Call) -> Result:
        assert call.kv_lens is not None
        function = _from_cache_op if is_traced(call.q) else _from_cache
        return function(
            *(call.q, call.k, call.v, call.kv_lens, call.block_table, _slopes(call)),
            *(call.scale, call.causal, *call.reach, call.softcap),
        )


def _slopes(call: Call) -> Tensor | None:
    slopes = call.alibi_slopes
    return None if slopes is None else slopes.detach().float().contiguous()


def _from_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lens: Tensor,
    block_table: Tensor | None,
    slopes: Tensor | None,
    scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    import flash_attn

    out, lse = flash_attn.flash_attn_with_kvcache(
        q,
        k,
        v,
        cache_seqlens=kv_lens,
        block_table=block_table,
        softmax_scale=scale,
        causal=causal,
        window_size=(left, right),
        softcap=softcap,
        alibi_slopes=slopes,
        return_softmax_lse=True,
    )
    return out.contiguous(), lse.contiguous()


# The package has custom operators for its other functions, but not for this one.
_from_cache_op = opaque("flash2_from_cache", _from_cache)
