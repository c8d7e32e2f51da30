"""A short test of invariance, for backends that don't have it by construction.

A pass is evidence, not proof: it tries one sequence, in the ways that most often change bits.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from attnpin.backends.base import Backend
from attnpin.compat.torch import without_dispatch_modes
from attnpin.records.call import UNLIMITED, Call
from attnpin.records.request import Request, describe

TOKENS = 531  # enough keys to be split, and a ragged last tile
PADDING = 37
PAGE_SIZE = 256
HEADS, KV_HEADS = 4, 2


def self_test(backend: Backend, request: Request, device: torch.device) -> str | None:
    """What changed a token's bits, if anything. Runs once per process for each kernel."""
    kernel = Request(
        *(request.device, request.dtype, request.head_dim, request.value_dim),
        **{name: getattr(request, name) for name in ("window", "softcap", "sinks", "alibi")},
    )
    return _self_test(backend, kernel, device)


@cache
def _self_test(backend: Backend, kernel: Request, device: torch.device) -> str | None:
    # The first call may come from inside a tracer, inference mode or autocast.
    with (
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        try:
            return _first_difference(backend, kernel, _sequence(kernel, device))
        except Exception as error:  # a kernel that can't run the self-test has not passed it
            return f"{type(error).__name__}: {error}"


def _first_difference(backend: Backend, kernel: Request, alone: Call) -> str | None:
    def request(call: Call) -> Request:
        return describe(call, kernel.device, deterministic=True, invariant=True)

    expected = backend.run(alone, request(alone))[0][0]
    for change, call, rows in _variants(alone):
        if backend.objections(request(call)):
            continue  # such a call is refused, so its bits don't matter
        found = backend.run(call, request(call))[0][rows]
        if not torch.equal(found, expected[-len(found) :]):
            return f"{change} changed a token's bits"
    return None


def _sequence(kernel: Request, device: torch.device) -> Call:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        return values.to(device, kernel.dtype)

    return Call(
        normal(1, TOKENS, HEADS, kernel.head_dim),
        normal(1, TOKENS, KV_HEADS, kernel.head_dim),
        normal(1, TOKENS, KV_HEADS, kernel.value_dim),
        scale=kernel.head_dim**-0.5,
        causal=True,
        window=(300 if kernel.window else UNLIMITED, UNLIMITED),
        softcap=30.0 if kernel.softcap else 0.0,
        sinks=normal(HEADS) if kernel.sinks else None,
        alibi_slopes=normal(HEADS).float().abs() / 100 if kernel.alibi else None,
    )


def _variants(alone: Call) -> Iterator[tuple[str, Call, Any]]:
    """Other ways to ask for the sequence's last tokens, each with where its output holds them."""
    q, k, v = alone.q, alone.k, alone.v

    def each(change: Any, **layout: Any) -> Call:
        return alone._replace(q=change(q), k=change(k), v=change(v), **layout)

    def padded(x: Tensor, before: int, after: int) -> Tensor:
        return torch.nn.functional.pad(x, (0, 0, 0, 0, before, after), value=1.0)

    def index(*values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=q.device)

    yield "running again", alone, 0
    yield "gradient mode", each(lambda x: x.clone().requires_grad_()), 0
    yield "batch size", each(lambda x: torch.cat([x.flip(1)] * 4 + [x])), -1
    yield "decoding", alone._replace(q=q[:, -1:]), 0
    yield "chunked prefill", alone._replace(q=q[:, -70:]), 0

    real = torch.arange(PADDING + TOKENS, device=q.device)[None] >= PADDING
    left = each(lambda x: padded(x, PADDING, 0), key_mask=real)
    yield "left padding", left, (0, slice(PADDING, None))

    ends = index(0, PADDING, PADDING + TOKENS)
    packed = each(lambda x: padded(x, PADDING, 0)[0], cu_seqlens_q=ends, cu_seqlens_k=ends)
    yield "packing", packed, slice(PADDING, None)

    k, v = (padded(x, 0, 3 * PAGE_SIZE - TOKENS) for x in (k, v))
    cached = alone._replace(q=q[:, -1:], k=k, v=v, kv_lens=index(TOKENS))
    yield "a cache with spare slots", cached, 0

    k, v = (x[0].unflatten(0, (3, PAGE_SIZE)).flip(0) for x in (k, v))
    yield "paging", cached._replace(k=k, v=v, block_table=index([2, 1, 0])), 0
