"""Times the invariant GPU kernels beside torch's own, in bfloat16.

`python -m attnpin.bench.gpu FILE` writes the results there as JSON. With no file, it runs
everything once, which fills Triton's cache. `make gpu-check` does both.
"""

import json
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnpin
from attnpin import ops
from attnpin.bench.padding import real_slots
from attnpin.bench.timing import interleave
from attnpin.bench.work import OURS, Run

POLICY = attnpin.Policy("triton", invariant=True)
PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash sdpa": SDPBackend.FLASH_ATTENTION}

# Each contender returns a tensor that the others must match, to show that they do the same work.
Contenders = dict[str, Callable[[], Tensor]]
Normal = Callable[..., Tensor]


def sdpa(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
    with sdpa_kernel(kernel):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, **keywords).transpose(1, 2)


def causal(normal: Normal, batch: int, tokens: int, heads: int, backward: bool) -> Contenders:
    qkv = [normal(batch, tokens, heads, 128).requires_grad_(backward) for _ in "qkv"]
    upstream = normal(batch, tokens, heads, 128)

    def step(attend: Callable[..., Tensor]) -> Tensor:
        out = attend(*qkv)
        return torch.autograd.grad(out, qkv, upstream)[1] if backward else out

    calls: dict[str, Callable[..., Tensor]] = {
        name: partial(sdpa, kernel, is_causal=True) for name, kernel in PEERS.items()
    }
    calls[OURS] = attnpin.Attention(POLICY, causal=True)
    return {name: partial(step, attend) for name, attend in calls.items()}


def decode(normal: Normal, batch: int, keys: int, kv_heads: int) -> Contenders:
    q = normal(batch, 1, 4 * kv_heads, 128)
    k, v = (normal(batch, kv_heads, keys, 128).transpose(1, 2) for _ in "kv")

    def folded(kernel: SDPBackend) -> Tensor:
        """A group's heads as so many queries, which reads the keys once."""
        return sdpa(kernel, q.view(batch, kv_heads, 4, 128).transpose(1, 2), k, v).transpose(1, 2)

    contenders: Contenders = {OURS: partial(attnpin.Attention(POLICY, causal=True), q, k, v)}
    for name, kernel in PEERS.items():
        contenders[name] = partial(sdpa, kernel, q, k, v, enable_gqa=True)
        contenders[f"{name}, folded"] = partial(folded, kernel)
    return contenders


def window(normal: Normal, tokens: int, kv_heads: int, width: int) -> Contenders:
    q, k, v = (normal(1, tokens, heads, 128) for heads in (4 * kv_heads, kv_heads, kv_heads))
    attend = partial(attnpin.attention, q, k, v, window_size=(width - 1, 0))
    return {OURS: partial(attend, policy=POLICY), "not invariant": partial(attend, policy="triton")}


def padded(normal: Normal, tokens: int, heads: int) -> Contenders:
    real_BS = real_slots(tokens, "left")
    qkv = [normal(*real_BS.shape, heads, 128) for _ in "qkv"]
    real_BS, attend = real_BS.to(qkv[0].device), attnpin.Attention(POLICY, causal=True)
    tight = [attnpin.unpad(x, real_BS, tight=True) for x in qkv]
    layout = {"cu_seqlens_q": tight[0].cu_seqlens, "max_seqlen_q": tight[0].max_seqlen}
    last = tight[0].max_seqlen  # the first row has no padding, and stands for the result
    return {
        OURS: lambda: attend(*qkv, key_mask=real_BS)[0],
        "packed": lambda: attend(*(x.values for x in tight), **layout)[:last],
    }


def product(normal: Normal, rows: int, width: int) -> Contenders:
    x, weight = normal(rows, width), normal(width, width)
    return {OURS: partial(ops.linear, x, weight), "cublas": partial(functional.linear, x, weight)}


