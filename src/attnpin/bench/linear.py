"""The float32 linear layer, beside torch's, which is MKL's on x86."""

from collections.abc import Iterator
from functools import partial

import torch

from attnpin import ops
from attnpin.bench.attention import Sizes
from attnpin.bench.work import OURS, Run, Work

# Rows, inputs and outputs. The first two are a small model's feed-forward layers.
SHAPES = ((512, 576, 1536), (512, 1536, 576), (512, 4096, 4096), (2048, 2048, 2048))


def linear(sizes: Sizes) -> Iterator[Work]:
    rng = torch.Generator().manual_seed(0)
    peer = "MKL" if torch.backends.mkl.is_available() else "torch"
    for rows, *widths in SHAPES:
        inputs, outputs = (width // sizes.narrowing for width in widths)
        x, weight = (torch.randn(count, inputs, generator=rng) for count in (rows, outputs))
        contenders: dict[str, Run] = {
            OURS: partial(ops.linear, x, weight),
            peer: partial(torch.nn.functional.linear, x, weight),
        }
        case = f"float32, {rows} rows, {inputs} to {outputs}"
        yield Work("linear", case, contenders, flops=2 * rows * inputs * outputs)
