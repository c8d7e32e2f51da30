"""Stands in for `flash_attn.layers.rotary`."""

import torch
from torch import Tensor

from attnpin.backends.adapting.spans import rows_inside, sequence_of_rows
from attnpin.dispatch.arguments.operands import check_is_tensor
from attnpin.integrations.flash_attn.functions import check_range, number


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first `2 * cos.shape[1]` columns of `[B, S, H, D]`, or of packed `[T, H, D]`.

    Each sequence's positions start at its `seqlen_offsets`. `max_seqlen` only sizes
    FlashAttention's launch. As there, `cos` and `sin` get no gradient.
    """
    for name, value in (("x", x), ("cos", cos), ("sin", sin)):
        check_is_tensor(name, value)
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x has shape {list(x.shape)}; it must be [batch, tokens, heads, dim], or "
            "[tokens, heads, dim] with cu_seqlens."
        )
    batch = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    offsets_B = _for_each_sequence(seqlen_offsets, batch, x.device)
    slots = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        turned = rotated(x, cos.detach(), sin.detach(), offsets_B[:, None] + slots, interleaved)
    else:
        inside_T = rows_inside(cu_seqlens, len(slots))
        positions_T = (
            slots + (offsets_B - cu_seqlens[:-1])[sequence_of_rows(cu_seqlens, len(slots))]
        )
        turned = rotated(x, cos.detach(), sin.detach(), positions_T * inside_T, interleaved)
        turned = torch.where(inside_T[:, None, None], turned, x)
    return x.copy_(turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`[..., H, D]` at `positions` `[...]`, in float32 and rounded once."""
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"rotary_cos has shape {list(cos.shape)} and rotary_sin {list(sin.shape)}; both must "
            f"be [positions, rotary_dim / 2], with rotary_dim at most {x.shape[-1]}."
        )
    check_range("a rotary position", positions, cos.shape[0] - 1, "Pass longer rotary tables.")
    width = 2 * cos.shape[1]
    cos, sin = cos[positions].unsqueeze(-2).float(), sin[positions].unsqueeze(-2).float()
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    a, b = x[..., :width].float().unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., width:]], -1)


def _for_each_sequence(offsets: int | Tensor, batch: int, device: torch.device) -> Tensor:
    if not isinstance(offsets, Tensor):
        offsets = torch.full((), number(offsets), device=device)
    if offsets.is_floating_point() or offsets.shape not in ((), (batch,)):
        raise ValueError(
            f"seqlen_offsets is {offsets.dtype} {list(offsets.shape)}; it must be an integer, or "
            f"one for each of the {batch} sequences."
        )
    return offsets.long().expand(batch)