def delta_rule(normal: Normal, tokens: int, heads: int, width: int) -> Contenders:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    qkv = [normal(2, tokens, heads, width).requires_grad_() for _ in "qkv"]
    gates = -0.1 * normal(2, tokens, heads).float().abs(), normal(2, tokens, heads).sigmoid()
    upstream = normal(2, tokens, heads, width)

    def step(rule: Callable[..., Tensor]) -> Tensor:
        return torch.autograd.grad(rule(*qkv, *gates), qkv, upstream)[2]

    def chunked(*inputs: Tensor) -> Tensor:
        return torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]

    ours = partial(ops.gated_delta_rule, normalize_qk=True)
    return {OURS: partial(step, ours), "transformers": partial(step, chunked)}


class Benchmark(NamedTuple):
    name: str
    target: float | None  # the share of the fastest peer's speed to reach on an H100
    contenders: Callable[..., Contenders]
    sizes: tuple[Any, ...]
    calls: int = 40  # for each timing


BENCHMARKS = (
    Benchmark("causal forward, 8,192 tokens", 0.8, causal, (2, 8192, 16, False)),
    Benchmark("causal forward and backward", 0.7, causal, (2, 8192, 16, True)),
    Benchmark("decode, batch 32, 4,096 keys", 0.9, decode, (32, 4096, 8)),
    Benchmark("linear, 8,192 rows", 0.85, product, (8192, 4096)),
    Benchmark("linear, 32 rows", None, product, (32, 4096)),
    Benchmark("decode, batch 1, 32,768 keys", None, decode, (1, 32768, 8)),
    Benchmark("window of 1,024 in 8,192 tokens", None, window, (8192, 8, 1024)),
    Benchmark("half padding in 8 x 1,024 tokens", None, padded, (1024, 8)),
    Benchmark("gated delta rule, with backward", None, delta_rule, (2048, 16, 128), calls=1),
)


def _repeated(contender: Callable[[], Tensor], device: str, calls: int) -> Run:
    """Timed by the wall clock, so that the host's share counts where the GPU outruns it."""

    def run() -> None:
        for _ in range(calls):
            contender()
        torch.get_device_module(device).synchronize()

    return run


def usable_peers(contenders: Contenders) -> tuple[Contenders, dict[str, str]]:
    """Runs everything once. Raises if our result is not the peers'."""
    ours = contenders[OURS]().flatten().float()
    usable, refused = {}, {}
    for name in sorted(contenders.keys() - {OURS}):
        try:
            theirs = contenders[name]().flatten().float()
        except RuntimeError as error:
            refused[name] = str(error).partition("\n")[0]
            continue
        gap = float((ours - theirs).norm() / theirs.norm())
        if not gap < 0.02:
            raise ValueError(f"our result is {gap:.1%} away from {name}'s")
        usable[name] = contenders[name]
    if not usable:
        raise RuntimeError(f"no peer can run here: {refused}")
    return usable, refused


def _contenders(benchmark: Benchmark, device: str) -> Contenders:
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    return benchmark.contenders(normal, *benchmark.sizes)


def measure(benchmark: Benchmark, device: str, budget_s: float = 1.0) -> dict[str, Any]:
    calls = benchmark.calls
    row: dict[str, Any] = {"name": benchmark.name, "target": benchmark.target}
    try:
        contenders = _contenders(benchmark, device)
        peers, refused = usable_peers(contenders)
        runs = {name: _repeated(contenders[name], device, calls) for name in (OURS, *peers)}
        timings = interleave(runs, budget_s)
    except Exception as error:
        traceback.print_exc()
        return row | {"error": f"{type(error).__name__}: {error}".replace("\n", " ")}
    medians = {name: 1000 * timing.median_s / calls for name, timing in timings.items()}
    spreads = {name: timing.spread for name, timing in timings.items()}
    peer = min(peers, key=medians.__getitem__)
    speed = medians[peer] / medians[OURS]
    met = None if benchmark.target is None else speed >= benchmark.target
    found = {"peer": peer, "speed": speed, "met": met, "milliseconds": medians}
    return row | found | {"spreads": spreads, "refused": refused}


def main(benchmarks: tuple[Benchmark, ...], file: str | None = None) -> int:
    rows = []
    for benchmark in benchmarks:
        if file is None:
            _contenders(benchmark, "cuda")[OURS]()
            continue
        rows.append(measure(benchmark, "cuda"))
        Path(file).write_text(json.dumps({"benchmarks": rows}))  # each time: the next may hang
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main(BENCHMARKS, *sys.argv[1:]))
