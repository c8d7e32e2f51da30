"""Plain PyTorch: every feature, on any device, a block of queries at a time."""

import torch
from torch import Tensor

from attnpin.backends.adapting.tensors import without_pages
from attnpin.backends.base import Backend
from attnpin.backends.reference.operators import attend
from attnpin.records.call import Call
from attnpin.records.request import Request


class Reference(Backend):
    name = "reference"
    summary = "plain PyTorch, every feature, any device"
    limits = ()
    invariance = "never"
    run_on = ("cpu",)

    def run(self, call: Call, request: Request) -> tuple[Tensor, Tensor | None]:
        call = without_pages(call)
        # Drawn on the host, where the generators that replay it in backward are seeded.
        seed = torch.randint(2**62, (), device="cpu") if call.dropout_p else None
        out, lse = attend(
            *(call.q, call.k, call.v, call.sinks, call.alibi_slopes, call.bias, call.mask),
            *(call.key_mask, call.kv_lens, call.cu_seqlens_q, call.cu_seqlens_k, seed),
            *(call.scale, call.softcap, call.dropout_p, *call.reach),
        )
        return out, lse if call.return_lse else None
