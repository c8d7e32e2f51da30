"""Differentiable, compilable operators that give a token the same bits in any batch."""

from attnpin.ops.convolution import causal_conv1d
from attnpin.ops.functional import (
    gelu,
    grouped_matmul,
    layer_norm,
    linear,
    log_softmax,
    matmul,
    rms_norm,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from attnpin.ops.scans import gated_delta_rule, mamba2_scan
from attnpin.ops.sequences import StatePool

__all__ = [
    "StatePool",
    "causal_conv1d",
    "gated_delta_rule",
    "gelu",
    "grouped_matmul",
    "layer_norm",
    "linear",
    "log_softmax",
    "mamba2_scan",
    "matmul",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
