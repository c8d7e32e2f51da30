"""SGLang draws the tokens, and `attnpin.logprobs` says how likely they were. R counts rows."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.environ import envs
from torch import Tensor

from attnpin.engine.reporting import logprobs_of
from attnpin.ops.logprobs import logprobs


def sample(stock: Callable[..., Tensor], runner: Any, output: Any, batch: Any, **more: Any) -> Any:
    if (objection := runner.model.served.weights.objection()) is not None:
        raise ValueError(objection)  # requests are refused before this, so it is a last defence
    info = batch.sampling_info
    if not batch.return_logprob and info.sampling_mask_batch_indices is None:
        return stock(runner, output, batch, **more)
    logits_RV, quiet = output.next_token_logits.clone(), copy.copy(batch)  # SGLang overwrites them
    quiet.return_logprob = False
    tokens_R, temperatures_R = stock(runner, output, quiet, **more), info.temperatures[:, 0]
    if batch.return_logprob:
        is_raw = envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get()
        _report(runner, output, batch, logits_RV, tokens_R, None if is_raw else temperatures_R)
    if (rows := info.sampling_mask_batch_indices) is not None:
        masks = output.sampling_mask_output
        unused_RK = (
            torch.arange(masks.token_ids.shape[1], device=rows.device) >= masks.lengths[:, None]
        )
        among = {"sampling_mask": masks.token_ids.long().masked_fill(unused_RK, -1)}
        exact = logprobs(logits_RV[rows], tokens_R[rows], temperature=temperatures_R[rows], **among)
        masks.selected_logprobs.copy_(exact)
    return tokens_R


def score(_: Any, runner: Any, output: Any, batch: Any) -> None:
    """For a batch that draws nothing, and asks about the token after its prompts."""
    if batch.token_ids_logprobs:
        logits_RV = output.next_token_logits
        _report(runner, output, batch, logits_RV, logits_RV.argmax(-1), None)
        output.next_token_logprobs = None


def normaliser(logits_RV: Tensor) -> tuple[Tensor, Tensor]:
    """SGLang subtracts these two in turn from a prompt's logits, just as `logprobs` does."""
    top_R, best_R = logits_RV.max(-1)
    return top_R, -logprobs(logits_RV, best_R)


def draw(
    stock: Callable[..., Tensor], probs_RV: Tensor, sampling_seeds: Any, positions: Any
) -> Any:
    """On a CPU: one random number a row, where SGLang makes one for every token of it."""
    if sampling_seeds is not None:
        return stock(probs_RV, sampling_seeds, positions)
    totals_RV = probs_RV.cumsum(-1, dtype=torch.float64)
    targets_R1 = (1 - torch.rand(len(totals_RV), 1, dtype=torch.float64)) * totals_RV[:, -1:]
    return torch.searchsorted(totals_RV, targets_R1, out_int32=True)[:, 0]


def _report(
    runner: Any, output: Any, batch: Any, logits_RV: Tensor, tokens_R: Tensor, temperatures_R: Any
) -> None:
    asked = batch.top_logprobs_nums, batch.token_ids_logprobs
    if not any(asked[0]) and all(ids is None for ids in asked[1]):
        output.next_token_logprobs = logprobs_of(logits_RV, tokens_R[:, None], temperatures_R)[:, 0]
        return
    every_RV = torch.arange(logits_RV.shape[1], device=logits_RV.device).expand_as(logits_RV)
    found = logprobs_of(logits_RV, torch.cat([tokens_R[:, None], every_RV], 1), temperatures_R)
    picker = runner.sampler.output_logprob_processor
    picker.compute_logprobs(found[:, 1:], *asked, tokens_R).write_output_to(output)
