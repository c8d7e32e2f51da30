"""Complete a forward pass's arguments: positions from the mask, and documents from positions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnpin.hf import documents
from attnpin.hf.layout import KEYWORD, PLAIN, Layout
from attnpin.hf.masks import Visibility, is_all_real, nothing_padded
from attnpin.hf.refusals import require
from attnpin.records.errors import InvarianceError

_HOLDS_DOCUMENTS = "_attnpin_holds_documents"
_NO_CACHING = (
    "Packed documents can't share a cache with other tokens, which would see all of them. "
    "Give each document its own row, or pass no cache."
)


class Habits(NamedTuple):
    """What a model does with its arguments."""

    takes_positions: bool
    counts_positions: bool  # by a rule of its own that allows for padding, as RoBERTa does
    forwards_keywords: bool  # all the way to its attention layers
    has_mixers: bool = False


def cache_in(arguments: dict[str, Any]) -> Any:
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def tokens_in(arguments: dict[str, Any]) -> Tensor | None:
    """`input_ids` or `inputs_embeds`, if either is there with the usual dimensions."""
    ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if isinstance(ids, Tensor) and ids.ndim == 2:
        return ids
    return embeds if isinstance(embeds, Tensor) and embeds.ndim == 3 else None


def complete(arguments: dict[str, Any], habits: Habits, invariant: bool) -> None:
    """Add to `arguments` what keeps documents apart and, if `invariant`, padding from mattering."""
    tokens, cache = tokens_in(arguments), cache_in(arguments)
    if tokens is not None and arguments.get(KEYWORD, PLAIN).engine is not None:
        arguments["attention_mask"] = nothing_padded(tokens)
        return
    if getattr(cache, _HOLDS_DOCUMENTS, False):
        if cache.get_seq_length() > 0:
            raise ValueError(_NO_CACHING)
        setattr(cache, _HOLDS_DOCUMENTS, False)
    given = arguments.get("attention_mask")
    mask_BK = _padding(given)
    if tokens is None or tokens.shape[1] == 0 or (mask_BK is None and _is_dense(given)):
        return
    if mask_BK is not None:
        mask_BK = mask_BK.to(tokens.device, torch.bool)
    if tokens.shape[0] > 0 and tokens.shape[1] > 1:
        _separate_documents(arguments, tokens, mask_BK, habits)
    if habits.has_mixers and KEYWORD not in arguments and mask_BK is not None:
        real_BS = _newest(mask_BK, _past(arguments), tokens.shape[1])
        arguments[KEYWORD] = Layout(None if is_all_real(real_BS) else real_BS)
    if invariant and mask_BK is not None and arguments.get("position_ids") is None:
        _derive_positions(arguments, tokens, mask_BK, habits)
    if given is None and cache is None and habits.forwards_keywords:
        # Without a mask or a cache, transformers looks for documents itself, with a dense mask.
        arguments["attention_mask"] = nothing_padded(tokens)


def note_documents(arguments: dict[str, Any], output: Any) -> None:
    """Mark a cache that packed documents were written to, so that nothing is decoded from it."""
    if arguments.get(KEYWORD, PLAIN).documents is None:
        return
    for value in output.values() if isinstance(output, dict) else output:
        if hasattr(value, "get_seq_length"):
            setattr(value, _HOLDS_DOCUMENTS, True)


def _padding(mask: Any) -> Tensor | None:
    """The two-dimensional mask behind whatever was passed as `attention_mask`."""
    if isinstance(mask, dict):
        mask = next(iter(mask.values()), None)
    if isinstance(mask, Visibility):
        return mask.padding
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _is_dense(mask: Any) -> bool:
    """Whether the caller has spelled out what each query sees, which then stands as given."""
    masks = mask.values() if isinstance(mask, dict) else (mask,)
    return any(one is not None and not isinstance(one, Visibility) for one in masks)


def _past(arguments: dict[str, Any]) -> int | Tensor:
    cache = cache_in(arguments)
    return 0 if cache is None else cache.get_seq_length()


def _newest(values_BK: Tensor, past: int | Tensor, length: int) -> Tensor:
    """The columns of this pass's tokens. With a static cache, more may follow them."""
    if isinstance(past, Tensor):
        return values_BK.index_select(1, torch.arange(length, device=values_BK.device) + past)
    if values_BK.shape[1] < past + length:
        raise ValueError(
            f"attention_mask has {values_BK.shape[1]} columns; it needs one for each of the "
            f"{past} cached and {length} new tokens."
        )
    return values_BK[:, past : past + length]


def _derive_positions(
    arguments: dict[str, Any], tokens: Tensor, mask_BK: Tensor, habits: Habits
) -> None:
    if habits.counts_positions:
        return
    if habits.takes_positions:
        positions_BK = (mask_BK.cumsum(1) - 1) * mask_BK
        arguments["position_ids"] = _newest(positions_BK, _past(arguments), tokens.shape[1])
        return
    require(
        (mask_BK[:, :-1] | ~mask_BK[:, 1:]).all(),
        InvarianceError,
        "attention_mask has padding before real tokens, which would shift their positions, and "
        "this model takes no position_ids. Pad on the right.",
    )


def _separate_documents(
    arguments: dict[str, Any], tokens: Tensor, mask_BK: Tensor | None, habits: Habits
) -> None:
    positions: Any = arguments.get("position_ids")
    boundaries = _boundaries(arguments)
    if boundaries is None and (positions is None or positions.ndim != 2):
        return
    batch, length = tokens.shape[:2]
    past = _past(arguments)
    real_BS = None if mask_BK is None or is_all_real(mask_BK) else _newest(mask_BK, past, length)
    if boundaries is None:
        jumps = mask_BK is None
        starts_BS = documents.starts_from_positions(positions.expand(batch, -1), real_BS, jumps)
    else:
        starts_BS = documents.starts_from_boundaries(boundaries, batch, length).to(tokens.device)
    one_per_row = ~starts_BS[:, 1:].any()
    if not is_tracing(starts_BS) and one_per_row:
        return
    if not _can_pack(arguments, habits, one_per_row, past):
        return
    if boundaries is None:
        at_most = documents.room_for_documents(batch, length, tokens.device)
    else:
        at_most = boundaries.shape[0] + batch
    arguments[KEYWORD] = Layout(real_BS, documents.documents(starts_BS, real_BS, at_most))
    if positions is None and habits.takes_positions and not habits.counts_positions:
        arguments["position_ids"] = documents.positions_within(starts_BS, real_BS)


def _boundaries(arguments: dict[str, Any]) -> Tensor | None:
    for_queries, for_keys = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if for_queries is None or for_keys is None or for_queries is for_keys:
        return for_keys if for_queries is None else for_queries
    message = "cu_seq_lens_q and cu_seq_lens_k differ; a packed batch has one set of boundaries."
    if for_queries.shape != for_keys.shape:
        raise ValueError(message)
    require((for_queries == for_keys).all(), ValueError, message)
    return for_queries


def _can_pack(
    arguments: dict[str, Any], habits: Habits, one_per_row: Tensor, past: int | Tensor
) -> bool:
    """Whether documents can be kept apart in this pass. Where they can't, there must be none."""
    if not habits.forwards_keywords or arguments.get("encoder_hidden_states") is not None:
        message = (
            "This model can't pass the boundaries of packed documents on to its attention layers. "
            "Give each document its own row."
        )
    elif (isinstance(past, Tensor) and is_tracing(past)) or past > 0:
        message = _NO_CACHING
    else:
        return True
    require(one_per_row, ValueError, message)
    return False
