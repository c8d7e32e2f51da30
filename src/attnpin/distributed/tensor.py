"""Tensor parallelism. Every linear layer is split by its outputs, so each sum stays on one rank."""

import torch

from attnpin.distributed.groups import Group, Sizes
from attnpin.distributed.hooks import Call, Steps


def gathering_input(group: Group, sizes: Sizes, call: Call) -> Steps:
    call.input = group.gather(call.input, -1, sizes)
    yield


def gathering_output(group: Group, sizes: Sizes, last: bool, call: Call) -> Steps:
    yield
    call.output = group.gather(call.output, -1, sizes, last)


def sharing_heads(group: Group, sizes: Sizes, heads: int, call: Call) -> Steps:
    """For keys or values with fewer heads than ranks: each rank gets the one that it attends to."""
    yield
    every = group.gather(call.output, -1, sizes).chunk(heads, -1)
    call.output = every[group.rank * heads // group.size].contiguous()


def looking_up(group: Group, sizes: Sizes, call: Call) -> Steps:
    """For an embedding whose rows are split."""
    table, ids, start, rows = call.module, call.input, group.start(sizes), sizes[group.rank]
    held = (ids >= start) & (ids < start + rows)
    # An id outside the vocabulary must fail, and on every rank.
    elsewhere = torch.where((ids < 0) | (ids >= sum(sizes)), rows, 0).to(ids.dtype)
    call.input = torch.where(held, ids - start, elsewhere)
    padding = table.padding_idx
    holds_padding = padding is not None and start <= padding < start + rows
    table.padding_idx = padding - start if holds_padding else None
    try:
        yield
    finally:
        table.padding_idx = padding
    call.output = group.overlay(call.output.masked_fill(~held[..., None], 0))
