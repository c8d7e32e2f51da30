"""Our own GPU kernels, written in Triton."""

import importlib

import torch
from torch import Tensor

from attnpin.backends.adapting.biases import attend_centred
from attnpin.backends.base import Backend, Installation
from attnpin.backends.limits import OFF, Between, Limit, OneOf, When
from attnpin.kernels.triton.operators import attention
from attnpin.records.call import Call
from attnpin.records.request import Request

OLDEST_TRITON = (3, 6)

_INVARIANT = When("when invariant", lambda request: request.invariant)
_MOVES_TILES = "hidden keys would still take up room in key tiles; pass padding as key_mask"


class Triton(Backend):
    name = "triton"
    summary = "attnpin's own GPU kernels"
    invariance = "by construction"
    run_on = ()
    checks_indices = True
    limits = (
        Limit("device.type", OneOf("cuda"), "the kernels are written for NVIDIA GPUs"),
        Limit(
            "device.capability",
            Between((8, 0), (12, 9)),
            "tiles are sized for Ampere to Blackwell",
            When("on CUDA", lambda request: request.device.type == "cuda"),
        ),
        Limit(
            "dtype",
            OneOf(torch.float32, torch.bfloat16, torch.float16),
            "sums are kept in float32",
        ),
        Limit("head_dim", Between(1, 256), "no wider tile fits in shared memory"),
        Limit("dropout", OFF, "the kernels draw no random numbers"),
        Limit("bias_gradient", OFF, "the backward does not compute it"),
        Limit("alibi_gradient", OFF, "the backward does not compute it"),
        Limit("mask", OFF, _MOVES_TILES, _INVARIANT),
        Limit("bias", OFF, _MOVES_TILES, _INVARIANT),
    )

    def installation(self) -> Installation:
        remedy = 'pip install "triton>=3.6"'
        try:
            version = importlib.import_module("triton").__version__
            release = tuple(int(part) for part in version.split(".")[:2])
        except Exception as error:
            return Installation(problem=f"import triton failed: {error!r}", remedy=remedy)
        if release < OLDEST_TRITON:
            needed = ".".join(map(str, OLDEST_TRITON))
            return Installation(version, f"triton {version} is older than {needed}", remedy)
        if torch.version.hip is not None:
            return Installation(version, "this torch is built for ROCm", "use another backend")
        return Installation(version)

    def run(self, call: Call, request: Request) -> tuple[Tensor, Tensor | None]:
        # The forward pass needs no help with a huge bias, but the backward pass starts from lse.
        return (
            attend_centred(_kernel, call, request) if request.training else _kernel(call, request)
        )


def _kernel(call: Call, request: Request) -> tuple[Tensor, Tensor | None]:
    out, lse = attention(call, request.invariant)
    return out, lse if call.return_lse else None
