"""Work out a pass's layout where it enters, and complete each inner model's arguments from it."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnpin.hf import boundaries, positions
from attnpin.hf.arguments import cache_in, has_dense_mask, newest, padding_in, past_in, tokens_in
from attnpin.hf.keywords import KNOWN
from attnpin.hf.layout import KEYWORD, PLAIN, Layout, LayoutError, Reading
from attnpin.hf.masks import has_no_holes, is_all_real, nothing_padded
from attnpin.hf.refusals import require
from attnpin.hf.traits import Traits
from attnpin.invariance.refusals import WITHOUT_GUARANTEE
from attnpin.records.errors import InvarianceError

_CROSSED = ("cross_attention_mask", "image_attention_mask")
_HOLDS_DOCUMENTS = "_attnpin_holds_documents"
_OWN_ROWS = "Give each document its own row."
_LEFT_ONLY = (
    "This model's sparse attention can't be told of padding after a row's tokens. Pad on the left, "
    "and give attnpin.score rows of one length."
)
_NO_CACHING = (
    "Packed documents can't share a cache with other tokens, which would see all of them. "
    "Give each document its own row, or pass no cache."
)


def complete(
    arguments: dict[str, Any], traits: Traits, invariant: bool, outer: Reading | None
) -> Reading | None:
    """Change `arguments` so that documents stay apart and, if `invariant`, padding can't matter.

    `outer` is what a model around this one has read. None is returned for a pass with no tokens.
    """
    sent, tokens = arguments.pop(KEYWORD, PLAIN), tokens_in(arguments)
    if tokens is None or 0 in tokens.shape[:2] or not traits.reads_tokens:
        if outer is not None:  # an image encoder, which is handed the text's keywords too
            _drop(arguments, boundaries.KEYWORDS)
        _send(arguments, traits, PLAIN if sent.engine is None else sent)
        return None
    if invariant and any(arguments.get(name) is not None for name in _CROSSED):
        raise InvarianceError(
            "This model attends to images through a mask under which a row's result follows the "
            f"number of images in the other rows. Give it text alone, or {WITHOUT_GUARANTEE}."
        )
    if sent.engine is not None:
        arguments["attention_mask"] = nothing_padded(tokens)
        ranks_BS = arguments["position_ids"] if traits.has_temperature else None
        _send(arguments, traits, sent._replace(ranks_BS=ranks_BS))
        return Reading(tokens.shape[:2], sent)
    if outer is None and sent.documents is not None:  # recomputed, apart from the outer model
        outer = Reading(sent.documents.ids_BS.shape, sent)
    if outer is not None and outer.shape == tokens.shape[:2]:
        reading = Reading(outer.shape, Layout(*outer.layout[:2]), outer.dense)
    else:
        if outer is not None and traits.takes_cache:
            _require_one_per_row(outer.layout, f"This model adds tokens to its input. {_OWN_ROWS}")
        reading = _read(arguments, tokens, traits, invariant)
    _drop(arguments, boundaries.KEYWORDS)
    if reading.dense and traits.takes_cache and (traits.has_mixers or traits.blind_layer):
        raise LayoutError(
            "Some of this model's layers mix tokens without attention, and can't follow a dense "
            "attention_mask. Pass a [batch, tokens] mask, and position_ids for packed documents."
        )
    layout = _fit(arguments, reading.layout, traits)
    if not has_dense_mask(arguments) or layout.documents is not None:
        positions.fill_in(arguments, tokens, layout, traits, invariant)
    if traits.has_temperature:
        layout = layout._replace(ranks_BS=positions.ranks(arguments, tokens, layout))
    unmasked = arguments.get("attention_mask") is None and cache_in(arguments) is None
    if unmasked and traits.makes_masks and (traits.forwards_keywords or layout.documents):
        # Without a mask or a cache, transformers looks for documents itself, with a dense mask.
        arguments["attention_mask"] = nothing_padded(tokens)
    if traits.has_mixers or layout.documents is not None:
        _send(arguments, traits, layout)
    else:  # attention learns of padding from its mask
        _send(arguments, traits, layout._replace(real_BS=None))
    return reading._replace(layout=layout)


def caches_in(output: Any) -> list[Any]:
    values = output.values() if isinstance(output, dict) else output
    listed = values if isinstance(output, (dict, tuple)) else ()
    return [value for value in listed if hasattr(value, "get_seq_length")]


def mark_caches(reading: Reading, output: Any) -> None:
    """Note on the cache that a pass has filled what the next pass must know."""
    for cache in caches_in(output):
        setattr(cache, _HOLDS_DOCUMENTS, reading.layout.documents is not None)
        positions.note_lead(cache, reading.lead_B)


def _read(arguments: dict[str, Any], tokens: Tensor, traits: Traits, invariant: bool) -> Reading:
    cache, past, length = cache_in(arguments), past_in(arguments), tokens.shape[1]
    if getattr(cache, _HOLDS_DOCUMENTS, False) and past > 0:
        raise LayoutError(_NO_CACHING)
    mask_BK, dense = padding_in(arguments), has_dense_mask(arguments)
    real_BS = numbers_BS = found = None
    if mask_BK is not None and boundaries.is_numbered(mask_BK):
        if past > 0:
            raise LayoutError(_NO_CACHING)
        numbers_BS = newest(mask_BK, 0, length)
        mask_BK = arguments["attention_mask"] = (mask_BK > 0).to(mask_BK.dtype)
    if mask_BK is not None and not is_all_real(mask_BK := mask_BK.to(tokens.device, torch.bool)):
        real_BS = newest(mask_BK, past, length)
    if length > 1:
        masked = mask_BK is not None
        boundaries.check_nothing_was_prepended(arguments, tokens, real_BS)
        found = boundaries.documents_in(arguments, tokens, real_BS, numbers_BS, masked, dense)
    layout = Layout(real_BS, found)
    if found is not None and ((isinstance(past, Tensor) and is_tracing(past)) or past > 0):
        layout = _require_one_per_row(layout, _NO_CACHING)
    follows = invariant and not dense
    lead_B = positions.follow_cache(arguments, tokens, layout, traits) if follows else None
    return Reading(tokens.shape[:2], layout, dense, lead_B)


def _fit(arguments: dict[str, Any], layout: Layout, traits: Traits) -> Layout:
    """Refuse a layout that this model's own layers can't follow."""
    if traits.blind_layer is not None:
        cause = f"{traits.blind_layer} mixes tokens without attention, and can't be told"
        remedy = "or pin with invariant=True, which replaces the common kinds of such layer."
        if (mask_BK := padding_in(arguments)) is not None:
            message = f"{cause} to skip padding between real tokens. Pad on one side, {remedy}"
            require(has_no_holes(mask_BK.bool()), LayoutError, message)
            if traits.has_unknown_indexer:
                require(mask_BK[:, -1].bool().all(), LayoutError, _LEFT_ONLY)
        return _require_one_per_row(
            layout, f"{cause} where packed documents start. {_OWN_ROWS[:-1]}, {remedy}"
        )
    if layout.documents is None:
        return layout
    lost = traits.innermost and not (traits.takes_any_keyword and traits.takes_positions)
    if lost or arguments.get("encoder_hidden_states") is not None:
        return _require_one_per_row(
            layout,
            "This model can't pass the boundaries of packed documents on to its attention layers. "
            + _OWN_ROWS,
        )
    if traits.has_indexer:
        return _tell_indexer(arguments, layout)
    return layout


def _tell_indexer(arguments: dict[str, Any], layout: Layout) -> Layout:
    found: Any = layout.documents
    if found.ids_BS.shape[0] > 1 or layout.real_BS is not None:
        return _require_one_per_row(
            layout, "A sparse attention's indexer takes packed documents as one row, unpadded."
        )
    arguments["cu_seq_lens_q"] = found.packing.cu_seqlens
    return layout


def _require_one_per_row(layout: Layout, message: str) -> Layout:
    """A traced pass has `documents` whenever it could have some."""
    if layout.documents is not None:
        require(~layout.documents.starts_BS[:, 1:].any(), LayoutError, message)
    return layout._replace(documents=None)


def _send(arguments: dict[str, Any], traits: Traits, layout: Layout) -> None:
    foreign = tuple(key for key in arguments if key not in traits.parameters and key not in KNOWN)
    layout = Layout(*layout[:4], foreign)  # torch 2.11's Dynamo can't return what `_replace` made
    if traits.takes_any_keyword and (foreign or layout.matters):
        arguments[KEYWORD] = layout


def _drop(arguments: dict[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        arguments.pop(key, None)
