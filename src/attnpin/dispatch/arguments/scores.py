"""The tensors that change scores: sinks, ALiBi slopes, mask and bias."""

import torch
from torch import Tensor

from attnpin.dispatch.arguments.operands import FLOATS, check_tensor


def checked_sinks(sinks: Tensor, q: Tensor, heads: int) -> Tensor:
    _check_float("sinks", sinks, q, "Pass sinks.float().")
    if sinks.shape != (heads,):
        raise ValueError(
            f"sinks has shape {list(sinks.shape)}; it must be [{heads}], one for each query head."
        )
    return sinks


def checked_slopes(slopes: Tensor, q: Tensor, batch: int, heads: int) -> Tensor:
    _check_float("alibi_slopes", slopes, q, "Pass alibi_slopes.float().")
    if slopes.shape != ((heads,) if slopes.ndim == 1 else (batch, heads)):
        raise ValueError(
            f"alibi_slopes has shape {list(slopes.shape)}; it must be [heads] or [batch, heads], "
            f"here [{heads}] or [{batch}, {heads}]."
        )
    return slopes


def checked_mask(mask: Tensor, q: Tensor, slots: int) -> Tensor:
    check_tensor("mask", mask, q.device)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"mask is {mask.dtype}; it must be boolean, true where a key is visible. Pass an "
            "additive float mask as bias, and a [batch, keys] padding mask as key_mask."
        )
    return _over_scores("mask", mask, q, slots)


def checked_bias(bias: Tensor, q: Tensor, slots: int) -> Tensor:
    _check_float("bias", bias, q, "Pass a boolean tensor as mask.")
    return _over_scores("bias", bias, q, slots)


def _check_float(name: str, x: Tensor, q: Tensor, remedy: str) -> None:
    check_tensor(name, x, q.device)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} is {x.dtype}; it must be floating point. {remedy}")


def _over_scores(name: str, x: Tensor, q: Tensor, slots: int) -> Tensor:
    full = [q.shape[0], q.shape[2], q.shape[1], slots]
    shape = [1] * (4 - x.ndim) + list(x.shape)
    if x.ndim > 4 or any(shape[i] != full[i] and shape[i] != 1 for i in range(4)):
        raise ValueError(
            f"{name} has shape {list(x.shape)}, which doesn't broadcast to [batch, heads, queries, "
            f"keys], here {full}. Pass a [batch, keys] padding mask as key_mask."
        )
    return x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]
