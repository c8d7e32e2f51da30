"""The arguments that say which rows are which sequence's. `indices` checks their values."""

from typing import Any

import torch
from torch import Tensor

from attnpin.dispatch.arguments.operands import check_tensor

INDICES = (torch.int32, torch.int64)
_DIFFERENTIABLE = ("q", "k", "v", "sinks", "alibi_slopes", "bias")


def check_layout_is_one(
    packed: bool, paged: bool, key_mask: Any, kv_lens: Any, cu_seqlens_k: Any, mask: Any, bias: Any
) -> None:
    if key_mask is not None:
        raise ValueError(
            f"key_mask can't go with {'block_table' if paged else 'cu_seqlens_q'}, "
            "whose sequences hold no padding. Leave one of them out."
        )
    if packed and (mask is not None or bias is not None):
        raise ValueError(
            f"{'bias' if mask is None else 'mask'} is [batch, heads, queries, keys], so it can't "
            "go with cu_seqlens_q. Use a padded batch with key_mask instead."
        )
    if paged and kv_lens is None:
        raise ValueError("block_table needs kv_lens, the number of slots each sequence has in use.")
    if paged and cu_seqlens_k is not None:
        raise ValueError("cu_seqlens_k can't go with block_table: kv_lens gives the key lengths.")
    if not paged and kv_lens is not None:
        raise ValueError(
            "kv_lens can't go with cu_seqlens_q unless there is a block_table. "
            "Give packed keys' lengths as cu_seqlens_k."
        )


def refuse_without_boundaries(cu_seqlens_k: Any, max_q: Any, max_k: Any, paged: bool) -> None:
    if cu_seqlens_k is not None:
        name = "cu_seqlens_k"
    elif max_q is not None:
        name = "max_seqlen_q"
    elif not paged:
        name = "max_seqlen_k"
    else:
        return
    raise ValueError(f"{name} describes packed input. Pass cu_seqlens_q too, or leave {name} out.")


def count_sequences(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None, device: torch.device) -> int:
    (boundaries,) = index_shape("cu_seqlens_q", cu_seqlens_q, device, 1, None, "[sequences + 1]")
    if boundaries == 0:
        raise ValueError("cu_seqlens_q is empty. It starts with 0, even if there is no sequence.")
    if cu_seqlens_k is not None:
        index_shape("cu_seqlens_k", cu_seqlens_k, device, 1, boundaries, "as long as cu_seqlens_q")
    return boundaries - 1


def index_shape(
    name: str, x: Tensor, device: torch.device, ndim: int, rows: int | None, form: str
) -> torch.Size:
    """Check an index tensor, and return its shape."""
    if type(x) is not Tensor or x.device != device:
        check_tensor(name, x, device)
    if x.dtype not in INDICES:
        raise TypeError(f"{name} is {x.dtype}; it must be int32 or int64. Pass {name}.int().")
    shape = x.shape
    if len(shape) != ndim or (rows is not None and shape[0] != rows):
        size = "" if rows is None else f", with first dimension {rows}"
        raise ValueError(f"{name} has shape {list(shape)}; it must be {form}{size}.")
    return shape


def check_no_gradients(*tensors: Any) -> None:
    """`tensors` are those that `_DIFFERENTIABLE` names."""
    for x in tensors:
        if x is not None and getattr(x, "requires_grad", False):
            name = next(n for n, each in zip(_DIFFERENTIABLE, tensors, strict=True) if each is x)
            raise ValueError(
                f"{name} requires a gradient, but paged attention (block_table) has none. "
                "Call under torch.no_grad(), or train on packed or padded keys."
            )


def checked_key_mask(key_mask: Tensor, device: torch.device, batch: int, slots: int) -> Tensor:
    check_tensor("key_mask", key_mask, device)
    if key_mask.shape != (batch, slots):
        raise ValueError(
            f"key_mask has shape {list(key_mask.shape)}; it must be [batch, keys], "
            f"here [{batch}, {slots}]. Pass any other pattern as mask."
        )
    if key_mask.dtype == torch.bool:
        return key_mask
    if key_mask.is_floating_point() or key_mask.is_complex():
        raise TypeError(
            f"key_mask is {key_mask.dtype}; it must be boolean or integer, true or 1 for a real "
            "key. Pass key_mask != 0, or key_mask == 0 if it is additive."
        )
    return key_mask.bool()
