"""The invariant kernels beside cuDNN, FlashAttention, cuBLAS and `fla`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnpin
from attnpin import ops
from attnpin.bench.gpu.measuring import (
    POLICY,
    STRONGEST,
    Benchmark,
    Contest,
    Normal,
    Run,
    as_it_is,
    gap,
    graphed,
)
from attnpin.bench.padding import real_slots
from attnpin.bench.work import OURS
from attnpin.ops.scans import AsPinned

SDPA = {"flash sdpa": [SDPBackend.FLASH_ATTENTION], "cudnn": [SDPBackend.CUDNN_ATTENTION]}
_ANY_SDPA = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _contest(runs: dict[str, Run], expected: Tensor, replayed: bool = False) -> Contest:
    """A kernel that is quicker than its launch is `replayed`, as it would be in an engine."""

    @contextmanager
    def in_graph(run: Run) -> Iterator[Run]:
        yield graphed(run, expected.device)

    contenders = {
        x: partial(in_graph, run) if replayed else as_it_is(run) for x, run in runs.items()
    }
    return Contest(contenders, partial(gap, expected=expected))


def _sdpa(kernels: list[SDPBackend], q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
    with sdpa_kernel(kernels):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, **keywords).transpose(1, 2)


def causal(normal: Normal, batch: int, tokens: int, heads: int, backward: bool) -> Contest:
    qkv = [normal(batch, tokens, heads, 128).requires_grad_(backward) for _ in "qkv"]
    upstream = normal(batch, tokens, heads, 128)

    def step(attend: Callable[..., Tensor]) -> Tensor:
        out = attend(*qkv)
        return torch.autograd.grad(out, qkv, upstream)[1] if backward else out

    runs: dict[str, Run] = {OURS: partial(step, attnpin.Attention(POLICY, causal=True))}
    runs |= {x: partial(step, partial(_sdpa, only, is_causal=True)) for x, only in SDPA.items()}
    return _contest(runs, step(partial(_sdpa, _ANY_SDPA, is_causal=True)))


def decode(normal: Normal, batch: int, keys: int, kv_heads: int) -> Contest:
    q = normal(batch, 1, 4 * kv_heads, 128)
    k, v = (normal(batch, kv_heads, keys, 128).transpose(1, 2) for _ in "kv")

    def folded(kernels: list[SDPBackend]) -> Tensor:
        """A group's heads as so many queries, which reads the keys once."""
        return _sdpa(kernels, q.view(batch, kv_heads, 4, 128).transpose(1, 2), k, v).transpose(1, 2)

    runs: dict[str, Run] = {OURS: partial(attnpin.Attention(POLICY, causal=True), q, k, v)}
    for name, only in SDPA.items():
        runs[name] = partial(_sdpa, only, q, k, v, enable_gqa=True)
        runs[f"{name}, folded"] = partial(folded, only)
    return _contest(runs, folded(_ANY_SDPA), replayed=True)


def window(normal: Normal, tokens: int, kv_heads: int, width: int) -> Contest:
    q, k, v = (normal(1, tokens, heads, 128) for heads in (4 * kv_heads, kv_heads, kv_heads))
    attend = partial(attnpin.attention, q, k, v, window_size=(width - 1, 0))
    runs: dict[str, Run] = {
        OURS: partial(attend, policy=POLICY),
        "not invariant": partial(attend, policy="triton"),
    }
    band_QK = q.new_ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - width)
    repeated = (x.repeat_interleave(4, 2) for x in (k, v))
    return _contest(runs, _sdpa(_ANY_SDPA, q, *repeated, attn_mask=band_QK))


def padded(normal: Normal, tokens: int, heads: int) -> Contest:
    real_BS = real_slots(tokens, "left")
    qkv = [normal(*real_BS.shape, heads, 128) for _ in "qkv"]
    real_BS, attend = real_BS.to(qkv[0].device), attnpin.Attention(POLICY, causal=True)
    tight = [attnpin.unpad(x, real_BS, tight=True) for x in qkv]
    layout = {"cu_seqlens_q": tight[0].cu_seqlens, "max_seqlen_q": tight[0].max_seqlen}
    runs: dict[str, Run] = {  # the first row has no padding, and stands for the result
        OURS: lambda: attend(*qkv, key_mask=real_BS)[0],
        "packed": lambda: attend(*(x.values for x in tight), **layout)[:tokens],
    }
    return _contest(runs, _sdpa(_ANY_SDPA, *(x[:1] for x in qkv), is_causal=True))


def product(normal: Normal, rows: int, depth: int, columns: int) -> Contest:
    x, weight = normal(rows, depth), normal(columns, depth)
    runs: dict[str, Run] = {
        OURS: partial(ops.linear, x, weight),
        "cublas": partial(functional.linear, x, weight),
    }
    return _contest(runs, x.float() @ weight.float().T, replayed=True)


def delta_rule(normal: Normal, tokens: int, heads: int, width: int) -> Contest:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    from attnpin.hf.mixers.cloning import bare

    qkv = [normal(2, tokens, heads, width).requires_grad_() for _ in "qkv"]
    gates = -0.1 * normal(2, tokens, heads).float().abs(), normal(2, tokens, heads).sigmoid()
    upstream = normal(2, tokens, heads, width)

    def step(rule: Callable[..., Tensor]) -> Tensor:
        return torch.autograd.grad(rule(*qkv, *gates), qkv, upstream)[2]

    def peer(rule: Any) -> Tensor:
        return step(lambda *inputs: rule(*inputs, use_qk_l2norm_in_kernel=True)[0])

    state: Any = AsPinned(None)
    ours = partial(ops.gated_delta_rule, normalize_qk=True, state=state)
    runs: dict[str, Run] = {OURS: partial(step, ours)}
    if find_spec("fla"):
        runs["fla"] = lambda: peer(import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule)
    runs["transformers"] = partial(peer, bare(torch_chunk_gated_delta_rule))
    return _contest(runs, runs["transformers"]())


# Weights for few rows are larger than an H100's cache, as a whole model's are.
BENCHMARKS = (
    Benchmark("causal forward, 8,192 tokens", {STRONGEST: 0.85}, causal, (2, 8192, 16, False)),
    Benchmark("causal forward and backward", {STRONGEST: 0.75}, causal, (2, 8192, 16, True)),
    Benchmark("decode, 4 x 32,768 keys", {STRONGEST: 0.85}, decode, (4, 32768, 8)),
    Benchmark("decode, 32 x 4,096 keys", {STRONGEST: 0.95}, decode, (32, 4096, 8)),
    Benchmark("linear, 8,192 rows", {STRONGEST: 0.9}, product, (8192, 4096, 4096)),
    Benchmark("linear, 256 rows", {STRONGEST: 0.9}, product, (256, 4096, 12288)),
    Benchmark("linear, 32 rows", {STRONGEST: 0.9}, product, (32, 4096, 12288)),
    Benchmark("linear, 1 row", {STRONGEST: 0.9}, product, (1, 4096, 12288)),
    Benchmark(
        "gated delta rule, with backward", {"fla": 0.7}, delta_rule, (4096, 16, 128), 2, 0.05
    ),
    Benchmark("decode, 1 x 32,768 keys", {}, decode, (1, 32768, 8)),
    Benchmark("window of 1,024 in 8,192 tokens", {}, window, (8192, 8, 1024)),
    Benchmark("window of 4,096 in 8,192 tokens", {}, window, (8192, 8, 4096)),
    Benchmark("half padding in 8 x 1,024 tokens", {}, padded, (1024, 8)),
)
