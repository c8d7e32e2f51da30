"""PyTorch's own attention, each in its best form. Tensors are contiguous `[B, H, S, D]`."""

import itertools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from attnpin.bench.work import Run

sdpa: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention

Visible = Callable[[Tensor, Tensor], Tensor]  # of a query's and a key's index


def heads_first(*tensors: Tensor) -> list[Tensor]:
    return [
        x.detach().transpose(1, 2).contiguous().requires_grad_(x.requires_grad) for x in tensors
    ]


def flex(q: Tensor, k: Tensor, v: Tensor, visible: Visible | None) -> dict[str, Run]:
    """Compiled for these very shapes, with the block mask built beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = None
    if visible is not None:
        mask = create_block_mask(
            lambda b, h, i, j: visible(i, j), None, None, q.shape[2], k.shape[2], device="cpu"
        )
    torch.compiler.reset()  # past its limit of recompilations, flex would run unfused
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    try:
        compiled(q, k, v, block_mask=mask)
    except Exception as error:  # it needs a C++ compiler, and supports few processors
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(f"flex is left out, since it did not compile: {reason}", stacklevel=1)
        return {}
    return {"flex": lambda: compiled(q, k, v, block_mask=mask)}


def sdpa_per_document(q: Tensor, k: Tensor, v: Tensor, boundaries: list[int]) -> Run:
    documents = [
        [x[:, :, begin:end] for x in (q, k, v)] for begin, end in itertools.pairwise(boundaries)
    ]
    return lambda: torch.cat([sdpa(*each, is_causal=True) for each in documents], dim=2)


def sdpa_per_window(q: Tensor, k: Tensor, v: Tensor, window: int, step: int = 64) -> Run:
    """Each run of queries gets only the keys that it can reach, and a ready mask."""
    calls = []
    for begin in range(0, q.shape[2], step):
        end, first = min(begin + step, q.shape[2]), max(0, begin - window + 1)
        distance = torch.arange(begin, end)[:, None] - torch.arange(first, end)
        hidden = (distance < 0) | (distance >= window)
        bias = torch.zeros(hidden.shape, dtype=q.dtype).masked_fill(hidden, -torch.inf)
        calls.append((q[:, :, begin:end], k[:, :, first:end], v[:, :, first:end], bias))
    return lambda: torch.cat([sdpa(*each) for each in calls], dim=2)
