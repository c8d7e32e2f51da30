"""Which keys a query sees, worked out once per forward pass and kept in a form linear in length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.environment import Resolved
from attnpin.dispatch.machines import installation
from attnpin.hf.documents import Packing, one_per_row, whole_rows
from attnpin.hf.refusals import require
from attnpin.records.errors import InvarianceError
from attnpin.records.names import AUTO, FAMILIES, members
from attnpin.records.tracing import constant


class Visibility(NamedTuple):
    """Travels through a model in place of its four-dimensional attention mask."""

    causal: bool
    window: tuple[int, int] | None
    padding: Tensor | None = None  # the caller's mask, over every token so far
    key_mask: Tensor | None = None  # the same over the keys at hand; None if all are real
    used: int | None = None  # how many key slots are in use, if not all and known to the host
    kv_lens: Tensor | None = None  # the same, if known only to the device
    packings: tuple[Packing, Packing] | None = None  # of queries and keys, in place of key_mask

    # With a static cache, `generate` makes the mask early and handles it as a finished one.
    @property
    def ndim(self) -> int:
        return 4

    def contiguous(self) -> "Visibility":
        return self


def nothing_padded(tokens: Tensor) -> Tensor:
    """An all-true mask that says so by its strides, which even a traced function can read."""
    return torch.ones((), dtype=torch.bool, device=tokens.device).expand(tokens.shape[:2])


def is_all_real(mask_BK: Tensor) -> bool:
    """Whether nothing is padding, as far as can be told without reading a traced tensor."""
    if is_tracing(mask_BK):
        return mask_BK.stride(1) == 0
    return bool(mask_BK.all())


def visibility(
    policy: Resolved,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Visibility | None = None,
    **options: Any,
) -> Visibility | Tensor:
    """What transformers' `AttentionMaskInterface` calls."""
    if isinstance(attention_mask, Visibility):
        return attention_mask
    pattern = _pattern(mask_function, attention_mask, q_length, kv_length, options)
    if pattern is None:
        options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            **options,
        )
    causal, window = pattern
    used = kv_lens = key_mask = None
    if causal and isinstance(q_offset, Tensor):
        # A new tensor: the cache will advance its own in place.
        kv_lens = (q_offset + (q_length - kv_offset)).reshape(1).repeat(batch_size)
    elif causal and q_offset + q_length - kv_offset < kv_length:
        used = kv_length = int(q_offset) + q_length - kv_offset
    if attention_mask is not None:
        key_mask = _key_mask(attention_mask, kv_offset, kv_length, tail_unused=causal)
        if policy.invariant and kv_offset > 0 and key_mask is not None:
            _refuse_holes(attention_mask)
        if kv_lens is not None:  # a shape that grew at each step would recompile
            spare = kv_offset + kv_length - attention_mask.shape[1]
            attention_mask = torch.nn.functional.pad(attention_mask, (0, spare))
    packings = None
    if key_mask is not None and kv_lens is None and _unpads(tuple(policy), key_mask.device.type):
        packings = _packings(key_mask, q_length, positional=causal or window is not None)
    return Visibility(causal, window, attention_mask, key_mask, used, kv_lens, packings)


@constant
def _unpads(fields: tuple[Any, ...], device_type: str) -> bool:
    """Whether the kernel is likely to take no mask. Either answer gives the right result."""
    policy = Resolved(*fields)
    wanted = [name for asked in policy.backends if asked != AUTO for name in members(asked)]
    if policy.backends[0] == AUTO and device_type == "cuda" and not policy.invariant:
        wanted = list(FAMILIES["flash"])
    banned = [name for excluded in policy.exclude for name in members(excluded)]
    usable = (n for n in wanted if n not in banned and not installation(BACKENDS[n]).problem)
    return next(usable, None) in FAMILIES["flash"]


def _packings(real_BK: Tensor, queries: int, positional: bool) -> tuple[Packing, Packing]:
    keys = one_per_row(real_BK)
    if not positional:
        return whole_rows(real_BK.shape[0], queries, real_BK.device), keys
    return keys if queries == real_BK.shape[1] else one_per_row(real_BK[:, -queries:]), keys


def _pattern(
    function: Callable[..., Any],
    mask_BK: Tensor | None,
    q_length: int,
    kv_length: int,
    options: dict[str, Any],
) -> tuple[bool, tuple[int, int] | None] | None:
    """`causal` and `window_size` for one of transformers' mask functions, if they can say it."""
    if function is masking_utils.causal_mask_function:
        return True, None
    if function is masking_utils.bidirectional_mask_function:
        return False, None
    size = options.get("local_size")
    overlaid = options.get("use_vmap") or function.__name__ != "and_mask"
    if size is None or overlaid or size == getattr(options["config"], "attention_chunk_size", None):
        return None
    # transformers adds a rule of its own for packed rows, and then forbids skipping the mask.
    skippable = options.get("allow_is_causal_skip") or options.get("allow_is_bidirectional_skip")
    if mask_BK is None and q_length > 1 and not skippable:
        return None
    if "allow_is_bidirectional_skip" not in options:
        return True, (size - 1, 0)
    return (False, (size, size)) if q_length == kv_length else None


def _key_mask(mask_BK: Tensor, start: int, length: int, tail_unused: bool) -> Tensor | None:
    held_BK = mask_BK[:, start : start + length]
    missing = length - held_BK.shape[1]
    if (missing == 0 or tail_unused) and is_all_real(held_BK):
        return None
    return torch.nn.functional.pad(held_BK, (0, missing)) if missing else held_BK


def _refuse_holes(mask_BK: Tensor) -> None:
    runs_B = mask_BK[:, 0].long() + (mask_BK[:, 1:] & ~mask_BK[:, :-1]).sum(1)
    require(
        (runs_B <= 1).all(),
        InvarianceError,
        "attention_mask has padding between real tokens, and the sliding cache, which counts "
        "padding, has dropped keys that the window still covers. Pad on the left only, or pass a "
        "cache that keeps every key: DynamicCache().",
    )
