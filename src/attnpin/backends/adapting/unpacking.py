"""Packed sequences as a batch, for kernels that would otherwise score every pair of tokens."""

import torch
from torch import Tensor

from attnpin.backends.adapting.adapter import Result, hide_rows, zero_rows
from attnpin.backends.adapting.spans import rows_inside, sequence_of_rows
from attnpin.records.call import Call


def as_smaller_batch(call: Call, on_cpu: bool) -> Call | None:
    """A cached call with one sequence a row, if that has under half the scores of one long row.

    Each sequence's queries go to the end of its row, where bottom-right alignment expects them.
    """
    cu_seqlens_q, cu_seqlens_k = call.cu_seqlens_q, call.cu_seqlens_k
    assert cu_seqlens_q is not None
    queries = _longest(cu_seqlens_q, call.max_seqlen_q, call.q.shape[0], on_cpu)
    keys = call.k.shape[1]
    if cu_seqlens_k is not None:
        keys = _longest(cu_seqlens_k, call.max_seqlen_k, call.k.shape[0], on_cpu)
    batch = cu_seqlens_q.shape[0] - 1
    if 2 * batch * queries * keys >= call.q.shape[0] * call.k.shape[:-2].numel():
        return None
    q = _by_sequence(call.q, cu_seqlens_q, cu_seqlens_q[1:] - queries, queries)
    batched = call._replace(q=q, cu_seqlens_q=None, cu_seqlens_k=None)
    if cu_seqlens_k is None:
        return batched
    k, v = (_by_sequence(x, cu_seqlens_k, cu_seqlens_k[:-1], keys) for x in (call.k, call.v))
    return batched._replace(k=k, v=v, kv_lens=cu_seqlens_k.diff())


def repacked(call: Call, result: Result) -> Result:
    """The result of `as_smaller_batch`'s call, as that of `call`."""
    out, lse = result
    cu_seqlens, rows, queries = call.cu_seqlens_q, call.q.shape[0], out.shape[1]
    assert cu_seqlens is not None
    sequence_T = sequence_of_rows(cu_seqlens, rows)
    from_end_T = torch.arange(rows, device=out.device) - cu_seqlens[1:][sequence_T]
    place = sequence_T, (queries + from_end_T).clamp(0, queries - 1)
    result = out[place], None if lse is None else lse.mT[place].T
    return hide_rows(result, ~rows_inside(cu_seqlens, rows)[None])


def _longest(cu_seqlens: Tensor, bound: int | None, rows: int, on_cpu: bool) -> int:
    if on_cpu:  # where reading it costs no wait
        bound = int(cu_seqlens.diff().max())
    return rows if bound is None else max(1, min(bound, rows))


def _by_sequence(x_THD: Tensor, cu_seqlens: Tensor, start_B: Tensor, length: int) -> Tensor:
    """`length` rows from each start, with zeros for those of another sequence."""
    row_BS = start_B[:, None] + torch.arange(length, device=x_THD.device)
    own_BS = (row_BS >= cu_seqlens[:-1, None]) & (row_BS < cu_seqlens[1:, None])
    return zero_rows(x_THD[row_BS.clamp(0, x_THD.shape[0] - 1)], own_BS)
