"""What the three generations of FlashAttention have in common."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnpin.backends.adapting.adapter import Adapter, Result
from attnpin.backends.adapting.tensors import round_up
from attnpin.backends.adapting.varlen import attend_in_cache, attend_varlen, needs_varlen
from attnpin.backends.limits import (
    HALF_FLOATS,
    IF_INVARIANT,
    IN_TRAINING,
    OFF,
    Limit,
    OneOf,
    widths,
)
from attnpin.records.call import Call
from attnpin.records.request import Request

COMMON_LIMITS = (
    Limit("device.type", OneOf("cuda"), "it has only CUDA kernels"),
    Limit("dtype", HALF_FLOATS, "it has no float32 kernel"),
    *widths(256, "no wider tile is built"),
    Limit("mask", OFF, "the kernel takes no mask"),
    Limit("bias", OFF, "the kernel takes no bias"),
    Limit("window", OFF, "a sliding cache moves where its key tiles start", IF_INVARIANT),
)
NO_LSE_GRADIENT = (
    Limit("lse", OFF, "its backward drops the gradient of lse", IN_TRAINING),
    Limit("sinks", OFF, "they are built from lse, whose gradient it drops", IN_TRAINING),
    Limit("sinks", OFF, "it could sample with them but not train", IF_INVARIANT),
)
LATENT_WIDTHS = (192, 128)  # DeepSeek's: the one unequal pair that has kernels both ways


class FlashAdapter(Adapter):
    invariance = "probed"

    def attend(self, call: Call, request: Request) -> Result:
        sizes = self.widths(request)
        in_place = (
            call.layout in ("cached", "paged")
            and not (request.training or request.dropout or needs_varlen(call, request))
            and sizes == (request.head_dim, request.value_dim)
            and self.can_read_cache(call, request)
        )
        if in_place:
            return attend_in_cache(self.cache_kernel, call)
        return attend_varlen(self.kernel, call, request, sizes)

    def widths(self, request: Request) -> tuple[int, int]:
        """The head and value dimensions to pad to."""
        width = round_up(max(request.head_dim, request.value_dim))
        return width, width

    def can_read_cache(self, call: Call, request: Request) -> bool:
        """Whether `cache_kernel` takes this call. If not, its keys are copied out and packed."""
        return True

    @abstractmethod
    def kernel(self, call: Call, request: Request) -> Result:
        """See `FlashKernel`."""

    @abstractmethod
    def cache_kernel(self, call: Call) -> Result:
        """Run a cached or paged call with int32 indices."""


def boundaries(call: Call) -> dict[str, Any]:
    """The keywords that every generation's varlen function adds to its dense one."""
    return {
        "cu_seqlens_q": call.cu_seqlens_q,
        "cu_seqlens_k": call.cu_seqlens_k,
        "max_seqlen_q": call.max_seqlen_q,
        "max_seqlen_k": call.max_seqlen_k,
    }


def opaque(name: str, function: Callable[..., tuple[Tensor, Tensor]]) -> Any:
    """`function(q, k, v, ...) -> (out, lse)` as a custom operator, for code that is traced."""
    operator = torch.library.custom_op(f"attnpin::{name}", function, mutates_args=())
    operator.register_fake(_shaped_like_result)
    return operator


def _shaped_like_result(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(lse_shape, dtype=torch.float32)
