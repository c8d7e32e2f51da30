"""What padding costs: causal attention over a batch that is half padding, and over it packed."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import attnpin
from attnpin.bench.attention import HEADS, Sizes, ours, with_backward
from attnpin.bench.work import OURS, Run, Work

SIXTEENTHS = (16, 14, 10, 8, 8, 4, 3, 1)  # of each row that is real


def real_slots(length: int, side: str) -> Tensor:
    real_BS = torch.arange(length) < torch.tensor(SIXTEENTHS)[:, None] * length // 16
    return real_BS.flip(1) if side == "left" else real_BS


def _run(attend: Callable[..., Tensor], tensors: list[Tensor], training: bool) -> Run:
    return with_backward(attend, tensors) if training else partial(attend, *tensors)


def padding(sizes: Sizes) -> Iterator[Work]:
    length, rng = sizes.sparse_length // 4, torch.Generator().manual_seed(0)
    shape = (len(SIXTEENTHS), length, HEADS, sizes.head_dims[0])
    for side, training in itertools.product(("left", "right"), (False, True)):
        qkv, real_BS = [torch.randn(shape, generator=rng) for _ in "qkv"], real_slots(length, side)
        tight = [attnpin.unpad(x, real_BS, tight=True) for x in qkv]
        packed = partial(
            ours, causal=True, cu_seqlens_q=tight[0].cu_seqlens, max_seqlen_q=tight[0].max_seqlen
        )
        contenders = {
            OURS: _run(partial(ours, causal=True, key_mask=real_BS), qkv, training),
            "packed": _run(packed, [x.values for x in tight], training),
        }
        work = "forward + backward" if training else "forward"
        yield Work("half padding", f"on the {side}, {work}", contenders)
