"""vLLM draws the tokens, and `attnpin.logprobs` says how likely they were. R counts rows."""

from typing import Any

import torch
from torch import Tensor

from attnpin.compat import vllm as internals
from attnpin.ops.logprobs import logprobs


def make_exact(sampler: Any, with_masks: bool) -> Any:
    internals.replace_logprob_kernel(sampler, logprobs_of)
    is_processed = sampler.logprobs_mode == "processed_logprobs"
    return _Processed(sampler, with_masks) if is_processed else sampler


def logprobs_of(
    logits_RV: Tensor, tokens_RK: Tensor, temperatures_R: Tensor | None = None
) -> Tensor:
    """The first of a row's tokens is the one that was drawn, and the others are alternatives."""
    temperature = 1.0 if temperatures_R is None else temperatures_R
    drawn_R1 = logprobs(logits_RV, tokens_RK[:, 0], temperature=temperature)[:, None]
    if tokens_RK.shape[1] == 1:
        return drawn_R1
    # There may be a vocabulary of them. The likeliest token's logprob is minus the normaliser.
    best_R1 = logits_RV.argmax(-1, keepdim=True)
    peak_R1 = logprobs(logits_RV, best_R1[:, 0], temperature=temperature)[:, None]
    top_R1, chosen_RK = (logits_RV.gather(1, x.long()).float() for x in (best_R1, tokens_RK))
    if temperatures_R is not None:
        top_R1, chosen_RK = top_R1 / temperatures_R[:, None], chosen_RK / temperatures_R[:, None]
    return torch.where(tokens_RK == tokens_RK[:, :1], drawn_R1, (chosen_RK - top_R1) + peak_R1)


class _Processed:
    """vLLM divides by the temperature in a way of its own, so this starts from the raw logits."""

    def __init__(self, sampler: Any, with_masks: bool) -> None:
        self.sampler, self.with_masks = sampler, with_masks
        self.processed: list[Tensor] = []
        internals.watch_processed_logits(sampler, self.processed.append)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    def __call__(self, logits_RV: Tensor, batch: Any) -> Any:
        output = self.sampler(logits_RV, batch)
        processed_RV, found = self.processed.pop(), output.logprobs_tensors
        if (masks := output.sampling_mask_tensors) is not None:  # no id stands for all of them
            masks.counts.masked_fill_(masks.counts == logits_RV.shape[1], 0)
        if found is None or processed_RV is logits_RV:
            return output
        temperatures_R = internals.temperatures(self.sampler, batch)
        if self.with_masks:  # or `score` couldn't know what was ruled out, as by `min_tokens`
            logits_RV = logits_RV.masked_fill(processed_RV == -torch.inf, -torch.inf)
        exact_RK = logprobs_of(
            logits_RV,
            found.logprob_token_ids,
            temperatures_R.masked_fill(temperatures_R == 0, 1.0),
        )
        # vLLM also uses -inf for the columns that a request didn't ask for.
        found.logprobs.copy_(exact_RK.masked_fill(found.logprobs == -torch.inf, -torch.inf))
        return output
