"""transformers' composed mask functions, rebuilt so that a window counts real tokens alone."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import masking_utils

from attnpin.compat.transformers import mask_parts

MaskFunction = Callable[..., Any]

_COMBINERS = {"and_mask": masking_utils.and_masks, "or_mask": masking_utils.or_masks}
_BY_ORDER = (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)


def counting_real_tokens(function: MaskFunction, ranks_BK: Tensor) -> MaskFunction | None:
    """None if any part of `function` is of a kind that isn't known."""
    parts = mask_parts(function)
    if function in _BY_ORDER or parts.keys() == {"block_sequence_ids"}:
        return function
    if parts.keys() == {"sliding_window"}:
        return lambda row, head, q, k: function(row, head, ranks_BK[row, q], ranks_BK[row, k])
    if parts.keys() != {"mask_functions"} or function.__name__ not in _COMBINERS:
        return None
    rebuilt = [counting_real_tokens(part, ranks_BK) for part in parts["mask_functions"]]
    return None if None in rebuilt else _COMBINERS[function.__name__](*rebuilt)
