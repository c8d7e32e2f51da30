"""Stands in for `flash_attn.bert_padding`."""

import torch
from torch import Tensor

from attnpin.dispatch.arguments.operands import check_is_tensor
from attnpin.padding import pad, unpad


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packed tokens, their indices, `cu_seqlens`, the longest length, and each row's used tokens.

    The first four include `unused_mask`'s tokens. Sizes are exact, so this waits for the device;
    `attnpin.unpad` doesn't.
    """
    check_is_tensor("attention_mask", attention_mask)
    real = attention_mask != 0
    kept = real if unused_mask is None else real | (unused_mask != 0)
    return *unpad(hidden_states, kept, tight=True), real.sum(-1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return pad(hidden_states, indices, batch, seqlen)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, with `values` as the rows at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)
