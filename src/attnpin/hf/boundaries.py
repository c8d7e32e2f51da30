"""Where documents start, from whichever way a caller has said it."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnpin.compat.peft import prompted_call
from attnpin.hf import documents
from attnpin.hf.arguments import cache_in
from attnpin.hf.documents import Documents
from attnpin.hf.layout import LayoutError
from attnpin.hf.positions import text_positions
from attnpin.hf.refusals import require

KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def documents_in(
    arguments: dict[str, Any],
    tokens: Tensor,
    real_BS: Tensor | None,
    numbers_BS: Tensor | None,
    masked: bool,
    dense: bool,
) -> Documents | None:
    """None if each row is known to be one document.

    Boundaries that are stated outright all count. Positions count only if there are none, and no
    dense mask, under which they may mean anything.
    """
    batch, length = tokens.shape[:2]
    stated = [
        documents.starts_from_numbers(numbers.to(tokens.device), real_BS)
        for numbers in (numbers_BS, _sequence_numbers(arguments, batch, length))
        if numbers is not None
    ]
    at_most = documents.room_for_documents(batch, length, tokens.device)
    if (ends := _cumulative_lengths(arguments)) is not None:
        at_most = at_most + ends.shape[0] if stated else batch + ends.shape[0]
        stated.append(documents.starts_from_boundaries(ends, batch, length).to(tokens.device))
    if stated:
        starts_BS: Tensor | None = torch.stack(stated).any(0)
    else:
        starts_BS = None if dense else _from_positions(arguments, tokens, real_BS, masked)
    if starts_BS is None or not (is_tracing(starts_BS) or starts_BS[:, 1:].any()):
        return None
    return documents.documents(starts_BS, real_BS, at_most)


def check_nothing_was_prepended(
    arguments: dict[str, Any], tokens: Tensor, real_BS: Tensor | None
) -> None:
    """Boundaries that were counted before a learned prompt went in would fall in other places."""
    has_prefix = cache_in(arguments) is not None and arguments.get("position_ids") is None
    if (tokens.ndim != 3 and not has_prefix) or is_tracing(tokens):
        return
    ends = _cumulative_lengths(arguments) if tokens.ndim == 3 else None
    if isinstance(ends, Tensor) and ends.ndim == 1 and len(ends) > 2:
        every_T = ends.new_ones(tokens.shape[:2].numel()) if real_BS is None else real_BS.flatten()
        shifted = bool(every_T[int(ends[-1]) :].any())
    else:
        dropped = (prompted_call() or {}).get("position_ids")
        shifted = getattr(dropped, "ndim", 0) == 2 and _starts_again(dropped, real_BS)
    if shifted:
        raise LayoutError(
            "The boundaries of packed documents don't cover inputs_embeds, as when prompt tuning "
            "puts tokens in front. Give each document its own row, or mask what lies past the last."
        )


def _starts_again(positions_BS: Any, real_BW: Tensor | None) -> bool:
    real_BS = None if real_BW is None else real_BW[:, -positions_BS.shape[1] :]
    if real_BS is not None:
        positions_BS = positions_BS.expand_as(real_BS)
    return bool(documents.starts_from_positions(positions_BS, real_BS, jumps=False)[:, 1:].any())


def is_numbered(mask_BK: Tensor) -> bool:
    """Whether a mask gives each document's number, 1, 2, 3 and so on, in place of 1."""
    if mask_BK.dtype == torch.bool:
        return False
    if is_tracing(mask_BK):
        require(
            (mask_BK <= 1).all(),
            ValueError,
            "A compiled pass can't read documents' numbers from attention_mask. Pass them as "
            "seq_idx, with a mask of 0 and 1.",
        )
        return False
    return bool((mask_BK > 1).any())


def _from_positions(
    arguments: dict[str, Any], tokens: Tensor, real_BS: Tensor | None, masked: bool
) -> Tensor | None:
    positions_BS = text_positions(arguments, tokens)
    if positions_BS is not None:
        return documents.starts_from_positions(positions_BS, real_BS, jumps=not masked)
    axes_ABS = arguments.get("position_ids")
    if axes_ABS is None or axes_ABS.ndim != 3 or axes_ABS.shape[2] != tokens.shape[1]:
        return None
    if axes_ABS.shape[1] not in (1, tokens.shape[0]):
        return None
    # An image's positions go back and forth, but only a first token is at 0 on every axis.
    first_BS = (axes_ABS == 0).all(0).expand(tokens.shape[0], -1).to(tokens.device)
    if real_BS is not None:
        first_BS = first_BS & real_BS
    return documents.starts_from_numbers(first_BS.cumsum(1), real_BS)


def _sequence_numbers(arguments: dict[str, Any], batch: int, length: int) -> Tensor | None:
    numbers = arguments.get("seq_idx")
    if numbers is not None and (
        not isinstance(numbers, Tensor) or numbers.shape != (batch, length)
    ):
        raise ValueError(
            f"seq_idx must be a [{batch}, {length}] tensor, with each token's document number."
        )
    return numbers


def _cumulative_lengths(arguments: dict[str, Any]) -> Tensor | None:
    for_queries, for_keys = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if for_queries is None or for_keys is None or for_queries is for_keys:
        return for_keys if for_queries is None else for_queries
    message = "cu_seq_lens_q and cu_seq_lens_k differ; a packed batch has one set of boundaries."
    if for_queries.shape != for_keys.shape:
        raise ValueError(message)
    require((for_queries == for_keys).all(), ValueError, message)
    return for_queries
