"""Lay prompts out for `generate`, after whatever a caller's cache holds. W counts its slots."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from attnpin.hf import stamps
from attnpin.hf.stamps import cached

_HELD = "_attnpin_held"
_IN_USE = "in use"
_START_AFRESH = "Pass an empty cache, or none."


class _Held(NamedTuple):
    """What `rollout` left in a cache."""

    ids_BW: Tensor
    real_BW: Tensor
    as_returned: bool  # whether those are also the slots of its result
    ran_on: bool  # whether padding was fed as tokens to rows that had ended
    rope_deltas: Tensor | None  # how far images moved the positions; any other pass overwrites it


def arrange(root: Any, cache: Any, ids_BP: Tensor, real_BP: Tensor) -> tuple[Tensor, Tensor]:
    """For each slot, the column of `ids_BP` that it shows, and whether that is a token.

    `generate` continues from the last slot, so the padding of whatever is new goes to its left.
    """
    past = cached(cache)
    if (changed := stamps.changed_since_filling(cache, root)) is not None:
        raise ValueError(
            f"The cache was filled before a change to {changed}, so its keys are not those that "
            f"the model would compute now. {_START_AFRESH}"
        )
    held = _held(cache, past, len(ids_BP))
    old_BW = real_BP[:, :past] if held is None else held.real_BW[:, :past]
    new_B = real_BP.sum(1) - old_BW.sum(1)
    for row in (new_B < 1).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"Row {row} of input_ids has no token beyond those in the cache. Pass each whole "
            "conversation, with at least one new token."
        )
    width = int(new_B.max()) if past else ids_BP.shape[1]
    real_BW = torch.cat(
        [old_BW, torch.arange(width, 0, -1, device=new_B.device) <= new_B[:, None]], 1
    )
    columns_BW = torch.zeros_like(real_BW, dtype=torch.long)
    columns_BW[real_BW] = real_BP.nonzero()[:, 1]
    if held is not None:
        _check_continues(cache, held, ids_BP.gather(1, columns_BW[:, :past]))
        if held.rope_deltas is not None:
            root.base_model.rope_deltas = held.rope_deltas
    return columns_BW, real_BW


def take(cache: Any, prompts: int, samples: int) -> None:
    """Give it a row for each sample. Until `remember`, it is of no use to another rollout."""
    keys = (getattr(layer, "keys", None) for layer in getattr(cache, "layers", ()))
    first = next((x for x in keys if x is not None and x.ndim == 4), None)
    if samples > 1 and cached(cache) and first is not None and len(first) == prompts:
        cache.reorder_cache(torch.arange(prompts * samples, device=first.device) // samples)
    setattr(cache, _HELD, _IN_USE)


def remember(
    root: Any, cache: Any, ids_BW: Tensor, real_BW: Tensor, prompts: int, as_returned: bool
) -> None:
    """Note the slots that were just sampled, of which the first `prompts` were given."""
    spare = (0, cached(cache) - ids_BW.shape[1])  # the last token is not fed; waiting ranks run on
    ids_BW, real_BW = (torch.nn.functional.pad(x, spare) for x in (ids_BW, real_BW))
    deltas = getattr(root.base_model, "rope_deltas", None)
    if deltas is not None:
        deltas = deltas.repeat_interleave(len(ids_BW) // len(deltas), 0)
    ran_on = not real_BW[:, prompts:].all()
    setattr(cache, _HELD, _Held(ids_BW, real_BW, as_returned, ran_on, deltas))
    stamps.note_filling(cache, root, thorough=True)


def _held(cache: Any, past: int, rows: int) -> _Held | None:
    """None for a cache that is empty or that others filled, whose slots are the caller's."""
    held = getattr(cache, _HELD, None)
    if held is None or past == 0:
        return None
    if held == _IN_USE:
        raise ValueError(f"A rollout that was filling this cache did not finish. {_START_AFRESH}")
    if len(held.ids_BW) == rows and past <= held.ids_BW.shape[1]:
        return held
    if not held.as_returned:
        raise ValueError(
            "The cache has gained tokens or changed rows since rollout filled it, and its slots "
            f"are not those of input_ids, whose padding was moved. Pad on the left. {_START_AFRESH}"
        )
    return None


def _check_continues(cache: Any, held: _Held, ids_BW: Tensor) -> None:
    past = ids_BW.shape[1]
    differs_BW = (ids_BW != held.ids_BW[:, :past]) & held.real_BW[:, :past]
    for row, slot in differs_BW.nonzero()[:1].tolist():
        raise ValueError(
            f"Row {row} of input_ids has {int(ids_BW[row, slot])} where the cache holds "
            f"{int(held.ids_BW[row, slot])}, so it doesn't continue that conversation. "
            f"{_START_AFRESH}"
        )
    recurrent = cache_utils.LinearAttentionCacheLayerMixin
    if held.ran_on and any(isinstance(layer, recurrent) for layer in cache.layers):
        raise ValueError(
            "The cache's rows ended at different steps, and the padding that followed has entered "
            f"its recurrent state. {_START_AFRESH}"
        )
