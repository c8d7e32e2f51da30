"""Python in place of the Triton kernels in vLLM 0.24's V2 runner, which has no form for a CPU.

`operators` holds those that later releases leave to a plug-in too, and has the legend of shapes.
"""

from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from operator import attrgetter
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnpin.compat.vllm import replace

_RUNNER = "vllm.v1.worker.gpu"
_AS_LATER = (
    "combine_sampled_and_draft_tokens",
    "post_update",
    "prepare_pos_seq_lens",
    "prepare_prefill_inputs",
)


def supply(operators: ModuleType, truncate: Callable[..., Tensor], interpreted: bool) -> None:
    """If Triton's interpreter is on, it runs vLLM's own kernels wherever it can."""
    found: dict[str, Any] = {
        "sample.sampler:gumbel_sample": lambda *args, **_: operators.gumbel_sample(*args),
        "sample.sampler:apply_top_k_top_p": truncate,
        "structured_outputs:StructuredOutputsWorker.apply_grammar_bitmask": _apply_grammars,
    }
    if not interpreted:
        found |= _bookkeeping(operators) | _sampling(operators)
    for path, new in found.items():
        module, _, inner = path.partition(":")
        owner, (parent, _, name) = import_module(f"{_RUNNER}.{module}"), inner.rpartition(".")
        replace(attrgetter(parent)(owner) if parent else owner, name, new)


class _Kernel:
    """Is launched as Triton's are."""

    def __init__(self, run: Callable[..., object]) -> None:
        self.run = run

    def __getitem__(self, grid: Any) -> Callable[..., object]:
        return self.run


def _bookkeeping(operators: ModuleType) -> dict[str, Any]:
    def gather(self: Any, rows_N: Tensor, num_reqs_padded: int) -> tuple[Tensor, ...]:
        return tuple(table.gpu[rows_N] for table in self.block_tables)

    def slots(
        self: Any, rows_N: Tensor, boundaries: Tensor, positions: Tensor, num_tokens_padded: int
    ) -> Tensor:
        groups = zip(self.block_tables, self.slot_mappings, self.kernel_block_sizes, strict=True)
        for table, out, size in groups:
            step = (rows_N, boundaries, positions)
            operators.compute_slot_mapping(table.gpu, out, *step, size, True, -1)
        return self.slot_mappings[:, :num_tokens_padded]

    return {f"model_runner:{name}": getattr(operators, name) for name in _AS_LATER} | {
        "buffer_utils:StagedWriteTensor.apply_write": _write,
        "buffer_utils:FusedStagedWriter.apply": lambda _, tables, *rest: list(map(_write, tables)),
        "block_table:BlockTables.gather_block_tables": gather,
        "block_table:BlockTables.compute_slot_mappings": slots,
        # Attention reads no slot that it hasn't written, and only speculation reads the second.
        "model_runner:KVBlockZeroer.zero_block_ids": lambda *_: None,
        "model_states.mamba_hybrid:_scatter_num_accepted_kernel": _Kernel(lambda *_, **named: None),
    }


def _write(staged: Any) -> None:
    table_RC = staged.gpu.view(staged.num_rows, -1).numpy()
    spans = pairwise([0, *staged._staged_write_cu_lens])
    places = zip(staged._staged_write_indices, staged._staged_write_starts, spans, strict=True)
    for row, start, (first, end) in places:
        table_RC[row, start : start + end - first] = staged._staged_write_contents[first:end]
    staged.clear_staged_writes()


def _sampling(operators: ModuleType) -> dict[str, Any]:
    def bias(*args: Any) -> None:
        *first, stop_counts, stop_ids = args
        operators.apply_logit_bias(*first, stop_counts, torch.zeros_like(stop_counts), stop_ids)

    def rank(
        out_N: Tensor, logits_NV: Tensor, stride: int, tokens_N: Tensor, *_: Any, **named: Any
    ) -> None:
        out_N.copy_(operators.token_ranks(logits_NV, tokens_N))

    prompt_ids = "get_prompt_logprobs_token_ids"
    return {
        f"sample.prompt_logprob:{prompt_ids}": getattr(operators, prompt_ids),
        "sample.sampler:get_num_sampled_and_rejected": _count_draws,
        "sample.sampler:get_num_nans": lambda logits_NV: logits_NV.isnan().sum(1),
        "sample.states:apply_temperature": _temper,
        "sample.states:apply_min_p": _cut_below,
        "sample.logit_bias:apply_logit_bias": bias,
        "sample.penalties:bincount": lambda *_: None,  # `_penalise` counts for itself
        "sample.penalties:PenaltiesState.apply_penalties": _penalise,
        "sample.bad_words:BadWordsState.apply_bad_words": _bar_words,
        "sample.logprob:_ranks_kernel": _Kernel(rank),
        "sample.logprob:_fill_logprob_token_ids_kernel": _Kernel(_list_tokens),
    }


