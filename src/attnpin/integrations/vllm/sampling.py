"""vLLM draws the tokens, and `attnpin.logprobs` says how likely they were. R counts rows."""

from typing import Any

import torch
from torch import Tensor

from attnpin.compat import vllm as internals
from attnpin.engine.reporting import logprobs_of


def make_exact(sampler: Any, with_masks: bool) -> Any:
    internals.replace_logprob_kernel(sampler, logprobs_of)
    is_processed = sampler.logprobs_mode == "processed_logprobs"
    return _Processed(sampler, with_masks) if is_processed else sampler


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
