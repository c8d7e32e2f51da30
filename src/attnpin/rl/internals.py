"""The private names of transformers that sampling and scoring rely on."""

from typing import Any

from torch import Tensor


def sampling_loop(model: Any, input_ids: Tensor, **keywords: Any) -> Tensor:
    """The loop that `generate` runs once it has prepared its arguments."""
    return type(model)._sample(model, input_ids, **keywords)


def padding_token(generation_config: Any) -> int:
    """What `generate` has settled on for rows that have ended."""
    token = generation_config._pad_token_tensor
    return 0 if token is None else int(token)


def repeats_inputs_its_own_way(model: Any) -> bool:
    """Whether `num_return_sequences` does more than repeat each entry of the first dimension."""
    return ".models." in type(model)._expand_inputs_for_generation.__module__