def _count_draws(
    ones_N: Tensor, lengths: Tensor, _: Tensor, rows_N: Tensor, prefill_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    return ones_N * (lengths[: len(rows_N)] >= prefill_lengths[rows_N]), torch.zeros_like(ones_N)


def _temper(logits_NV: Tensor, rows_N: Tensor, temperatures: Tensor) -> None:
    temperatures_N1 = temperatures[rows_N, None]
    logits_NV /= temperatures_N1.masked_fill(temperatures_N1 == 0, 1.0)


def _cut_below(logits_NV: Tensor, rows_N: Tensor, min_ps: Tensor) -> None:
    least_N1 = logits_NV.amax(1, keepdim=True) + min_ps[rows_N, None].log()
    logits_NV.masked_fill_(logits_NV < least_N1, -torch.inf)


def _said(requests: Any, row: int) -> tuple[Tensor, Tensor]:
    """A sequence's tokens so far, and those of them that it drew."""
    ids = requests.all_token_ids.gpu[row, : requests.total_len.gpu[row]]
    return ids, ids[requests.prompt_len.np[row] :]


def _penalise(self: Any, logits_NV: Tensor, _: Tensor, rows_N: np.ndarray, *rest: Any) -> None:
    for index in np.flatnonzero(self.use_penalty[rows_N]):
        logits_V, row = logits_NV[index], rows_N[index]
        ids, drawn = _said(self.req_states, row)
        factor, seen = self.repetition_penalty.cpu[row], logits_V[ids]
        logits_V[ids] = torch.where(seen > 0, seen / factor, seen * factor)
        counts_V = torch.bincount(drawn, minlength=len(logits_V))
        logits_V -= self.frequency_penalty.cpu[row] * counts_V
        logits_V -= self.presence_penalty.cpu[row] * (counts_V > 0)


def _bar_words(self: Any, logits_NV: Tensor, _: Tensor, rows_N: np.ndarray, *rest: Any) -> None:
    for index in np.flatnonzero(self.num_bad_words.np[rows_N]):
        row = rows_N[index]
        drawn = _said(self.req_states, row)[1].tolist()
        ends = self.bad_word_offsets.gpu[row, : self.num_bad_words.np[row] + 1]
        for start, end in pairwise(ends.tolist()):
            *before, last = self.bad_word_token_ids.gpu[row, start:end].tolist()
            if not before or drawn[-len(before) :] == before:
                logits_NV[index, last] = -torch.inf


def _apply_grammars(
    _: Any, logits_NV: Tensor, batch: Any, requests: list[str], masks: np.ndarray
) -> None:
    """A mask has a bit for each token."""
    for request, mask in zip(requests, masks, strict=True):
        allowed_V = np.unpackbits(mask.view(np.uint8), count=logits_NV.shape[1], bitorder="little")
        logits_NV[batch.req_ids.index(request), torch.from_numpy(allowed_V == 0)] = -torch.inf


def _list_tokens(*args: Any, NUM_TOPK: int, **_: Any) -> None:
    """Those whose logprobs a row reports: the drawn one, then its request's own or the best."""
    tensors = (x for x in args if isinstance(x, Tensor))  # the rest are strides
    ids_NK, valid_NK, drawn_N, best_NK, rows_N, counts, chosen = tensors
    for index, row in enumerate(rows_N.tolist()):
        others = chosen[row, : counts[row]] if counts[row] else best_NK[index, :NUM_TOPK]
        ids_NK[index, : 1 + len(others)] = torch.cat([drawn_N[index, None], others])
        valid_NK[index, : 1 + len(others)] = True
