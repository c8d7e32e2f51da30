"""What checking and selecting add to a repeated call.

The chosen backend's kernel is replaced by one that does nothing, so all that is timed is ours.
Index values aren't read here: `native` checks them inside its kernel.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

import attnpin
from attnpin.backends.registry import BACKENDS
from attnpin.bench.attention import Sizes
from attnpin.bench.work import OURS, Run, Work
from attnpin.dispatch.environment import resolve

CALLS = 1000  # so that a run's milliseconds are a call's microseconds


def _without_a_kernel(attend: Run) -> object:
    with mock.patch.object(BACKENDS["native"], "run", lambda call, request: (call.q, None)):
        for _ in range(CALLS - 1):
            attend()
        return attend()


def dispatch(sizes: Sizes) -> Iterator[Work]:
    q, k = torch.randn(8, 1, 9, 64), torch.randn(8, 128, 3, 64)
    kv_lens = torch.full((8,), 100)
    paged = {"kv_lens": kv_lens, "block_table": torch.arange(8)[:, None]}
    packed = {"cu_seqlens_q": torch.arange(9), "max_seqlen_q": 1}
    layouts: dict[str, tuple[torch.Tensor, torch.Tensor, dict[str, Any]]] = {
        "dense": (q, k, {}),
        "padded": (q, k, {"key_mask": torch.ones(8, 128, dtype=torch.bool)}),
        "cached, with a window": (q, k, {"kv_lens": kv_lens, "window_size": (63, 0)}),
        "packed": (q[:, 0], k[:, 0], packed),
        "paged": (q, k, paged),
        "paged and packed": (q[:, 0], k, paged | packed),
    }
    policy = attnpin.Policy(invariant=True)
    ways: dict[str, Callable[..., object]] = {
        OURS: attnpin.Attention(policy, causal=True),
        "resolved policy": partial(attnpin.attention, causal=True, policy=resolve(policy)),
        "bare call": partial(attnpin.attention, causal=True, policy=policy),
    }
    for layout, (queries, keys, keywords) in layouts.items():
        contenders: dict[str, Run] = {
            way: partial(_without_a_kernel, partial(attend, queries, keys, keys, **keywords))
            for way, attend in ways.items()
        }
        yield Work(f"dispatch alone, {CALLS:,} calls", layout, contenders)
