"""The recurrent operators beside the PyTorch code that transformers runs on a CPU."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from attnpin import ops
from attnpin.backends.limits import show
from attnpin.bench.attention import Sizes
from attnpin.bench.work import OURS, Run, Work

HEADS, DIM = 16, 128
STOCK = "transformers"


def _stock(model_type: str, name: str) -> Any:
    """Without the wrapper that looks for a GPU kernel."""
    from attnpin.hf.mixers.cloning import bare

    modeling = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    return bare(getattr(modeling, name))


def _normal(dtype: torch.dtype) -> Callable[..., Tensor]:
    rng = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=rng).to(dtype)


def _run(function: Callable[..., Tensor], inputs: list[Tensor], training: bool) -> Run:
    if not training:
        return partial(function, *inputs)
    leaves = [x.detach().requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(function(*leaves), leaves, inputs[0])


def _work(
    name: str,
    sizes: Sizes,
    draw: Callable[[Callable[..., Tensor], int], list[Tensor]],
    functions: dict[str, Callable[..., Tensor]],
) -> Iterator[Work]:
    """The first of the inputs that `draw` gives has the output's shape."""
    length = sizes.sparse_length // 4
    for training, dtype in itertools.product((False, True), sizes.dtypes):
        inputs = draw(_normal(dtype), length)
        shape = " x ".join(map(str, inputs[0].shape[2:]))
        runs = {who: _run(function, inputs, training) for who, function in functions.items()}
        group = f"{name}, forward + backward" if training else f"{name}, forward"
        yield Work(group, f"{show(dtype)}, {length} tokens, {shape}", runs)


def _delta_inputs(normal: Callable[..., Tensor], length: int, heads: int = HEADS) -> list[Tensor]:
    g, beta = normal(1, length, heads).float().abs() * -0.1, normal(1, length, heads).sigmoid()
    return [*(normal(1, length, heads, DIM) for _ in "qkv"), g, beta]


def delta_rule(sizes: Sizes) -> Iterator[Work]:
    chunked = _stock("qwen3_5", "torch_chunk_gated_delta_rule")
    functions: dict[str, Callable[..., Tensor]] = {
        OURS: partial(ops.gated_delta_rule, normalize_qk=True),
        STOCK: lambda *inputs: chunked(*inputs, use_qk_l2norm_in_kernel=True)[0],
    }
    yield from _work("gated delta rule", sizes, _delta_inputs, functions)
    inputs = _delta_inputs(_normal(torch.float32), sizes.longest, heads=1)
    each = inputs[0].nbytes  # q, k, v, out and their gradients are all this large
    yield Work(
        "gated delta rule, memory of forward + backward",
        f"float32, {sizes.longest} tokens, 1 x {DIM}",
        {who: _run(function, inputs, True) for who, function in functions.items()},
        tensor_bytes=8 * each,
        result_bytes=4 * each,
    )


def mamba2(sizes: Sizes) -> Iterator[Work]:
    def draw(normal: Callable[..., Tensor], length: int) -> list[Tensor]:
        x, dt = normal(1, length, 2 * HEADS, DIM // 2), normal(1, length, 2 * HEADS) - 3
        return [x, dt, -normal(2 * HEADS).float().abs(), *(normal(1, length, 1, DIM) for _ in "BC")]

    chunked = _stock("nemotron_h", "mamba2_chunk_scan")
    functions: dict[str, Callable[..., Tensor]] = {
        OURS: partial(ops.mamba2_scan, dt_softplus=True),
        STOCK: partial(chunked, chunk_size=64, dt_softplus=True),  # faster than models' 128 or 256
    }
    return _work("Mamba-2 scan", sizes, draw, functions)


def convolution(sizes: Sizes) -> Iterator[Work]:
    def draw(normal: Callable[..., Tensor], length: int) -> list[Tensor]:
        return [normal(1, length, 3 * HEADS * DIM), normal(3 * HEADS * DIM, 4)]

    convolve = _stock("qwen3_5", "causal_conv1d_fn")
    functions: dict[str, Callable[..., Tensor]] = {
        OURS: partial(ops.causal_conv1d, activation="silu"),
        STOCK: lambda x, weight: convolve(x.mT, weight, activation="silu").mT,
    }
    return _work("causal convolution", sizes, draw, functions)
