"""Token logprobs that don't depend on how many rows are scored together."""

import math
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.ops import devices

_FLOAT32 = torch.finfo(torch.float32)


def _allocate(logits_RV: Tensor, *_: Any) -> tuple[Tensor, ...]:
    out = logits_RV.new_empty(logits_RV.shape[0], dtype=torch.float32)
    return out, out.new_empty(logits_RV.shape[0], 2)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: tuple[Tensor, Tensor]) -> None:
    logits, tokens, ctx.temperature = inputs
    ctx.save_for_backward(logits, tokens, output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, tokens, statistics = ctx.saved_tensors
    return _gradient(logits, tokens, ctx.temperature, statistics, grad), None, None


_logprobs = operator(
    "logprobs(Tensor logits, Tensor tokens, float temperature) -> (Tensor, Tensor)",
    lambda logits, *rest: devices.primitives(logits).logprobs(logits, *rest),
    _allocate,
    _save,
    _backward,
)
_gradient = operator(
    "logprobs_gradient(Tensor logits, Tensor tokens, float temperature, Tensor statistics, "
    "Tensor grad) -> Tensor",
    lambda logits, *rest: devices.primitives(logits).logprobs_gradient(logits, *rest),
    lambda logits, *rest: logits.new_empty(logits.shape),
)


def check_temperature(temperature: float) -> None:
    if isinstance(temperature, bool) or not isinstance(temperature, (int, float)):
        raise TypeError(f"temperature is {temperature!r}. Pass a Python number.")
    if not _FLOAT32.tiny <= temperature <= _FLOAT32.max:
        raise ValueError(
            f"temperature is {temperature}, but must be positive and finite. "
            "For greedy decoding, score at temperature 1."
        )


def logprobs(logits: Tensor, tokens: Tensor, *, temperature: float = 1.0) -> Tensor:
    """The float32 logprob of each of `tokens` `[...]` under `logits / temperature` `[..., V]`.

    Nothing is shifted: `logits[i]` must be the distribution that `tokens[i]` was drawn from.
    """
    for name, value in (("logits", logits), ("tokens", tokens)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}. Pass a tensor.")
    devices.check_float("logits", logits)
    if tokens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"tokens is {tokens.dtype}. Pass int32 or int64 token ids.")
    if logits.ndim == 0 or tokens.shape != logits.shape[:-1]:
        raise ValueError(
            f"tokens is {tuple(tokens.shape)} and logits {tuple(logits.shape)}, but logits needs "
            "tokens' shape and then the vocabulary. For next tokens, pass logits[:, :-1] and "
            "tokens[:, 1:]."
        )
    if tokens.device != logits.device:
        raise ValueError(
            f"tokens is on {tokens.device} and logits on {logits.device}. Move tokens."
        )
    check_temperature(temperature)
    rows = math.prod(tokens.shape)
    logits_RV, tokens_R = logits.reshape(rows, logits.shape[-1]), tokens.reshape(rows).long()
    return _logprobs(logits_RV, tokens_R, float(temperature))[0].view(tokens.shape)
