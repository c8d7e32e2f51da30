"""The tokens, cache and padding among a transformers model's arguments."""

from typing import Any

import torch
from torch import Tensor

from attnpin.hf.masks import Visibility


def cache_in(arguments: dict[str, Any]) -> Any:
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def tokens_in(arguments: dict[str, Any]) -> Tensor | None:
    """`input_ids` or `inputs_embeds`, if either is there with the usual dimensions."""
    ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if isinstance(ids, Tensor) and ids.ndim == 2:
        return ids
    return embeds if isinstance(embeds, Tensor) and embeds.ndim == 3 else None


def padding_in(arguments: dict[str, Any]) -> Tensor | None:
    """The two-dimensional mask behind whatever was passed as `attention_mask`."""
    for mask in _masks(arguments):
        if isinstance(mask, Visibility):
            return mask.padding
    mask = arguments.get("attention_mask")
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def has_dense_mask(arguments: dict[str, Any]) -> bool:
    """Whether the caller has spelled out what each query sees, which then stands as given."""
    given = any(mask is not None and not isinstance(mask, Visibility) for mask in _masks(arguments))
    return given and padding_in(arguments) is None


def past_in(arguments: dict[str, Any]) -> int | Tensor:
    """How many slots the cache holds."""
    cache = cache_in(arguments)
    return 0 if cache is None else cache.get_seq_length()


def newest(values_BK: Tensor, past: int | Tensor, length: int) -> Tensor:
    """The columns of this pass's tokens. With a static cache, more may follow them."""
    if isinstance(past, Tensor):
        return values_BK.index_select(1, torch.arange(length, device=values_BK.device) + past)
    if values_BK.shape[1] < past + length:
        raise ValueError(
            f"attention_mask has {values_BK.shape[1]} columns; it needs one for each of the "
            f"{past} cached and {length} new tokens."
        )
    return values_BK[:, past : past + length]


def _masks(arguments: dict[str, Any]) -> list[Any]:
    given = arguments.get("attention_mask")
    return list(given.values()) if isinstance(given, dict) else [given]
