"""FlexAttention's block mask, worked out from spans without looking at every query and key."""

import torch
from torch import Tensor

from attnpin.backends.adapting.spans import ABSENT, Spans, padded_to

BLOCK = 128
SINK = -2  # the position of an extra key that every query sees
_FAR = 2**31 - 1


def block_lists(
    spans: Spans, batch: int, skip_mask_in_full_blocks: bool, backward: bool
) -> dict[str, Tensor]:
    """`BlockMask`'s tensors, by the names of its arguments."""
    some_BMN, every_BMN = (x.expand(batch, -1, -1) for x in _overlaps(spans))
    if skip_mask_in_full_blocks:
        kinds = {"": some_BMN & ~every_BMN, "full_": every_BMN}
    else:
        kinds = {"": some_BMN}
    lists = {}
    for kind, chosen_BMN in kinds.items():
        lists[f"{kind}kv_num_blocks"], lists[f"{kind}kv_indices"] = _listed(chosen_BMN)
        if backward:
            lists[f"{kind}q_num_blocks"], lists[f"{kind}q_indices"] = _listed(chosen_BMN.mT)
    return lists


def _overlaps(spans: Spans) -> tuple[Tensor, Tensor]:
    """For M blocks of queries and N of keys: may some query see some key; do all see all?"""
    key_BK, first_BQ, last_BQ = spans.key_position_BK, spans.first_BQ, spans.last_BQ
    blind_BQ = first_BQ > last_BQ
    earliest_first_BM1 = _in_blocks(first_BQ.masked_fill(blind_BQ, _FAR), _FAR).amin(2)[..., None]
    latest_last_BM1 = _in_blocks(last_BQ.masked_fill(blind_BQ, ABSENT), ABSENT).amax(2)[..., None]
    latest_first_BM1 = _in_blocks(first_BQ, _FAR).amax(2)[..., None]
    earliest_last_BM1 = _in_blocks(last_BQ, ABSENT).amin(2)[..., None]
    key_B1NX = _in_blocks(key_BK, ABSENT)[:, None]
    lowest_real_B1N = key_B1NX.masked_fill(key_B1NX < 0, _FAR).amin(3)
    highest_B1N = key_B1NX.amax(3)
    some = (lowest_real_B1N <= latest_last_BM1) & (highest_B1N >= earliest_first_BM1)
    every = (key_B1NX.amin(3) >= latest_first_BM1) & (highest_B1N <= earliest_last_BM1)
    has_queries_BM1 = _in_blocks(torch.ones_like(first_BQ), 0).amax(2)[..., None] > 0
    return some | ((key_B1NX == SINK).any(3) & has_queries_BM1), every


def _in_blocks(x_BS: Tensor, filler: int) -> Tensor:
    # Always two blocks or more: Dynamo would compile once for one block and again for several.
    blocks = x_BS.shape[1] // BLOCK + 2
    return padded_to(x_BS, blocks * BLOCK, filler).unflatten(1, (blocks, BLOCK))


def _listed(chosen_BMN: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many columns are chosen, and all columns with those first, in order."""
    chosen_B1MN = chosen_BMN[:, None].to(torch.int32, memory_format=torch.contiguous_format)
    columns = chosen_B1MN.argsort(dim=-1, descending=True, stable=True)
    return chosen_B1MN.sum(-1).int().contiguous(), columns.int().contiguous()
