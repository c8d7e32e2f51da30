"""The attention function that a pinned model's layers call, one registered name per policy."""

import hashlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnpin.compat.torch import DisableTorchFunction
from attnpin.dispatch.api import attention
from attnpin.dispatch.environment import Resolved
from attnpin.hf import apart, sinks
from attnpin.hf.documents import Documents, Packing
from attnpin.hf.keywords import check_keywords, unknown_keyword
from attnpin.hf.layers import Temperature
from attnpin.hf.layout import Layout, LayoutError, layout_of
from attnpin.hf.masks import Visibility, visibility
from attnpin.invariance.forwards import forward_of
from attnpin.invariance.refusals import dropout_refusal
from attnpin.kernels.context import context
from attnpin.ops.devices import autocast_dtype
from attnpin.ops.sums import OPEN
from attnpin.padding import pad, take_rows
from attnpin.records.errors import BackendError, InvarianceError


def register(policy: Resolved) -> str:
    """Make `policy` available as an `attn_implementation`, and return its name.

    A layer looks the name up in its own config at every call, so recomputation in the backward
    pass, other threads and copies of the model all find the same policy.
    """
    name = "attnpin_" + hashlib.sha256(repr(policy).encode()).hexdigest()[:8]
    if name not in AttentionInterface():
        # Without a mask function, transformers would drop padding and windows in silence.
        AttentionMaskInterface.register(name, partial(visibility, policy))
        AttentionInterface.register(name, partial(attend, policy))
    return name


