"""Our own CPU kernels."""

import torch
from torch import Tensor

from attnpin.backends.base import Backend, Installation
from attnpin.backends.limits import OFF, Between, Limit, OneOf
from attnpin.kernels.cpu import core
from attnpin.kernels.cpu.attention import attention
from attnpin.kernels.sets import numerics_version
from attnpin.records.call import Call
from attnpin.records.request import Request

_CACHE_SIZED = "tiles are sized to stay in cache"


class Native(Backend):
    name = "native"
    summary = "attnpin's own CPU kernels"
    invariance = "by construction"
    run_on = ("cpu",)
    checks_indices = True
    limits = (
        Limit("device.type", OneOf("cpu"), "the kernels are written for CPUs"),
        Limit(
            "dtype",
            OneOf(torch.float32, torch.bfloat16, torch.float16),
            "sums are kept in float32",
        ),
        Limit("head_dim", Between(1, 512), _CACHE_SIZED),
        Limit("value_dim", Between(1, 512), _CACHE_SIZED),
        Limit("dropout", OFF, "the kernels draw no random numbers"),
        Limit("bias_gradient", OFF, "the backward does not compute it"),
        Limit("alibi_gradient", OFF, "the backward does not compute it"),
    )

    def installation(self) -> Installation:
        if core.LOAD_ERROR:
            return Installation(problem=core.LOAD_ERROR, remedy=core.LOAD_REMEDY)
        # No instruction set is named, since all give the same bits.
        return Installation(version=f"numerics {numerics_version('cpu')}")

    def run(self, call: Call, request: Request) -> tuple[Tensor, Tensor | None]:
        return attention(call, request.training)
