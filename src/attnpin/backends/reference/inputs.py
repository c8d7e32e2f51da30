"""The operators' arguments, and where in its sequence each query and key stands."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnpin.records.call import UNLIMITED


class Inputs(NamedTuple):
    """The operators' arguments, in order. The first `DIFFERENTIABLE` can have gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    slopes: Tensor | None
    bias: Tensor | None
    mask: Tensor | None
    key_mask: Tensor | None
    kv_lens: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seed: Tensor | None
    scale: float
    softcap: float
    dropout_p: float
    left: int
    right: int


DIFFERENTIABLE = 6
TENSORS = 12
SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? slopes, Tensor? bias, Tensor? mask, "
    "Tensor? key_mask, Tensor? kv_lens, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seed, "
    "float scale, float softcap, float dropout_p, SymInt left, SymInt right"
)


class Tokens(NamedTuple):
    """Where each query or key stands, `[B, S]`. Packed tokens are a batch of one."""

    sequence: Tensor
    position: Tensor
    real: Tensor


def locate_tokens(x: Inputs) -> tuple[Tokens, Tokens]:
    if x.cu_seqlens_q is None:
        return _batched_tokens(x)
    if x.cu_seqlens_k is None:
        keys, lengths_B = _batched_keys(x)
        keys = Tokens(*(field.flatten()[None] for field in keys))
    else:
        keys, lengths_B = _packed_tokens(x.cu_seqlens_k, x.k.shape[0]), x.cu_seqlens_k.diff()
    queries = _packed_tokens(x.cu_seqlens_q, x.q.shape[0])
    # The extra entry serves the rows past the last boundary.
    shift = torch.nn.functional.pad(lengths_B - x.cu_seqlens_q.diff(), (0, 1))
    return queries._replace(position=queries.position + shift[queries.sequence]), keys


def _packed_tokens(boundaries: Tensor, rows: int) -> Tokens:
    row = torch.arange(rows, device=boundaries.device)[None]
    boundaries = boundaries.long().contiguous()
    sequence = torch.searchsorted(boundaries, row, right=True) - 1
    return Tokens(sequence, row - boundaries[sequence], row < boundaries[-1:])


def _batched_keys(x: Inputs) -> tuple[Tokens, Tensor]:
    """The keys of a `[B, K, G, D]` tensor, and each sequence's slots in use."""
    batch, slots = x.k.shape[:2]
    lengths_B = x.k.new_full((batch,), slots, dtype=torch.long) if x.kv_lens is None else x.kv_lens
    real = torch.arange(slots, device=x.k.device) < lengths_B[:, None]
    if x.key_mask is not None:
        real = real & x.key_mask
    sequence = torch.arange(batch, device=x.k.device)[:, None].expand(batch, slots)
    return Tokens(sequence, real.cumsum(1) - real.long(), real), lengths_B


def _batched_tokens(x: Inputs) -> tuple[Tokens, Tokens]:
    keys, lengths_B = _batched_keys(x)
    batch, queries = x.q.shape[:2]
    slot = torch.arange(queries, device=x.q.device) + (lengths_B[:, None] - queries)
    sequence = torch.arange(batch, device=x.q.device)[:, None].expand(batch, queries)
    position, real = slot, torch.ones_like(slot, dtype=torch.bool)
    positional = x.left != UNLIMITED or x.right != UNLIMITED or x.slopes is not None
    if positional and x.key_mask is not None and x.k.shape[1]:
        own = slot.clamp(0, x.k.shape[1] - 1)
        position = torch.where(slot < 0, slot, keys.position.gather(1, own))
        real = (slot < 0) | keys.real.gather(1, own)
    return Tokens(sequence, position, real), keys
