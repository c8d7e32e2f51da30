"""Between padded `[B, S, ...]` and packed `[T, ...]` tokens, without waiting for the device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Unpadded(NamedTuple):
    values: Tensor  # [T, ...], real tokens first
    indices: Tensor  # [T] int64: each row's place in the flattened batch, -1 for a spare row
    cu_seqlens: Tensor  # [B + 1] int32
    max_seqlen: int


def unpad(x: Tensor, mask: Tensor | None, *, tight: bool = False) -> Unpadded:
    """Pack the tokens of `x` `[B, S, ...]` that `mask` `[B, S]` marks as real. Differentiable.

    The result keeps B * S rows, real tokens first and zeros after, and `max_seqlen` is S, so no
    shape depends on the mask's contents. With `tight`, both are exact, which waits for the
    device. A mask of `None` says that nothing is padding, and copies nothing.
    """
    _check_unpad(x, mask)
    batch, seqlen = x.shape[:2]
    if mask is None:
        boundaries = torch.arange(batch + 1, dtype=torch.int32, device=x.device) * seqlen
        everything = torch.arange(batch * seqlen, device=x.device)
        return Unpadded(x.flatten(0, 1), everything, boundaries, seqlen)
    indices_T, cu_seqlens = packing(mask)
    if not tight:
        return Unpadded(take_rows(x, indices_T), indices_T, cu_seqlens, seqlen)
    indices_T = indices_T[indices_T >= 0]
    longest = int(cu_seqlens.diff().max()) if batch else 0
    return Unpadded(x.flatten(0, 1).index_select(0, indices_T), indices_T, cu_seqlens, longest)


def pad(values: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad`: `[batch, seqlen, ...]`, with zeros for padding. Skips indices of -1."""
    _check_pad(values, indices, batch, seqlen)
    # Spare rows all land in an extra first row, which is then cut off.
    rows = values.new_zeros((1 + batch * seqlen, *values.shape[1:]))
    try:
        rows.index_copy_(0, indices.long() + 1, values)
    except IndexError as error:
        raise ValueError(
            f"indices run from {int(indices.min())} to {int(indices.max())}, outside a batch of "
            f"{batch} by {seqlen}. Pass the batch and seqlen of the tensor that unpad was given."
        ) from error
    return rows[1:].view(batch, seqlen, *values.shape[1:])


def packing(mask_BS: Tensor) -> tuple[Tensor, Tensor]:
    """`unpad`'s `indices` and `cu_seqlens`, to share between the tensors that one mask covers."""
    real_BS = mask_BS.bool()
    cu_seqlens = torch.nn.functional.pad(real_BS.sum(1).cumsum(0), (1, 0))
    real_T = real_BS.flatten()
    place_T = torch.arange(real_T.shape[0], device=real_T.device)
    seen_T = real_T.cumsum(0)
    # A permutation, real tokens first, so that no two writes collide.
    row_T = torch.where(real_T, seen_T - 1, cu_seqlens[-1:] + place_T - seen_T)
    indices_T = torch.empty_like(place_T).scatter(0, row_T, torch.where(real_T, place_T, -1))
    return indices_T, cu_seqlens.int()


def take_rows(x: Tensor, indices_T: Tensor) -> Tensor:
    """`unpad`'s `values` for `x` `[B, S, ...]`, given its `indices`."""
    rows = x.flatten(0, 1).index_select(0, indices_T.clamp(min=0))
    return rows.masked_fill_((indices_T < 0).view(indices_T.shape[0], *[1] * (x.ndim - 2)), 0)


def _check_unpad(x: Tensor, mask: Tensor | None) -> None:
    if not isinstance(x, Tensor) or not (mask is None or isinstance(mask, Tensor)):
        raise TypeError(
            f"x and mask must be tensors, not {type(x).__name__} and {type(mask).__name__}."
        )
    if x.ndim < 2:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [batch, tokens, ...].")
    if mask is None:
        return
    if mask.shape != x.shape[:2]:
        raise ValueError(
            f"mask has shape {list(mask.shape)}; it must be [batch, tokens], "
            f"which for this x is {list(x.shape[:2])}."
        )
    if mask.is_floating_point():
        raise TypeError(
            f"mask is {mask.dtype}; it must be boolean or integer, true or 1 for a real token. "
            "Pass mask != 0, or mask == 0 if it is additive."
        )
    if mask.device != x.device:
        raise ValueError(f"mask is on {mask.device} and x on {x.device}. Move one to the other.")


def _check_pad(values: Tensor, indices: Tensor, batch: int, seqlen: int) -> None:
    if not isinstance(values, Tensor) or not isinstance(indices, Tensor):
        raise TypeError(
            "values and indices must be tensors, "
            f"not {type(values).__name__} and {type(indices).__name__}."
        )
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices is {indices.dtype}; it must be int32 or int64, as unpad gives.")
    if indices.ndim != 1 or indices.shape != values.shape[:1]:
        raise ValueError(
            f"indices has shape {list(indices.shape)} and values {list(values.shape)}; "
            "there must be one index for each row of values."
        )
    if indices.device != values.device:
        raise ValueError(
            f"indices is on {indices.device} and values on {values.device}. Move one to the other."
        )
    for name, size in (("batch", batch), ("seqlen", seqlen)):
        if not isinstance(size, (int, torch.SymInt)) and not hasattr(size, "__index__"):
            raise TypeError(
                f"{name} is {size!r}; it must be an int, the size that unpad was given."
            )
        if size < 0:
            raise ValueError(f"{name} is {size}; a size can't be negative.")
