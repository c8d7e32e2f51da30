"""Every layout in one form: a batch of rows, in which each query sees one span of key positions.

Masks for SDPA and block masks for FlexAttention are both made from this. Packed sequences become a
batch of one, with positions that run on from one sequence to the next.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attnpin.backends.adapting.adapter import Result
from attnpin.records.call import UNLIMITED, Call

ABSENT = -1  # the position of a slot that holds no key


class Spans(NamedTuple):
    """A query sees the keys with `first <= position <= last`. `first` is never negative."""

    key_position_BK: Tensor
    query_position_BQ: Tensor
    first_BQ: Tensor
    last_BQ: Tensor
    slopes_BHQ: Tensor | None  # float32; B and Q may be 1

    def visible_BQK(self) -> Tensor:
        position_B1K = self.key_position_BK[:, None]
        return (position_B1K >= self.first_BQ[..., None]) & (
            position_B1K <= self.last_BQ[..., None]
        )


def spans_of(call: Call) -> Spans:
    """For a call without pages. B is 1 if all the sequences are laid out alike."""
    if call.cu_seqlens_q is None:
        return _batched_spans(call)
    return _packed_spans(call, call.cu_seqlens_q.long().contiguous())


def as_rows(call: Call) -> Call:
    """Give packed q, k and v the leading dimension of one that their spans have."""
    if call.cu_seqlens_q is None:
        return call
    return call._replace(
        q=call.q[None], k=call.k.flatten(0, -3)[None], v=call.v.flatten(0, -3)[None]
    )


def from_rows(call: Call, result: Result) -> Result:
    """Undo `as_rows` for the result, and cut any columns that were added to v."""
    out, lse = result
    out = out[..., : call.v.shape[-1]]
    if call.cu_seqlens_q is None:
        return out, lse
    return out[0], None if lse is None else lse[0]


def real_keys_BK(call: Call) -> Tensor | None:
    """Which slots of a `[B, K, G, D]` cache hold keys. `None` if all do."""
    if call.kv_lens is None:
        return call.key_mask
    used_BK = torch.arange(call.k.shape[1], device=call.k.device) < call.kv_lens[:, None]
    return used_BK if call.key_mask is None else used_BK & call.key_mask


def real_queries_BQ(call: Call) -> Tensor | None:
    """The queries that padding doesn't hide. `None` if it hides none."""
    if call.key_mask is None or not call.positional:
        return None
    slot_BQ = _query_slots(call)
    return (slot_BQ < 0) | _at_slots(call.key_mask, slot_BQ)


def _query_slots(call: Call) -> Tensor:
    queries = call.q.shape[1]
    from_end_1Q = torch.arange(queries, device=call.q.device)[None] - queries
    return from_end_1Q + (call.k.shape[1] if call.kv_lens is None else call.kv_lens[:, None])


def _at_slots(x_BK: Tensor, slot_BQ: Tensor) -> Tensor:
    return x_BK.gather(1, slot_BQ.clamp(0, x_BK.shape[1] - 1).expand(x_BK.shape[0], -1))


def _batched_spans(call: Call) -> Spans:
    slot_BQ, real_BK = _query_slots(call), real_keys_BK(call)
    slopes = call.alibi_slopes
    if slopes is not None:
        slopes = slopes.float().reshape(-1, slopes.shape[-1], 1)
    if real_BK is None:
        key_BK = torch.arange(call.k.shape[1], device=call.k.device)[None]
        return _spans(call, key_BK, slot_BQ, 0, call.k.shape[1] - 1, slopes)
    counted_BK = real_BK.cumsum(1)
    key_BK = torch.where(real_BK, counted_BK - 1, ABSENT)
    query_BQ = torch.where(slot_BQ < 0, slot_BQ, _at_slots(key_BK, slot_BQ))
    last = counted_BK[:, -1:] - 1
    shown_BQ = real_queries_BQ(call)
    if shown_BQ is not None:
        last = torch.where(shown_BQ, last, ABSENT)
    return _spans(call, key_BK, query_BQ, 0, last, slopes)


def _packed_spans(call: Call, cu_seqlens_q: Tensor) -> Spans:
    key_K, start_B, end_B = _packed_keys(call)
    row_T = torch.arange(call.q.shape[0], device=call.q.device)
    sequence_T = sequence_of_rows(cu_seqlens_q, call.q.shape[0])
    query_T = row_T + (end_B - cu_seqlens_q[1:])[sequence_T]
    last_T = torch.where(row_T < cu_seqlens_q[-1:], end_B[sequence_T] - 1, ABSENT)
    slopes = call.alibi_slopes
    if slopes is not None:
        slopes = (slopes[:, None] if slopes.ndim == 1 else slopes[sequence_T].T).float()[None]
    return _spans(call, key_K[None], query_T[None], start_B[sequence_T][None], last_T[None], slopes)


def _packed_keys(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Each key's position, and where each sequence's positions start and end."""
    position_K = torch.arange(call.k.shape[:-2].numel(), device=call.k.device)
    if call.cu_seqlens_k is not None:
        bounds = call.cu_seqlens_k.long()
        return torch.where(position_K < bounds[-1:], position_K, ABSENT), bounds[:-1], bounds[1:]
    real_BK = real_keys_BK(call)
    assert real_BK is not None  # packed queries over a cache come with kv_lens
    start_B = torch.arange(call.k.shape[0], device=call.k.device) * call.k.shape[1]
    return torch.where(real_BK.flatten(), position_K, ABSENT), start_B, start_B + real_BK.sum(1)


def rows_inside(cu_seqlens: Tensor, rows: int) -> Tensor:
    """Which packed rows come before the last boundary."""
    return torch.arange(rows, device=cu_seqlens.device) < cu_seqlens[-1:]


def sequence_of_rows(cu_seqlens: Tensor, rows: int) -> Tensor:
    """Each packed row's sequence. Rows past the last boundary count with the last sequence."""
    row_T = torch.arange(rows, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    following_T = torch.searchsorted(cu_seqlens.contiguous(), row_T, right=True)
    return (following_T - 1).clamp(0, cu_seqlens.shape[0] - 2)


def _spans(
    call: Call,
    key_BK: Tensor,
    query_BQ: Tensor,
    first: Tensor | int,
    last: Tensor | int,
    slopes_BHQ: Tensor | None,
) -> Spans:
    """Narrow each query's whole sequence, `first` to `last`, to its reach."""
    left, right = call.reach
    first_BQ, last_BQ = torch.zeros_like(query_BQ) + first, torch.zeros_like(query_BQ) + last
    if left != UNLIMITED:
        first_BQ = torch.maximum(first_BQ, query_BQ - left)
    if right != UNLIMITED:
        last_BQ = torch.minimum(last_BQ, query_BQ + right)
    return Spans(key_BK, query_BQ, first_BQ, last_BQ, slopes_BHQ)


def padded_to(x: Tensor, size: int, value: float) -> Tensor:
    """Lengthen the last dimension."""
    return functional.pad(x, (0, size - x.shape[-1]), value=value)
