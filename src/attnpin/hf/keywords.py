"""The keywords that a model may hand its attention function. Any other could change the result."""

from collections.abc import Collection
from typing import Any

from torch import nn

from attnpin.hf.layout import KEYWORD
from attnpin.records.errors import BackendError

_HONOURED = """
    softcap s_aux position_bias indices sliding_window is_causal cu_seq_lens_q cu_seq_lens_k
"""
# They are on their way to other code, or only help a kernel to plan.
_PASSING_THROUGH = """
    position_ids cache_position use_cache return_dict logits_to_keep num_items_in_batch
    output_attentions output_hidden_states output_router_logits max_length_q max_length_k
    deterministic
"""
_PASSING_THROUGH += " user_cache"  # use_cache, as Nemotron-H spelled it before transformers 5.9
KNOWN = frozenset({KEYWORD, *_HONOURED.split(), *_PASSING_THROUGH.split()})


def check_keywords(layer: nn.Module, keywords: dict[str, Any], foreign: Collection[str]) -> None:
    """`foreign` ones came from the model's caller, and the stock model ignores them too."""
    if keywords.get("output_attentions"):
        raise ValueError(
            "output_attentions=True needs attention weights, which fused kernels never form. "
            "Call attnpin.unpin(model) and model.set_attn_implementation('eager') to see them."
        )
    for name, value in keywords.items():
        if name not in KNOWN and name not in foreign and value is not None:
            raise unknown_keyword(layer, name)


def unknown_keyword(layer: nn.Module, name: str) -> BackendError:
    return BackendError(
        f"{type(layer).__name__} passes `{name}` to its attention function, and no backend takes "
        "that. This model can't be pinned: call attnpin.unpin(model)."
    )
