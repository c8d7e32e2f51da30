"""torch's `scaled_dot_product_attention`, with its own meaning, on `attnpin.attention`.

L counts queries and S keys, as in torch's documentation.
"""

import math

import torch
from torch import Tensor

from attnpin.dispatch.api import attention
from attnpin.dispatch.environment import Resolved
from attnpin.invariance.refusals import dropout_refusal
from attnpin.records.errors import BackendError


def scaled_dot_product_attention(
    policy: Resolved,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p and policy.invariant:
        raise dropout_refusal(dropout_p)
    if query.is_nested or key.is_nested:
        raise BackendError(
            "A pinned module passes nested tensors to scaled_dot_product_attention. Call "
            "attnpin.attention with cu_seqlens_q instead."
        )
    from_the_end = False
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        from_the_end = attn_mask.variant.name == "LOWER_RIGHT"  # type: ignore[attr-defined]
        attn_mask, is_causal = None, True
    leading = _leading_shape(query, key, value, enable_gqa)
    q = _as_batch(query, leading).transpose(1, 2)
    k, v = (_as_batch(x, _shared(leading, key, value)).transpose(1, 2) for x in (key, value))
    if attn_mask is not None and len(leading) > 2:
        attn_mask = _as_batch(attn_mask, leading)
    queries, keys = q.shape[1], k.shape[1]
    # torch aligns a causal mask with the first key, and attnpin with the last.
    if is_causal and not from_the_end and keys > queries:
        k, v = k[:, :queries], v[:, :queries]
        attn_mask = None if attn_mask is None else attn_mask[..., :queries]
    elif is_causal and not from_the_end and keys < queries:
        attn_mask, is_causal = _with_triangle(attn_mask, queries, keys, q.device), False
    boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    out = attention(
        q,
        k,
        v,
        causal=bool(is_causal),
        scale=scale,
        mask=attn_mask if boolean else None,
        bias=None if boolean else attn_mask,
        dropout_p=dropout_p,
        policy=policy,
    )
    out = out.transpose(1, 2).reshape(*leading, queries, value.shape[-1])
    return out.contiguous() if query.is_contiguous() else out  # torch's follows the query's layout


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's dimensions before L. The last of them counts heads."""
    shapes = [x.shape[:-2] for x in (query, key, value)]
    if enable_gqa:
        shapes[1:] = [torch.Size((*shape[:-1], 1)) for shape in shapes[1:]]
    return tuple(torch.broadcast_shapes(*shapes))


def _shared(leading: tuple[int, ...], key: Tensor, value: Tensor) -> tuple[int, ...]:
    """The same for keys and values, whose heads may be fewer."""
    heads = max(x.shape[-3] if x.ndim > 2 else 1 for x in (key, value))
    return (*leading[:-1], heads) if leading else ()


def _as_batch(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    """`[batch, heads, rows, columns]`."""
    x = x.expand(*leading, *x.shape[-2:])
    return x.reshape(math.prod(leading[:-1]), leading[-1] if leading else 1, *x.shape[-2:])


def _with_triangle(mask: Tensor | None, queries: int, keys: int, device: torch.device) -> Tensor:
    visible_LS = torch.ones(queries, keys, dtype=torch.bool, device=device).tril()
    if mask is None:
        return visible_LS
    return mask & visible_LS if mask.dtype == torch.bool else mask.where(visible_LS, -torch.inf)
