"""vLLM draws the tokens, and `attnpin.logprobs` says how likely they were. R counts rows."""

from typing import Any

import torch
from torch import Tensor

from attnpin.integrations.vllm import internals
from attnpin.ops.logprobs import logprobs


def make_exact(sampler: Any) -> Any:
    internals.replace_logprob_kernel(sampler, logprobs_of)
    return _Processed(sampler) if sampler.logprobs_mode == "processed_logprobs" else sampler


def logprobs_of(logits_RV: Tensor, tokens_RK: Tensor, temperature: Tensor | float = 1.0) -> Tensor:
    """The first of a row's tokens is the one that was drawn, and the others are alternatives."""
    rows, count = tokens_RK.shape
    if count <= rows:
        columns = [logprobs(logits_RV, x_R, temperature=temperature) for x_R in tokens_RK.T]
        return torch.stack(columns, 1)
    each = temperature if isinstance(temperature, Tensor) else [temperature] * rows
    found_RK = logits_RV.new_empty((rows, count), dtype=torch.float32)
    for row, (logits_V, tokens_K) in enumerate(zip(logits_RV, tokens_RK, strict=True)):
        found_RK[row] = logprobs(logits_V.expand(count, -1), tokens_K, temperature=each[row])
    return found_RK


class _Processed:
    """vLLM divides by the temperature in a way of its own, so this starts from the raw logits."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.processed: list[Tensor] = []
        internals.watch_processed_logits(sampler, self.processed.append)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    def __call__(self, logits_RV: Tensor, batch: Any) -> Any:
        output = self.sampler(logits_RV, batch)
        processed_RV, found = self.processed.pop(), output.logprobs_tensors
        if found is None or processed_RV is logits_RV:
            return output
        temperatures_R = internals.temperatures(self.sampler, batch)
        exact_RK = logprobs_of(
            logits_RV.masked_fill(processed_RV == -torch.inf, -torch.inf),
            found.logprob_token_ids,
            temperatures_R.masked_fill(temperatures_R == 0, 1.0),
        )
        # vLLM also uses -inf for the columns that a request didn't ask for.
        found.logprobs.copy_(exact_RK.masked_fill(found.logprobs == -torch.inf, -torch.inf))
        return output
