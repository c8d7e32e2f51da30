"""The arguments that sampling and scoring share."""

import inspect
import re
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from attnpin.distributed.pins import policy_of
from attnpin.distributed.wrappers import unwrap
from attnpin.hf.media import is_placeholder


def language_model(model: nn.Module) -> Any:
    """The causal language model inside any wrappers."""
    root = unwrap(model)
    if not isinstance(root, PreTrainedModel) or root.get_output_embeddings() is None:
        raise TypeError(
            f"model is a {type(root).__name__}, which has no language-model head. "
            "Load it with AutoModelForCausalLM."
        )
    if getattr(root.config, "is_encoder_decoder", False) or not root.can_generate():
        raise TypeError(
            f"model is a {type(root).__name__}, which doesn't predict each token from those "
            "before it. Use a causal language model."
        )
    return root


def takes(root: nn.Module, keyword: str) -> bool:
    return keyword in inspect.signature(type(root).forward).parameters


def without_router_loss(root: Any) -> dict[str, bool]:
    """A config may ask for it, but it sums over the batch, and fails on a decoding step."""
    configs = (root.config, root.config.get_text_config())
    asked = any(getattr(config, "output_router_logits", False) for config in configs)
    return {"output_router_logits": False} if asked else {}


def is_invariant(root: nn.Module) -> bool:
    policy = policy_of(root)
    return policy is not None and policy.invariant


def real_tokens(root: Any, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Check both arguments, and return a boolean `[B, S]` that is false for padding."""
    if not isinstance(input_ids, Tensor):
        raise TypeError(
            f"input_ids is a {type(input_ids).__name__}. Pass a tensor, such as "
            "tokenizer(texts, padding=True, return_tensors='pt').input_ids."
        )
    if input_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"input_ids is {input_ids.dtype}. Pass int32 or int64 token ids.")
    if input_ids.ndim != 2:
        raise ValueError(
            f"input_ids is {tuple(input_ids.shape)}; it must be [batch, tokens]. "
            "For one sequence, pass input_ids[None]."
        )
    real_BS = as_boolean("attention_mask", attention_mask, input_ids)
    size = root.config.get_text_config().vocab_size
    size = getattr(root.get_input_embeddings(), "num_embeddings", size)
    unknown = input_ids[real_BS & ((input_ids < 0) | (input_ids >= size))]
    unknown = unknown[~is_placeholder(root, unknown)]  # Gemma 3's lies past its table
    if len(unknown):
        raise ValueError(
            f"input_ids holds {int(unknown[0])}, but the model's tokens are 0 to {size - 1}. "
            "Use the model's own tokenizer, and hide padding with attention_mask."
        )
    return real_BS


def most_positions(root: Any) -> int:
    return _rows_of_position_table(root) or 2**24  # float32 tells no more apart


def check_positions(limit: int, longest: int, new_tokens: int = 0) -> None:
    """The last new token is never run."""
    if longest + max(new_tokens - 1, 0) > limit:
        more = f", and would get {new_tokens} new ones" if new_tokens else ""
        raise ValueError(
            f"A row of input_ids has {longest} tokens{more}, but this model has "
            f"only {limit} positions. Use shorter sequences, or a smaller max_new_tokens."
        )


def counts_padding(root: Any) -> bool:
    """Whether it looks positions up by slot. An invariant pin refuses that itself."""
    if takes(root, "position_ids") or is_invariant(root):
        return False
    return _rows_of_position_table(root) is not None


def _rows_of_position_table(root: Any) -> int | None:
    """None if positions are computed, and so can run past `max_position_embeddings`."""
    config = root.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if not isinstance(limit, int) or getattr(config, "rope_parameters", None):
        return None
    for name, table in chain(root.named_parameters(), root.named_buffers()):
        # Some tables have two spare rows in front, and RoBERTa counts on from its padding.
        if re.search("pos|wpe", name) and table.ndim == 2 and 0 <= len(table) - limit <= 2:
            owner = root.get_submodule(name.rpartition(".")[0])
            if hasattr(owner, "make_weights"):  # sinusoids that are extended on demand
                return None
            skipped = getattr(owner, "padding_idx", None)
            return limit if skipped is None else min(limit, len(table) - skipped - 1)
    return None


def as_boolean(name: str, mask: Tensor | None, input_ids: Tensor) -> Tensor:
    if mask is None:
        return torch.ones_like(input_ids, dtype=torch.bool)
    if not isinstance(mask, Tensor):
        raise TypeError(f"{name} is a {type(mask).__name__}. Pass a tensor, or None.")
    if mask.shape != input_ids.shape:
        raise ValueError(
            f"{name} is {tuple(mask.shape)} and input_ids {tuple(input_ids.shape)}. "
            "Give the mask one entry for each token."
        )
    odd = mask[(mask != 0) & (mask != 1)]
    if len(odd):
        raise ValueError(f"{name} holds {odd[0].item()}; it must be 1 for a token and 0 elsewhere.")
    return mask.to(input_ids.device, torch.bool)
