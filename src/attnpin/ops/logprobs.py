"""Token logprobs that don't depend on how many rows are scored together."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.operator import operator
from attnpin.ops import devices
from attnpin.ops.banning import BannedTokens, require, without_banned

Temperature = float | Sequence[float] | Tensor

_FLOAT32 = torch.finfo(torch.float32)
_GREEDY = "For greedy decoding, score at temperature 1."


def _allocate(logits_RV: Tensor, *_: Any) -> tuple[Tensor, ...]:
    out = logits_RV.new_empty(logits_RV.shape[0], dtype=torch.float32)
    return out, out.new_empty(logits_RV.shape[0], 2)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Any], output: tuple[Tensor, Tensor]) -> None:
    logits, tokens, ctx.temperature = inputs
    ctx.save_for_backward(logits, tokens, output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(gradient: Any, ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, tokens, statistics = ctx.saved_tensors
    return gradient(logits, tokens, ctx.temperature, statistics, grad), None, None


def _kernel(logits_RV: Tensor, tokens_R: Tensor, temperature: Any) -> tuple[Tensor, Tensor]:
    if logits_RV.is_cpu and isinstance(temperature, Tensor):
        # The CPU's kernels begin with this very division.
        logits_RV, temperature = logits_RV / temperature[:, None], 1.0
    return devices.primitives(logits_RV).logprobs(logits_RV, tokens_R, temperature)


def _gradient_kernel(
    logits_RV: Tensor, tokens_R: Tensor, temperature: Any, statistics: Tensor, grad_R: Tensor
) -> Tensor:
    dtype, kernels = logits_RV.dtype, devices.primitives(logits_RV)
    if logits_RV.is_cpu and isinstance(temperature, Tensor):
        logits_RV, grad_R, temperature = logits_RV / temperature[:, None], grad_R / temperature, 1.0
    return kernels.logprobs_gradient(logits_RV, tokens_R, temperature, statistics, grad_R).to(dtype)


def _define(name: str, temperature_type: str) -> Callable[..., Any]:
    arguments = f"Tensor logits, Tensor tokens, {temperature_type} temperature"
    gradient = operator(
        f"{name}_gradient({arguments}, Tensor statistics, Tensor grad) -> Tensor",
        _gradient_kernel,
        lambda logits, *rest: logits.new_empty(logits.shape),
    )
    schema = f"{name}({arguments}) -> (Tensor, Tensor)"
    return operator(schema, _kernel, _allocate, _save, partial(_backward, gradient))


_logprobs = _define("logprobs", "float")
_logprobs_by_row = _define("logprobs_by_row", "Tensor")


def logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: Temperature = 1.0,
    sampling_mask: Tensor | None = None,
    banned_tokens: BannedTokens = None,
) -> Tensor:
    """The float32 logprob of each of `tokens` `[...]` under `logits / temperature` `[..., V]`.

    Nothing is shifted: `logits[i]` must be the distribution that `tokens[i]` was drawn from.

    Args:
        temperature: a number, or one for each row: the shape of `tokens`, or its leading
            dimensions. A row gets the bits that the same number would give it alone.
        sampling_mask: `[..., K]`, the ids that each token was drawn among, in any order, padded
            with -1. The logprob is normalised over them, and is -inf for any other token. A row
            with no id stands for the whole vocabulary.
        banned_tokens: ids that can never be drawn, such as a padded vocabulary's. The logprob is
            normalised over the rest, and is -inf for one of these.
    """
    _check_operands(logits, tokens)
    if hasattr(logits, "across_ranks"):  # one rank's part of a vocabulary, as Megatron's head gives
        return logits.across_ranks(tokens, temperature, sampling_mask, banned_tokens)
    rows = math.prod(tokens.shape)
    logits_RV, tokens_R = logits.reshape(rows, logits.shape[-1]), tokens.reshape(rows).long()
    logits_RV = without_banned(logits_RV, banned_tokens)
    if sampling_mask is not None:
        check_sampling_mask(sampling_mask, tokens)
        logits_RV = _truncated(logits_RV, sampling_mask.reshape(rows, sampling_mask.shape[-1]))
    temperature = temperature_for(temperature, tokens)
    if isinstance(temperature, Tensor):
        return _logprobs_by_row(logits_RV, tokens_R, temperature.reshape(rows))[0].view_as(tokens)
    return _logprobs(logits_RV, tokens_R, temperature)[0].view_as(tokens)


def entropy(
    logits: Tensor, *, temperature: Temperature = 1.0, banned_tokens: BannedTokens = None
) -> Tensor:
    """Of the distribution that `logprobs` reads: float32, `[...]`. Its bits are not promised."""
    temperature = temperature_for(temperature, logits[..., 0])
    divisor = temperature[..., None] if isinstance(temperature, Tensor) else temperature
    tempered = without_banned(logits, banned_tokens).float() / divisor
    every = tempered.log_softmax(-1).clamp(min=-1e4)  # 0 * -inf is NaN
    return -(every.exp() * every).sum(-1)


def _truncated(logits_RV: Tensor, ids_RK: Tensor) -> Tensor:
    """Summing over the whole vocabulary is what keeps the ids' order and padding from mattering."""
    size = logits_RV.shape[1]
    require(
        (ids_RK >= -1) & (ids_RK < size),
        ids_RK,
        "sampling_mask holds {}, but takes ids of the logits' vocabulary, and -1 for padding.",
    )
    # Padding lands in an extra first column.
    hidden_RV = (ids_RK >= 0).any(1, keepdim=True).repeat(1, size + 1)
    hidden_RV = hidden_RV.scatter_(1, ids_RK.long() + 1, False)[:, 1:]
    return logits_RV.masked_fill(hidden_RV, -math.inf)


