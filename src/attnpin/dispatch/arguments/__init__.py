"""Check a call's types, shapes, dtypes and devices, and put its arguments in one form.

This runs on every call and under Dynamo: an argument left at its default costs one comparison.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnpin.dispatch.arguments.layouts import (
    check_layout_is_one,
    check_no_gradients,
    checked_key_mask,
    count_sequences,
    index_shape,
    refuse_without_boundaries,
)
from attnpin.dispatch.arguments.operands import check_is_tensor, check_shapes, checked_operands
from attnpin.dispatch.arguments.scalars import (
    checked_bound,
    checked_dropout,
    checked_flag,
    checked_number,
    checked_softcap,
    checked_window,
)
from attnpin.dispatch.arguments.scores import (
    checked_bias,
    checked_mask,
    checked_sinks,
    checked_slopes,
)
from attnpin.records.call import NO_WINDOW, Call


def checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    window_size: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    key_mask: Tensor | None = None,
    kv_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
) -> Call:
    """`attention`'s arguments as a `Call`, with q, k and v cast as autocast asks."""
    q, k, v = checked_operands(q, k, v)
    packed, paged = cu_seqlens_q is not None, block_table is not None
    q_shape, k_shape = q.shape, k.shape
    check_shapes(q_shape, k_shape, v.shape, packed, paged)

    batch, device = q_shape[0], q.device
    if packed or paged:
        check_layout_is_one(packed, paged, key_mask, kv_lens, cu_seqlens_k, mask, bias)
    if cu_seqlens_q is not None:
        batch = count_sequences(cu_seqlens_q, cu_seqlens_k, device)
        if cu_seqlens_k is None and not paged:
            cu_seqlens_k = cu_seqlens_q
            max_seqlen_k = max_seqlen_q if max_seqlen_k is None else max_seqlen_k
    elif cu_seqlens_k is not None or max_seqlen_q is not None or max_seqlen_k is not None:
        refuse_without_boundaries(cu_seqlens_k, max_seqlen_q, max_seqlen_k, paged)

    slots = k_shape[1]
    if kv_lens is not None:
        index_shape("kv_lens", kv_lens, device, 1, batch, "[batch]")
    if block_table is not None:
        _, pages = index_shape("block_table", block_table, device, 2, batch, "[batch, max_pages]")
        if torch.is_grad_enabled():
            check_no_gradients(q, k, v, sinks, alibi_slopes, bias)
        slots = slots * pages

    heads = q_shape[-2]
    return Call(
        q,
        k,
        v,
        q_shape[-1] ** -0.5 if scale is None else checked_number("scale", scale),
        causal if causal is True or causal is False else checked_flag("causal", causal),
        NO_WINDOW if window_size is None else checked_window(window_size),
        0.0 if softcap is None else checked_softcap(softcap),
        None if sinks is None else checked_sinks(sinks, q, heads),
        None if alibi_slopes is None else checked_slopes(alibi_slopes, q, batch, heads),
        None if mask is None else checked_mask(mask, q, slots),
        None if bias is None else checked_bias(bias, q, slots),
        0.0 if type(dropout_p) is float and dropout_p == 0.0 else checked_dropout(dropout_p),
        None if key_mask is None else checked_key_mask(key_mask, device, batch, slots),
        kv_lens,
        block_table,
        cu_seqlens_q,
        cu_seqlens_k,
        None if max_seqlen_q is None else checked_bound("max_seqlen_q", max_seqlen_q),
        None if max_seqlen_k is None else checked_bound("max_seqlen_k", max_seqlen_k),
        False if return_lse is False else checked_flag("return_lse", return_lse),
    )


_SCALARS: dict[str, Callable[[Any], Any]] = {
    "causal": partial(checked_flag, "causal"),
    "window_size": checked_window,
    "scale": partial(checked_number, "scale"),
    "softcap": checked_softcap,
    "dropout_p": checked_dropout,
    "max_seqlen_q": partial(checked_bound, "max_seqlen_q"),
    "max_seqlen_k": partial(checked_bound, "max_seqlen_k"),
    "return_lse": partial(checked_flag, "return_lse"),
}


def checked_default(name: str, value: Any) -> Any:
    """One keyword, checked as far as it can be before q, k and v are known."""
    if name in _SCALARS:
        return _SCALARS[name](value)
    check_is_tensor(name, value)
    return value
