"""Token ids that can never be drawn, such as those with which a vocabulary is padded."""

import math
from collections.abc import Collection
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from attnpin.compat.torch import assert_async
from attnpin.records.tracing import is_traced

BannedTokens = Collection[int] | Tensor | None


def banned_mask(banned_tokens: BannedTokens, size: int, device: torch.device) -> Tensor | None:
    """Checked: `[size]`, true for each banned id, or None if there is none."""
    if banned_tokens is None:
        return None
    outside = f"banned_tokens holds {{}}, but the vocabulary's ids run from 0 to {size - 1}."
    if not isinstance(banned_tokens, Tensor):
        banned_tokens = torch.tensor(_integers(banned_tokens, size, outside), dtype=torch.long)
    if banned_tokens.ndim != 1 or banned_tokens.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"banned_tokens is {banned_tokens.dtype}, {tuple(banned_tokens.shape)}. Pass one row "
            "of int32 or int64 ids, which holds for every token."
        )
    if len(banned_tokens) == 0:
        return None
    require((banned_tokens >= 0) & (banned_tokens < size), banned_tokens, outside)
    banned_V = banned_tokens.new_zeros(size, dtype=torch.bool)
    banned_V = banned_V.index_fill(0, banned_tokens.long(), True)
    everything = "banned_tokens holds the whole vocabulary. Pass the ids that may not be drawn."
    require(~banned_V.all(0, keepdim=True), banned_tokens[:1], everything)
    return banned_V.to(device)


def without_banned(logits: Tensor, banned_tokens: BannedTokens) -> Tensor:
    """`[..., V]`, with -inf for the banned ids, which get no gradient."""
    banned_V = banned_mask(banned_tokens, logits.shape[-1], logits.device)
    return logits if banned_V is None else logits.masked_fill(banned_V, -math.inf)


def require(valid: Tensor, values: Tensor, message: str) -> None:
    """On a GPU or in a graph this is an assertion there, so that the host doesn't wait."""
    if not valid.is_cpu or is_traced(valid):
        assert_async(valid.all(), message.format("a bad value"))
    elif not valid.all():
        raise ValueError(message.format(values[~valid][0].item()))


def _integers(ids: Any, size: int, outside: str) -> list[int]:
    """An iterator is refused, since the next call would find it empty."""
    if not isinstance(ids, Collection) or isinstance(ids, (str, bytes, dict)):
        raise TypeError(f"banned_tokens is {ids!r}. Pass a list, a range or a tensor of token ids.")
    for one in ids:
        if isinstance(one, bool) or not isinstance(one, Integral):
            raise TypeError(f"banned_tokens holds {one!r}. Pass token ids, as integers.")
        if not 0 <= int(one) < size:
            raise ValueError(outside.format(one))
    return [int(one) for one in ids]