def check_temperature(temperature: Any) -> None:
    if isinstance(temperature, bool) or not isinstance(temperature, (int, float)):
        raise TypeError(f"temperature is {temperature!r}. Pass a Python number.")
    if not _FLOAT32.tiny <= temperature <= _FLOAT32.max:
        raise ValueError(
            f"temperature is {temperature}, but must be positive and finite. {_GREEDY}"
        )


def temperature_for(temperature: Temperature, tokens: Tensor) -> float | Tensor:
    """Checked: a float, or a float32 tensor with the shape and device of `tokens`."""
    if isinstance(temperature, (list, tuple)):
        for one in temperature:
            check_temperature(one)
        temperature = torch.tensor(temperature, dtype=torch.float32, device=tokens.device)
    if not isinstance(temperature, Tensor):
        check_temperature(temperature)
        return float(temperature)  # type: ignore[arg-type]
    if temperature.dtype == torch.bool or temperature.is_complex() or temperature.requires_grad:
        raise TypeError(
            f"temperature is {temperature.dtype}, with requires_grad={temperature.requires_grad}. "
            "Pass real numbers, detached: it gets no gradient."
        )
    sizes = zip(temperature.shape, tokens.shape, strict=False)
    if temperature.ndim > tokens.ndim or any(given not in (1, full) for given, full in sizes):
        raise ValueError(
            f"temperature is {tuple(temperature.shape)} and the tokens {tuple(tokens.shape)}. "
            "Give one for each row, or for each token."
        )
    _check_device("temperature", temperature, tokens)
    temperature = temperature.float()
    require(
        (temperature >= _FLOAT32.tiny) & (temperature <= _FLOAT32.max),
        temperature,
        "temperature holds {}, but must be positive and finite. " + _GREEDY,
    )
    return temperature[(..., *[None] * (tokens.ndim - temperature.ndim))].expand_as(tokens)


def check_sampling_mask(sampling_mask: Tensor, tokens: Tensor) -> None:
    _check_ids("sampling_mask", sampling_mask)
    if sampling_mask.ndim == 0 or sampling_mask.shape[:-1] != tokens.shape:
        raise ValueError(
            f"sampling_mask is {tuple(sampling_mask.shape)} and the tokens {tuple(tokens.shape)}, "
            "but it needs the tokens' shape and then a dimension of ids. Where a token has none, "
            "as in a prompt, fill it with -1."
        )
    _check_device("sampling_mask", sampling_mask, tokens)


def _check_operands(logits: Tensor, tokens: Tensor) -> None:
    if not isinstance(logits, Tensor):
        raise TypeError(f"logits is a {type(logits).__name__}. Pass a tensor.")
    devices.check_float("logits", logits)
    _check_ids("tokens", tokens)
    if logits.ndim == 0 or tokens.shape != logits.shape[:-1]:
        raise ValueError(
            f"tokens is {tuple(tokens.shape)} and logits {tuple(logits.shape)}, but logits needs "
            "tokens' shape and then the vocabulary. For next tokens, pass logits[:, :-1] and "
            "tokens[:, 1:]."
        )
    _check_device("tokens", tokens, logits)


def _check_ids(name: str, ids: Tensor) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(f"{name} is a {type(ids).__name__}. Pass a tensor.")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {ids.dtype}. Pass int32 or int64 token ids.")


def _check_device(name: str, x: Tensor, other: Tensor) -> None:
    if x.device != other.device:
        raise ValueError(f"{name} is on {x.device} and the rest on {other.device}. Move {name}.")
