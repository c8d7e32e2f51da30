"""The end of every weight update: both sides run the same few tokens, and must get one result."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from attnpin.distributed.agreement import already_agreed
from attnpin.distributed.fsdp import compute_device, sharded_afterwards
from attnpin.distributed.modes import evaluating
from attnpin.distributed.wrappers import as_prepared, unwrap, without_ddp
from attnpin.engine.detection import fixed_tokens
from attnpin.hf.language import without_router_loss
from attnpin.hf.precision import float32_head
from attnpin.ops.logprobs import logprobs

_TOKENS = 4  # so few that a pass takes no longer than reading the weights


class Proof(NamedTuple):
    logprobs: list[float]
    digest: str  # of all the logits, since a logprob rounds small differences away

    @staticmethod
    def of(logits_TV: Tensor, ids_T: np.ndarray) -> "Proof":
        logits_TV = logits_TV.float()
        next_T = torch.from_numpy(np.roll(ids_T, -1)).to(logits_TV.device)
        digest = hashlib.sha256(logits_TV.cpu().contiguous().numpy().data).hexdigest()
        return Proof(logprobs(logits_TV, next_T).tolist(), digest)

    def gap_from(self, other: "Proof") -> float:
        return float(np.abs(np.subtract(self.logprobs, other.logprobs)).max())


def proof_tokens(vocabulary: int) -> np.ndarray:
    return fixed_tokens(_TOKENS, vocabulary)


def tokens_for(root: Any) -> np.ndarray:
    return proof_tokens(root.config.get_text_config().vocab_size)


@torch.no_grad()
def trainers_proof(model: nn.Module) -> Proof:
    """If its weights are sharded, all ranks must call this."""
    root = unwrap(model)
    ids_T = tokens_for(root)
    inputs = {"input_ids": torch.from_numpy(ids_T)[None].to(compute_device(model))}
    with (
        sharded_afterwards(model),
        evaluating(model),
        as_prepared(model),
        float32_head(root),
        already_agreed(model),
    ):
        output = without_ddp(model)(
            **inputs, use_cache=False, return_dict=True, **without_router_loss(root)
        )
    return Proof.of(output.logits[0], ids_T)
