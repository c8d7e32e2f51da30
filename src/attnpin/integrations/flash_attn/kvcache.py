"""Decoding against a cache that is appended to in place."""

from typing import Any

import torch
from torch import Tensor

from attnpin.dispatch import routing
from attnpin.dispatch.api import attention
from attnpin.dispatch.arguments import checked_call
from attnpin.dispatch.arguments.layouts import INDICES
from attnpin.dispatch.arguments.operands import check_is_tensor
from attnpin.dispatch.environment import resolve
from attnpin.dispatch.indices import check_indices
from attnpin.integrations.flash_attn.functions import check_range, number, score_keywords
from attnpin.integrations.flash_attn.layers.rotary import rotated
from attnpin.records.call import NO_WINDOW

_INTEGERS: tuple[Any, ...] = (int, torch.SymInt)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches from slot `cache_seqlens`, then attend. No gradients.

    `num_splits` tunes FlashAttention's kernel and changes no meaning; each backend here divides
    its own work. For the invariance that `num_splits=1` is used for, set `ATTNPIN_INVARIANT=1`.
    """
    _check_combination(k, v, rotary_cos, rotary_sin, cache_seqlens)
    _check_dimensions(q=q, k_cache=k_cache, v_cache=v_cache)
    if k is not None:
        _check_dimensions(k=k, v=v)
    capacity = _capacity(k_cache, block_table)
    if cache_seqlens is None and block_table is not None:
        cache_seqlens = capacity
    cache_seqlens = _for_each_row(cache_seqlens, q)
    _check_rows(q, k_cache, capacity, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    keywords: dict[str, Any] = {
        "causal": causal,
        **score_keywords(window_size, softmax_scale, softcap),
        "alibi_slopes": alibi_slopes,
        "kv_lens": cache_seqlens,
        "block_table": block_table,
        "return_lse": return_softmax_lse,
    }
    if k is not None and v is not None and cache_seqlens is not None:
        keywords["kv_lens"] = cache_seqlens + k.shape[1]
        remedy = "Pass a larger cache."
        check_range("cache_seqlens plus the new tokens", keywords["kv_lens"], capacity, remedy)
        _check_new(q, k_cache, v_cache, k, v, keywords)
        slots_BS = cache_seqlens.long()[:, None] + torch.arange(k.shape[1], device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            # Unless order matters, FlashAttention puts every query at the first new position.
            step = int(causal or keywords["window_size"] != NO_WINDOW)
            at_BQ = cache_seqlens.long()[:, None] + step * torch.arange(q.shape[1], device=q.device)
            q = rotated(q, rotary_cos, rotary_sin, at_BQ, rotary_interleaved)
            k = rotated(k, rotary_cos, rotary_sin, slots_BS, rotary_interleaved)
        place = _place(slots_BS, k_cache.shape[1], cache_batch_idx, block_table)
        k_cache[place], v_cache[place] = k, v

    if block_table is None:
        rows = slice(q.shape[0]) if cache_batch_idx is None else cache_batch_idx
        k_cache, v_cache = k_cache[rows], v_cache[rows]
    if cache_leftpad is not None:
        k_cache, v_cache = _without_left_padding(k_cache, v_cache, cache_leftpad, keywords)
    return attention(q, k_cache, v_cache, **keywords)


def _capacity(k_cache: Tensor, block_table: Tensor | None) -> int:
    if block_table is None:
        return k_cache.shape[1]
    check_is_tensor("block_table", block_table)
    return k_cache.shape[1] * (block_table.shape[-1] if block_table.ndim else 1)


def _for_each_row(cache_seqlens: Any, q: Tensor) -> Tensor | None:
    """One length stands for the whole batch."""
    if isinstance(cache_seqlens, Tensor):
        return cache_seqlens if cache_seqlens.ndim else cache_seqlens.expand(q.shape[0])
    length = number(cache_seqlens)
    if isinstance(length, _INTEGERS):
        return q.new_full(q.shape[:1], length, dtype=torch.int32)
    return cache_seqlens


def _place(
    slots_BS: Tensor, page_size: int, cache_batch_idx: Tensor | None, block_table: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Where each new token goes in the caches' first two dimensions."""
    if block_table is not None:
        return block_table.long().gather(1, slots_BS // page_size), slots_BS % page_size
    if cache_batch_idx is not None:
        return cache_batch_idx.long()[:, None], slots_BS
    return torch.arange(slots_BS.shape[0], device=slots_BS.device)[:, None], slots_BS


def _without_left_padding(
    k: Tensor, v: Tensor, leftpad_B: Tensor, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Hide the padding, by adding to `keywords` and if need be by moving the keys."""
    batch, capacity = k.shape[:2]
    slots = torch.arange(capacity, device=k.device)
    placed = keywords["window_size"] != NO_WINDOW or keywords["alibi_slopes"] is not None
    if keywords["causal"] or not placed:
        keywords["key_mask"] = slots >= leftpad_B[:, None]
        return k, v
    # To FlashAttention a query that stands in the padding still sees the keys to its right.
    lengths = capacity if keywords["kv_lens"] is None else keywords["kv_lens"]
    keywords["kv_lens"] = lengths - leftpad_B
    place = torch.arange(batch, device=k.device)[:, None], (slots + leftpad_B[:, None]) % capacity
    return k[place], v[place]


def _check_combination(k: Any, v: Any, cos: Any, sin: Any, cache_seqlens: Any) -> None:
    if (k is None) != (v is None):
        raise ValueError("k and v go together: pass both, or neither.")
    if (cos is None) != (sin is None):
        raise ValueError("rotary_cos and rotary_sin go together: pass both, or neither.")
    if cos is not None and k is None:
        raise ValueError("rotary_cos needs new k and v. Without them, rotate q yourself.")
    if k is not None and cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, the slot at which each row's are written.")


def _check_dimensions(**tensors: Any) -> None:
    for name, x in tensors.items():
        check_is_tensor(name, x)
        if x.ndim != 4:
            raise ValueError(
                f"{name} has shape {list(x.shape)}; "
                "it must be [batch or pages, tokens, heads, dim]."
            )


def _check_rows(
    q: Tensor,
    k_cache: Tensor,
    capacity: int,
    seqlens: Any,
    batch_idx: Any,
    leftpad: Any,
    block_table: Any,
) -> None:
    if block_table is not None and (batch_idx is not None or leftpad is not None):
        raise ValueError("block_table can't go with cache_batch_idx or cache_leftpad.")
    if block_table is None and batch_idx is None and k_cache.shape[0] < q.shape[0]:
        raise ValueError(f"q has batch size {q.shape[0]}, but k_cache only {k_cache.shape[0]}.")
    for name, x, highest in (
        ("cache_seqlens", seqlens, capacity),
        ("cache_batch_idx", batch_idx, k_cache.shape[0] - 1),
        ("cache_leftpad", leftpad, capacity),
    ):
        if x is None:
            continue
        if not isinstance(x, Tensor) or x.dtype not in INDICES or x.shape != q.shape[:1]:
            raise ValueError(f"{name} is {x!r}; it must be an int32 tensor of shape [batch].")
        check_range(name, x, highest, "It must lie within the cache.")


def _check_new(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]
) -> None:
    """Raise whatever the call would, while the caches are still as they were."""
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        wanted = [q.shape[0], k.shape[1], *cache.shape[2:]]
        if list(new.shape) != wanted or new.dtype != cache.dtype or new.device != cache.device:
            raise ValueError(
                f"{name} is {new.dtype} {list(new.shape)} on {new.device}; to go into its cache "
                f"it must be {cache.dtype} {wanted} on {cache.device}."
            )
    if torch.compiler.is_compiling():
        return
    if keywords["block_table"] is None:
        k_cache, v_cache = (x[:1].expand(q.shape[0], *x.shape[1:]) for x in (k_cache, v_cache))
    call = checked_call(q, k_cache, v_cache, **keywords)
    routing.select(check_indices(call), resolve())
