"""Positions that padding, packing and caching don't move. A token's rank counts the real tokens
before it in its own document."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnpin.compat.transformers import GENERATION_POSITIONS
from attnpin.hf import documents
from attnpin.hf.arguments import cache_in, newest, padding_in, past_in
from attnpin.hf.layout import Layout, LayoutError
from attnpin.hf.refusals import require
from attnpin.hf.traits import Traits
from attnpin.records.errors import InvarianceError

_LEAD = "_attnpin_lead"
_NO_LEAD = -(2**62)
_GO_BACK = (
    "position_ids don't carry on from those of the cached tokens. In one pass that would start a "
    "new document, and documents can't share a cache. Give each token the next position, and pad "
    "on the left for generate."
)


def text_positions(arguments: dict[str, Any], tokens: Tensor) -> Tensor | None:
    """`[B, S]`, if the caller gave them. With images they are the first of four rows."""
    positions = arguments.get("position_ids")
    if not isinstance(positions, Tensor):
        return None
    if positions.ndim == 3 and positions.shape[0] == 4:
        positions = positions[0]
    if positions.ndim > 2 or positions.shape[-1] != tokens.shape[1]:
        return None
    return positions.to(tokens.device).expand(tokens.shape[0], -1)


def ranks(arguments: dict[str, Any], tokens: Tensor, layout: Layout) -> Tensor:
    """`[B, S]`, and 0 for padding."""
    if layout.documents is not None:
        return documents.positions_within(layout.documents.starts_BS, layout.real_BS)
    mask_BK, past, length = padding_in(arguments), past_in(arguments), tokens.shape[1]
    if mask_BK is None:
        return (torch.arange(length, device=tokens.device) + past).expand(tokens.shape[0], -1)
    mask_BK = mask_BK.to(tokens.device, torch.bool)
    return newest((mask_BK.cumsum(1) - 1) * mask_BK, past, length)


def fill_in(
    arguments: dict[str, Any], tokens: Tensor, layout: Layout, traits: Traits, invariant: bool
) -> None:
    """Give `position_ids` before any model can fill them in by counting slots."""
    mask_BK, packed = padding_in(arguments), layout.documents is not None
    if arguments.get("position_ids") is not None:
        return
    if traits.placed_by_images:  # from the mask; without images, it leaves them to its decoder
        if packed and any(k.endswith("grid_thw") and v is not None for k, v in arguments.items()):
            raise LayoutError(
                "This model would count positions across packed documents that hold images. "
                "Pass position_ids that start again in each."
            )
    elif packed or (invariant and (mask_BK is not None or _skips_while_decoding(traits))):
        if traits.takes_positions:
            arguments["position_ids"] = _as_the_model_counts(arguments, tokens, layout, traits)
        elif traits.innermost and mask_BK is not None:
            real_BK = mask_BK.bool()
            require(
                (real_BK[:, :-1] | ~real_BK[:, 1:]).all(),
                InvarianceError,
                "attention_mask has padding before real tokens, which would shift their positions, "
                "and this model takes no position_ids. Pad on the right.",
            )


def follow_cache(
    arguments: dict[str, Any], tokens: Tensor, layout: Layout, traits: Traits
) -> Tensor | None:
    """Refuse positions that one pass over all the tokens would read as a new document's.

    Returns each row's lead of position over rank, for `note_lead`. It never falls, and cropping a
    cache leaves it as it is.
    """
    positions_BS, cache = text_positions(arguments, tokens), cache_in(arguments)
    if layout.documents is not None or (cache is None and arguments.get("use_cache") is False):
        return None
    if positions_BS is None:
        if arguments.get("position_ids") is not None or traits.placed_by_images:
            return None
        return tokens.new_full((1,), traits.first_position, dtype=torch.long)
    leads_BS = positions_BS.long() - ranks(arguments, tokens, layout)
    spare_BS = torch.zeros_like(leads_BS).bool() if layout.real_BS is None else ~layout.real_BS
    if is_tracing(leads_BS):
        if cache is not None:
            require(((leads_BS >= 0) | spare_BS).all(), ValueError, _GO_BACK)
        return None
    latest_B = leads_BS.masked_fill(spare_BS, _NO_LEAD).amax(1)
    earlier_B = getattr(cache, _LEAD, None)
    if earlier_B is None or past_in(arguments) == 0:
        return latest_B
    if len(earlier_B) != len(latest_B):  # rows have been dropped or repeated
        earlier_B = earlier_B.amin(0, keepdim=True)
    require(((leads_BS >= earlier_B[:, None]) | spare_BS).all(), ValueError, _GO_BACK)
    return torch.maximum(latest_B, earlier_B)


def note_lead(cache: Any, lead_B: Tensor | None) -> None:
    setattr(cache, _LEAD, lead_B)


def _as_the_model_counts(
    arguments: dict[str, Any], tokens: Tensor, layout: Layout, traits: Traits
) -> Tensor:
    if traits.padding_id is None or traits.is_decoder or tokens.ndim == 3:
        return ranks(arguments, tokens, layout) + traits.first_position
    counted_BS = tokens != traits.padding_id
    if layout.real_BS is not None:
        counted_BS = counted_BS & layout.real_BS
    found = layout.documents
    starts_BS = torch.zeros_like(counted_BS) if found is None else found.starts_BS
    return (documents.positions_within(starts_BS, counted_BS) + 1) * counted_BS + traits.padding_id


def _skips_while_decoding(traits: Traits) -> bool:
    """Its own rule would skip a padding token that was sampled, which a cache then counts."""
    return traits.padding_id is not None and traits.is_decoder


class ForGeneration:
    """RoBERTa counts positions from its padding token's id, but its `generate` from 0."""

    def __init__(self, model: Any, first: int) -> None:
        self.model, self.first = model, first

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        stock = getattr(type(self.model), GENERATION_POSITIONS)
        return stock(self.model, *args, **kwargs) + self.first
