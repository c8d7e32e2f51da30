"""The bookkeeping and drawing that vLLM's standalone CPU runner leaves to compiled code.

A step has N sequences and T tokens. `rows_N` is each sequence's row in the runner's tables, which
have one for every request that it can hold. With no speculation, a sequence has one row of logits.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

__all__ = [
    "apply_logit_bias",
    "combine_sampled_and_draft_tokens",
    "compute_slot_mapping",
    "gather_block_table",
    "get_prompt_logprobs_token_ids",
    "gumbel_sample",
    "post_update",
    "prepare_pos_seq_lens",
    "prepare_prefill_inputs",
]
_BLOCK = 64


def _tokens(rows_N: Tensor, boundaries: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's row, and how many of its sequence's tokens precede it in this step."""
    starts_N = boundaries[: len(rows_N)].long()
    owners_T = torch.repeat_interleave(boundaries[1 : len(rows_N) + 1] - starts_N)
    return rows_N[owners_T], torch.arange(len(owners_T)) - starts_N[owners_T]


def _ids_at(all_ids: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
    return all_ids[rows, positions.clamp(max=all_ids.shape[1] - 1)]


def prepare_prefill_inputs(
    ids_T: Tensor,
    next_ids: Tensor,
    rows_N: Tensor,
    boundaries: Tensor,
    all_ids: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """`next_ids` is read only by speculation."""
    rows_T, offsets_T = _tokens(rows_N, boundaries)
    ids_T[: len(rows_T)] = _ids_at(all_ids, rows_T, computed[rows_T] + offsets_T)


def prepare_pos_seq_lens(
    rows_N: Tensor, boundaries: Tensor, computed: Tensor, positions_T: Tensor, lengths: Tensor
) -> None:
    rows_T, offsets_T = _tokens(rows_N, boundaries)
    positions_T[: len(rows_T)] = computed[rows_T] + offsets_T
    lengths.zero_()[: len(rows_N)] = computed[rows_N] + boundaries[: len(rows_N) + 1].diff()


def combine_sampled_and_draft_tokens(
    ids_T: Tensor,
    rows_N: Tensor,
    last_sampled: Tensor,
    boundaries: Tensor,
    lengths_N: Tensor,
    prefill_lengths: Tensor,
    *_: object,
) -> Tensor:
    """Feeds back each decoding sequence's last token, and says which tokens need logits."""
    last_N = boundaries[1 : len(rows_N) + 1].long() - 1
    decoding_N = lengths_N > prefill_lengths[rows_N]
    ids_T[last_N[decoding_N]] = last_sampled[rows_N[decoding_N], 0].to(ids_T.dtype)
    return last_N


def gather_block_table(
    table: Tensor, output: Tensor, rows_N: Tensor, counts: Tensor, padded: int
) -> None:
    """The runner has zeroed `output`."""
    counts_N = counts[rows_N]
    width = int(counts_N.max()) if len(rows_N) else 0
    output[: len(rows_N), :width] = table[rows_N, :width] * (
        torch.arange(width) < counts_N[:, None]
    )


def compute_slot_mapping(
    table: Tensor,
    slots: Tensor,
    rows_N: Tensor,
    boundaries: Tensor,
    positions: Tensor,
    page_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    if enabled:
        rows_T, _ = _tokens(rows_N, boundaries)
        positions_T = positions[: len(rows_T)]
        pages_T = table[rows_T, positions_T // page_size].long()
        slots[: len(rows_T)] = pages_T * page_size + positions_T % page_size


def get_prompt_logprobs_token_ids(
    count: int, boundaries: Tensor, rows_N: Tensor, computed: Tensor, all_ids: Tensor
) -> Tensor:
    """The token after each of this step's."""
    rows_T, offsets_T = _tokens(rows_N, boundaries)
    return _ids_at(all_ids, rows_T, computed[rows_T] + offsets_T + 1).long()


def post_update(
    rows_N: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    bin_counts: Tensor | None,
    sampled_N1: Tensor,
    counts_N: Tensor,
    rejected_N: Tensor,
    boundaries: Tensor,
    all_ids: Tensor,
    lengths: Tensor,
) -> None:
    drew_N = counts_N > 0  # not those whose prompt is still being read
    rows, tokens = rows_N[drew_N], sampled_N1[drew_N, 0]
    last_sampled[rows, 0] = tokens
    all_ids[rows, lengths[rows].clamp(max=all_ids.shape[1] - 1)] = tokens.to(all_ids.dtype)
    lengths[rows] += 1
    computed[rows_N] += boundaries[: len(rows_N) + 1].diff()


def apply_logit_bias(
    logits_NV: Tensor,
    rows_N: Tensor,
    positions_N: Tensor,
    allowed_counts: Tensor,
    allowed_ids: Tensor,
    bias_counts: Tensor,
    bias_ids: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_early: Tensor,
    stop_ids: Tensor,
    *_: object,
) -> None:
    """`allowed_token_ids`, `logit_bias` and `min_tokens`."""
    for logits_V, row, position in zip(logits_NV, rows_N.tolist(), positions_N, strict=True):
        if len(allowed := allowed_ids[row, : allowed_counts[row]]):
            kept = logits_V[allowed]
            logits_V.fill_(-torch.inf)[allowed] = kept
        logits_V[bias_ids[row, : bias_counts[row]]] += biases[row, : bias_counts[row]]
        if position + 1 < min_lengths[row]:
            stops = stop_ids[row, : stop_counts[row]]
            before = logits_V[stops]
            logits_V[stops] = -torch.inf
            if may_stop_early[row] and logits_V.max() == -torch.inf:  # a grammar has ended
                logits_V[stops] = before


def gumbel_sample(
    logits_NV: Tensor,
    rows_N: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions_N: Tensor,
    *_: object,
) -> Tensor:
    """Draws from logits that are tempered already. A seed and a position fix the draw.

    Drawing a block of the vocabulary, and then a token in it, gives the distribution that Gumbel
    noise on every logit would, at a small part of the cost.
    """
    pairs = zip(seeds[rows_N].tolist(), positions_N.tolist(), strict=True)
    uniforms_N2 = torch.tensor([_uniforms(*pair) for pair in pairs], dtype=torch.float64)
    count, size = logits_NV.shape
    weights_NV = torch.full((count, size + -size % _BLOCK), -torch.inf)
    weights_NV[:, :size] = logits_NV
    weights_NBK = weights_NV.sub_(weights_NV.amax(1, keepdim=True)).exp_().view(count, -1, _BLOCK)
    blocks_N = _pick(weights_NBK.sum(2), uniforms_N2[:, :1])
    within_N = _pick(weights_NBK[torch.arange(count), blocks_N], uniforms_N2[:, 1:])
    drawn_N = (blocks_N * _BLOCK + within_N).clamp(max=size - 1)
    if (greedy_N := temperatures[rows_N] == 0).any():
        drawn_N[greedy_N] = logits_NV[greedy_N].argmax(-1)
    return drawn_N


def _pick(weights_NK: Tensor, uniforms_N1: Tensor) -> Tensor:
    totals_NK = weights_NK.cumsum(1, dtype=torch.float64)
    found_N1 = torch.searchsorted(totals_NK, uniforms_N1 * totals_NK[:, -1:], right=True)
    return found_N1[:, 0].clamp(max=weights_NK.shape[1] - 1)  # a row of NaNs finds nothing


def _uniforms(seed: int, position: int) -> list[float]:
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=12).digest()
    return [int.from_bytes(half) / 2**48 for half in (digest[:6], digest[6:])]


def token_ranks(logits_NV: Tensor, tokens_N: Tensor) -> Tensor:
    """vLLM's own takes five times as long, and starts Dynamo."""
    rows = zip(logits_NV.float().numpy(), tokens_N.tolist(), strict=True)
    return torch.tensor([np.count_nonzero(row >= row[token]) for row, token in rows])