def attend(
    policy: Resolved,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`, as transformers' interface has it."""
    if dropout and policy.invariant:
        raise dropout_refusal(dropout)
    layout = layout_of(extras, module)
    check_keywords(module, extras, layout.foreign)
    options = {
        "scale": scaling,
        "softcap": extras.get("softcap"),
        "sinks": extras.get("s_aux"),
        "bias": extras.get("position_bias"),
        "dropout_p": dropout,
        "policy": policy,
    }
    with DisableTorchFunction():
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if isinstance(stand_in := forward_of(module), Temperature):
            q = stand_in.scaled(q, _ranks(layout, q, k))
        seen = _unmasked(module, q, k, layout, extras) if attention_mask is None else attention_mask
        if isinstance(seen, Visibility) and seen.lacks_keys:
            raise InvarianceError(
                "The cache has dropped keys that this model's mask still covers, so decoding would "
                "differ from one pass. Pass a cache that keeps every key: DynamicCache()."
            )
        if extras.get("indices") is not None:
            seen = _selected(module, seen, extras["indices"])
        if layout.engine is not None:
            if not isinstance(seen, Visibility) or seen.chunk is not None:
                raise BackendError(
                    f"{type(module).__name__} attends in chunks or by a dense mask, which an "
                    "engine's paged cache can't follow. Sample from it with attnpin.rollout."
                )
            if (dtype := autocast_dtype(q)) is not None:  # or the call would cast every page
                q, k, v = (x.to(dtype) for x in (q, k, v))
            return layout.engine.attend(module, q, k, v, seen, options), None
        if isinstance(seen, Visibility):
            return _by_rule(q, k, v, seen, layout, options), None
        return _by_mask(q, k, v, seen, layout.documents, options), None


def _by_rule(
    q: Tensor, k: Tensor, v: Tensor, seen: Visibility, layout: Layout, options: dict[str, Any]
) -> Tensor:
    used, packings, packed = seen.used, seen.packings, layout.documents
    if packed is not None:
        if seen.chunk is not None:
            packed = packed.in_chunks(seen.chunk, layout.real_BS)
        used, queries = packed.ids_BS.shape[1], packed.packing
        if q.shape[1] != used:
            queries = packed.of_last(q.shape[1], layout.real_BS)
        packings = queries, packed.packing
    if used is not None:  # a static cache hands over its unused slots too
        k, v = k[:, :used], v[:, :used]
    if packings is not None:
        return _packed(q, k, v, *packings, causal=seen.causal, window_size=seen.window, **options)
    key_mask, kv_lens = seen.key_mask, seen.kv_lens
    # A model may be spread over several devices.
    if key_mask is not None:
        key_mask = key_mask.to(q.device)
    if kv_lens is not None:
        kv_lens = kv_lens.to(q.device)
    return (sinks.attention if OPEN else attention)(
        q,
        k,
        v,
        causal=seen.causal,
        window_size=seen.window,
        key_mask=key_mask,
        kv_lens=kv_lens,
        **options,
    )


def _packed(
    q: Tensor, k: Tensor, v: Tensor, queries: Packing, keys: Packing, **options: Any
) -> Tensor:
    def rows(x: Tensor, indices_T: Tensor | None) -> Tensor:
        return x.flatten(0, 1) if indices_T is None else take_rows(x, indices_T.to(x.device))

    out = (sinks.attention if OPEN else attention)(
        rows(q, queries.indices_T),
        rows(k, keys.indices_T),
        rows(v, keys.indices_T),
        cu_seqlens_q=queries.cu_seqlens.to(q.device),
        cu_seqlens_k=keys.cu_seqlens.to(q.device),
        max_seqlen_q=queries.longest,
        max_seqlen_k=keys.longest,
        **options,
    )
    if queries.indices_T is None:
        return out.reshape(*q.shape[:2], *out.shape[1:])
    return pad(out, queries.indices_T.to(q.device), q.shape[0], q.shape[1])


def _by_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, packed: Documents | None, options: dict[str, Any]
) -> Tensor:
    """A pattern that only a dense mask can express: the caller's own, or a model's overlay."""
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        raise TypeError(
            f"An attention layer got a {type(mask).__name__} that is not a four-dimensional tensor "
            "as its mask. Pass the model a [batch, tokens] or [batch, 1, queries, keys] tensor."
        )
    if packed is not None:
        k, v = k[:, : packed.ids_BS.shape[1]], v[:, : packed.ids_BS.shape[1]]
    mask = mask[..., : k.shape[1]]
    if mask.is_floating_point():
        bias = options["bias"]
        options["bias"] = mask if bias is None else mask + bias
        # transformers hides a key with the lowest finite number.
        mask = mask > torch.finfo(mask.dtype).min
    if packed is not None:
        mask = mask & (
            packed.ids_BS[:, None, -q.shape[1] :, None] == packed.ids_BS[:, None, None, :]
        )
    if OPEN and context.rows is not None and q.shape[1] == k.shape[1]:
        return apart.attention(q, k, v, mask.bool(), packed, options)
    return (sinks.attention if OPEN else attention)(q, k, v, mask=mask.bool(), **options)


def _selected(module: nn.Module, mask: Any, indices_BQN: Tensor) -> Tensor:
    """A sparse layer's mask, less any key that its indexer didn't pick. -1 picks none."""
    if not isinstance(mask, Tensor) or mask.ndim != 4 or indices_BQN.ndim != 3:
        raise unknown_keyword(module, "indices")
    keys = mask.shape[-1]
    slots_BQN = indices_BQN.where((indices_BQN >= 0) & (indices_BQN < keys), keys).long()
    picked_BQK = mask.new_zeros((*indices_BQN.shape[:2], keys + 1), dtype=torch.bool)
    picked_B1QK = picked_BQK.scatter(2, slots_BQN, True)[:, None, :, :keys]
    return mask.where(picked_B1QK, -torch.inf) if mask.is_floating_point() else mask & picked_B1QK


def _ranks(layout: Layout, q: Tensor, k: Tensor) -> Tensor:
    """A layer that is called by itself has no layout, and so no padding."""
    if layout.ranks_BS is not None:
        return layout.ranks_BS
    return torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)[None]


def _unmasked(
    module: nn.Module, q: Tensor, k: Tensor, layout: Layout, extras: dict[str, Any]
) -> Visibility:
    """For a model that makes no mask, as a vision encoder that packs its own images."""
    if layout.documents is not None and layout.documents.ids_BS.shape != k.shape[:2]:
        raise LayoutError(
            f"{type(module).__name__} is given the boundaries of packed documents, but attends to "
            "other tokens than theirs. Give each document its own row."
        )
    causal, size = extras.get("is_causal"), extras.get("sliding_window")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    window = None if size is None else (size - 1, 0 if causal else size - 1)
    boundaries = extras.get("cu_seq_lens_q")
    if boundaries is None:
        return Visibility(bool(causal), window)
    queries = Packing(None, boundaries, q.shape[1])
    keys = Packing(None, extras.get("cu_seq_lens_k", boundaries), k.shape[1])
    return Visibility(bool(causal), window, packings=(queries, keys))
