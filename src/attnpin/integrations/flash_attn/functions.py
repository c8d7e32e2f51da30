"""The dense and packed functions, and their forms that take q, k and v stacked."""

from typing import Any

import torch
from torch import Tensor

from attnpin.dispatch.api import attention
from attnpin.dispatch.arguments.operands import check_is_tensor
from attnpin.dispatch.arguments.scalars import checked_window, is_plain
from attnpin.records.call import NO_WINDOW
from attnpin.records.policy import Policy

_DETERMINISTIC = Policy(deterministic=True)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is `[B, Q, H, D]`; k and v are `[B, K, Hkv, D]`."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(q, k, v, options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is `[B, K, 2, Hkv, D]`."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    k, v = _unstack("kv", kv, 5)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `[B, S, 3, H, D]`."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    q, k, v = _unstack("qkv", qkv, 5)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q is `[Tq, H, D]`; k and v are `[Tk, Hkv, D]`, or pages if there is a `block_table`."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    layout = {
        "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_q": number(max_seqlen_q),
        "max_seqlen_k": number(max_seqlen_k),
    }
    if block_table is None:
        return _attend(q, k, v, options, return_attn_probs, cu_seqlens_k=cu_seqlens_k, **layout)
    for name, x in (("q", q), ("k", k), ("v", v), ("cu_seqlens_k", cu_seqlens_k)):
        check_is_tensor(name, x)
    layout |= {"block_table": block_table, "kv_lens": cu_seqlens_k.diff()}
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return _attend(q, k, v, options, return_attn_probs, **layout)
    found = _attend(q.detach(), k.detach(), v.detach(), options, return_attn_probs, **layout)
    if return_attn_probs:
        return _NoBackward.apply(found[0], q, k, v), *found[1:]
    return _NoBackward.apply(found, q, k, v)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is `[Tk, 2, Hkv, D]`."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    layout = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    k, v = _unstack("kv", kv, 4)
    return flash_attn_varlen_func(q, k, v, *(layout + options), return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `[T, 3, H, D]`."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    layout = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    q, k, v = _unstack("qkv", qkv, 4)
    return flash_attn_varlen_func(q, k, v, *(layout + options), return_attn_probs)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], probabilities: bool, **layout: Any
) -> Any:
    dropout_p, scale, causal, window_size, softcap, alibi_slopes, deterministic = options
    if probabilities and dropout_p:
        raise ValueError(
            f"return_attn_probs with dropout_p={dropout_p} asks for FlashAttention's own dropout "
            "mask, which no other kernel has. Leave one of the two out."
        )
    found = attention(
        q,
        k,
        v,
        causal=causal,
        **score_keywords(window_size, scale, softcap),
        alibi_slopes=alibi_slopes,
        dropout_p=dropout_p,
        return_lse=probabilities,
        policy=_DETERMINISTIC if deterministic else None,
        **layout,
    )
    return (*found, q.new_empty(0)) if probabilities else found


def score_keywords(window_size: Any, scale: Any, softcap: Any) -> dict[str, Any]:
    """FlashAttention takes a tensor for a number, and a negative window side or softcap for none.

    Anything else is left for `attention` to check.
    """
    window_size = number(window_size)
    if isinstance(window_size, (tuple, list)):
        window_size = [_at_least(-1, side) for side in window_size]
    return {
        "window_size": NO_WINDOW if window_size is None else checked_window(window_size),
        "scale": number(scale),
        "softcap": _at_least(0, softcap),
    }


def number(value: Any) -> Any:
    """Python's own value in place of a tensor's or NumPy's."""
    return value.tolist() if not is_plain(value) and hasattr(value, "ndim") else value


def _at_least(lowest: int, value: Any) -> Any:
    value = number(value)
    return lowest if isinstance(value, (int, float)) and value < lowest else value


def _unstack(name: str, stacked: Tensor, ndim: int) -> tuple[Tensor, ...]:
    check_is_tensor(name, stacked)
    if stacked.ndim != ndim or stacked.shape[-3] != len(name):
        rows = "batch, tokens" if ndim == 5 else "tokens"
        raise ValueError(
            f"{name} has shape {list(stacked.shape)}; it must be [{rows}, {len(name)}, heads, dim]."
        )
    return stacked.unbind(-3)


class _NoBackward(torch.autograd.Function):
    """FlashAttention takes paged inputs that require gradients; only using those is an error."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise ValueError("Attention with a block_table has no gradients. Train on packed keys.")


def check_range(name: str, x: Tensor, highest: int, remedy: str) -> None:
    if x.is_cpu and x.numel() and not torch.compiler.is_compiling():
        for value in map(int, x.aminmax()):
            if not 0 <= value <= highest:
                raise ValueError(f"{name} is {value}, outside 0 to {highest}. {remedy}")
