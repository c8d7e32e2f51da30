"""The logprobs that an engine reports, for tokens that its own sampler drew. R counts rows."""

import torch
from torch import Tensor

from attnpin.ops.logprobs import logprobs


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
