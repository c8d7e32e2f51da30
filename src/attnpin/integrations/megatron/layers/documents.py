"""Where a rank's tokens lie in their documents, and which keys they see.

Context parallelism over n ranks cuts each document into 2n equal runs, and gives rank r the r-th
from the start and the r-th from the end.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnpin.distributed.groups import Group
from attnpin.integrations.megatron.layers.stand_in import unwatched
from attnpin.invariance.refusals import Refusal
from attnpin.ops.banning import require


class Documents(NamedTuple):
    bounds: Tensor  # of this rank's part of each. Rows that aren't packed have one.
    longest: int | None  # no whole one is longer
    positions_S: Tensor
    cp: Group | None


@unwatched
def documents_of(slots: int, packed: Any, cp: Group | None, device: torch.device) -> Documents:
    ranks = 1 if cp is None else cp.size
    longest: int | None = slots * ranks
    whole = torch.arange(2, dtype=torch.int32, device=device) * slots * ranks
    if packed is not None:
        whole, longest = _packed_bounds(packed, ranks)
        ends = (
            f"cu_seqlens ends at {{}}, but the ranks hold {slots * ranks} tokens. Cover them all."
        )
        require(whole[-1:] == slots * ranks, whole[-1:], ends)
    bounds, slot_S = whole // ranks, torch.arange(slots, dtype=whole.dtype, device=device)
    document_S = torch.searchsorted(bounds, slot_S, right=True) - 1
    positions_S = slot_S - bounds[document_S]
    if cp is not None:
        uneven = f"A sequence has {{}} tokens. Pad each to a multiple of {2 * ranks} for its ranks."
        require(whole.diff() % (2 * ranks) == 0, whole.diff(), uneven)
        run_S = (bounds.diff() // 2)[document_S]
        skipped_S = torch.where(positions_S < run_S, cp.rank, 2 * ranks - 2 - cp.rank)
        positions_S = positions_S + skipped_S * run_S
    return Documents(bounds, longest, positions_S, cp)


def _packed_bounds(packed: Any, ranks: int) -> tuple[Tensor, int | None]:
    """Padding follows its sequence, so no real token sees it."""
    if packed.qkv_format != "thd":
        raise Refusal(f"got packed_seq_params in the format {packed.qkv_format!r}. Use 'thd'.")
    if getattr(packed, "local_cp_size", None) not in (None, ranks):
        raise Refusal("got packed_seq_params with a local_cp_size of their own. Leave it unset.")
    is_padded = packed.cu_seqlens_q_padded is not None
    queries, keys = (
        getattr(packed, f"cu_seqlens_{name}{'_padded' * is_padded}") for name in ("q", "kv")
    )
    if keys is not None and keys is not queries and not torch.equal(queries, keys):
        raise Refusal("got other cu_seqlens for keys than for queries. Give both the same.")
    return queries, None if is_padded else int(packed.max_seqlen_q)


@unwatched
def check_mask(hidden: Tensor, documents: Documents, is_packed: bool) -> None:
    """Megatron counts positions from a row's start, so it may hide only what follows a token."""
    own_S = documents.positions_S.long()
    keys = len(own_S) * (1 if documents.cp is None else documents.cp.size)
    shapes = ((1, 1, keys), (1, len(own_S), keys))
    if not is_packed and hidden.dtype == torch.bool and hidden.shape[1:] in shapes:
        later = torch.arange(keys, device=hidden.device) > own_S[:, None]
        hidden = hidden | later if hidden.shape[2] == 1 else hidden
        is_padding = hidden.gather(3, own_S.expand(len(hidden), 1, -1)[..., None])
        if ((hidden == later) | is_padding).all():
            return
    raise Refusal(
        "got an attention_mask that is more than causal, with padding on the right. Pass None, "
        "and pad on the right or give packed_seq_params."
    )


def seen_by_runs(documents: Documents, cp: Group) -> tuple[Tensor, Tensor, Tensor]:
    """The bounds of this rank's runs, those of the keys that each sees, and the places of those
    keys among all the ranks'."""
    bounds, slots = documents.bounds, len(documents.positions_S)
    run_R = (bounds.diff() // 2).repeat_interleave(2)
    is_first_R = torch.arange(len(run_R), device=bounds.device) % 2 == 0
    seen_R = run_R * torch.where(is_first_R, cp.rank + 1, 2 * cp.size - cp.rank)
    queries, keys = (torch.cat([bounds[:1], x.cumsum(0).to(bounds.dtype)]) for x in (run_R, seen_R))
    count = slots * (2 * cp.size + 1) // 2
    viewer_K = torch.repeat_interleave(seen_R, output_size=count)
    position_K, run_K = torch.arange(count, device=bounds.device) - keys[viewer_K], run_R[viewer_K]
    number_K = position_K // run_K
    holder_K = torch.minimum(number_K, 2 * cp.size - 1 - number_K)
    slot_K = bounds[viewer_K // 2] + position_K % run_K + (number_K >= cp.size) * run_K
    return queries, keys, holder_K * slots + slot_K
