"""The attention function that a pinned model's layers call, one registered name per policy."""

import hashlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnpin.dispatch.api import attention
from attnpin.dispatch.environment import Resolved
from attnpin.hf.documents import Documents, Packing
from attnpin.hf.layout import layout_of
from attnpin.hf.masks import Visibility, visibility
from attnpin.invariance.refusals import dropout_refusal
from attnpin.padding import pad, take_rows
from attnpin.records.errors import BackendError

# Arguments that some models pass, that change the result, and that the call can't express.
_UNSUPPORTED = frozenset({"indices", "block_indices", "head_mask", "sinks"})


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
    if extras.get("output_attentions") or not _UNSUPPORTED.isdisjoint(extras):
        _refuse_unsupported(module, extras)
    options = {
        "scale": scaling,
        "softcap": extras.get("softcap"),
        "sinks": extras.get("s_aux"),
        "bias": extras.get("position_bias"),
        "dropout_p": dropout,
        "policy": policy,
    }
    layout = layout_of(extras, module)
    packed = layout.documents
    with torch._C.DisableTorchFunction():
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        seen = _unmasked(module, q, k, extras) if attention_mask is None else attention_mask
        if layout.engine is not None:
            if not isinstance(seen, Visibility):
                raise BackendError(
                    f"{type(module).__name__} attends by a dense mask, which an engine's paged "
                    "cache can't follow. Sample from this model with attnpin.rollout."
                )
            return layout.engine.attend(module, q, k, v, seen, options), None
        if isinstance(seen, Visibility):
            return _by_rule(q, k, v, seen, packed, options), None
        return _by_mask(q, k, v, seen, packed, options), None


def _by_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    packed: Documents | None,
    options: dict[str, Any],
) -> Tensor:
    used, packings = seen.used, seen.packings
    if packed is not None:
        used, packings = q.shape[1], (packed.packing, packed.packing)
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
    return attention(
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

    out = attention(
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
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    mask = mask[..., : k.shape[1]]
    if mask.is_floating_point():
        bias = options["bias"]
        options["bias"] = mask if bias is None else mask + bias
        # transformers hides a key with the lowest finite number.
        mask = mask > torch.finfo(mask.dtype).min
    if packed is not None:
        mask = mask & (packed.ids_BS[:, None, :, None] == packed.ids_BS[:, None, None, :])
    return attention(q, k, v, mask=mask.bool(), **options)


def _unmasked(module: nn.Module, q: Tensor, k: Tensor, extras: dict[str, Any]) -> Visibility:
    """For a model that makes no mask, as a vision encoder that packs its own images."""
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


def _refuse_unsupported(module: nn.Module, extras: dict[str, Any]) -> None:
    if extras.get("output_attentions"):
        raise ValueError(
            "output_attentions=True needs attention weights, which fused kernels never form. "
            "Call attnpin.unpin(model) and model.set_attn_implementation('eager') to see them."
        )
    for name in sorted(_UNSUPPORTED):
        if extras.get(name) is not None:
            raise BackendError(
                f"{type(module).__name__} passes `{name}` to its attention function, and no "
                "backend takes that. This model can't be pinned: call attnpin.unpin(model)."
            )
