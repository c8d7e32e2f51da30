"""Pick each step's tokens from the logits, and keep their logprobs. N counts the new slots."""

from array import array
from typing import Any

import torch
from torch import Tensor, nn
from transformers import RepetitionPenaltyLogitsProcessor

from attnpin.ops.logprobs import logprobs
from attnpin.rl import drawing

MOST_MASK_ENTRIES = 2**30
FIRST_STEPS = 1024  # that there is room for; it doubles when they have been taken


class Picker:
    """Keeps no tensor that a step makes: small ones would pin the large ones' freed memory."""

    def __init__(
        self,
        config: Any,
        temperature: float,
        streams: list[Any],
        real_BP: Tensor,
        placeholders: list[int],
        keeps_candidates: bool,
    ) -> None:
        self.samples, self.temperature, self.streams = config.do_sample, temperature, streams
        self.real_BP, self.placeholders = real_BP, placeholders
        self.steps, self.most_steps = 0, config.max_new_tokens
        shape = FIRST_STEPS, len(real_BP)
        self.live_B = real_BP.new_ones(len(real_BP))
        self.live_NB, self.possible_NB = real_BP.new_empty(shape), real_BP.new_empty(shape)
        self.logprobs_NB = real_BP.new_empty(shape, dtype=torch.float32)
        self.counts_NB = real_BP.new_empty(shape, dtype=torch.int32) if keeps_candidates else None
        self.candidates = array("i")  # by step, then by row

    def pick(self, processors: Any, ids_BS: Tensor, logits_BV: Tensor) -> Tensor:
        """Scores whose largest is that of the token that was picked."""
        if self.steps == len(self.live_NB):
            self._grow()
        scores_BV = self._processed(processors, ids_BS, logits_BV.clone())
        tokens_B = self._choose(scores_BV, self.streams)
        if self.placeholders:
            self._avoid_placeholders(processors, ids_BS, logits_BV, scores_BV, tokens_B)
        if self.counts_NB is not None:
            among_BV = scores_BV.isfinite() if self.samples else _one_hot(scores_BV, tokens_B) > 0
            self._keep_candidates(self.counts_NB, among_BV & self.live_B[:, None])
            logits_BV = logits_BV.masked_fill(~among_BV, -torch.inf)
        self.logprobs_NB[self.steps] = logprobs(logits_BV, tokens_B, temperature=self.temperature)
        self.possible_NB[self.steps] = scores_BV.gather(1, tokens_B[:, None])[:, 0].isfinite()
        self.live_NB[self.steps] = self.live_B
        self.steps += 1
        # Not the scores with -inf elsewhere, among which a NaN would win.
        return _one_hot(scores_BV, tokens_B)

    def retire(self, ended_B: Tensor) -> None:
        """Padding can't be told from a token by its id."""
        self.live_B &= ~ended_B

    def _grow(self) -> None:
        self.live_NB, self.possible_NB, self.logprobs_NB = (
            x.repeat(2, 1) for x in (self.live_NB, self.possible_NB, self.logprobs_NB)
        )
        if self.counts_NB is not None:
            self.counts_NB = self.counts_NB.repeat(2, 1)

    def _processed(self, processors: Any, ids_BS: Tensor, scores_BV: Tensor) -> Tensor:
        """A processor may work in place."""
        for processor in processors:
            penalises = isinstance(processor, RepetitionPenaltyLogitsProcessor)
            scores_BV = processor(self._unpadded(ids_BS) if penalises else ids_BS, scores_BV)
        return scores_BV

    def _unpadded(self, ids_BS: Tensor) -> Tensor:
        """Padding is replaced by a token that is penalised anyway, so that it has no effect."""
        real_BS = nn.functional.pad(
            self.real_BP, (0, ids_BS.shape[1] - self.real_BP.shape[1]), value=True
        )
        return torch.where(real_BS, ids_BS, ids_BS[:, -1:])

    def _choose(self, scores_BV: Tensor, streams: list[Any]) -> Tensor:
        return drawing.draw(scores_BV, streams) if self.samples else scores_BV.argmax(-1)

    def _avoid_placeholders(
        self,
        processors: Any,
        ids_BS: Tensor,
        logits_BV: Tensor,
        scores_BV: Tensor,
        tokens_B: Tensor,
    ) -> None:
        """Scoring would want a piece of an image for one, so a row that drew one draws again."""
        banned = tokens_B.new_tensor([t for t in self.placeholders if t < scores_BV.shape[1]])
        scores_BV.index_fill_(1, banned, -torch.inf)
        for row in torch.isin(tokens_B, banned).nonzero()[:, 0].tolist():
            if scores_BV[row].isneginf().all():  # truncation left nothing else
                others_BV = logits_BV.index_fill(1, banned, -torch.inf)
                scores_BV[row] = self._processed(processors, ids_BS, others_BV)[row]
            tokens_B[row] = self._choose(scores_BV[row, None], [self.streams[row]])[0]

    def _keep_candidates(self, counts_NB: Tensor, among_BV: Tensor) -> None:
        counts_NB[self.steps] = among_BV.sum(1)
        slots = self.real_BP.shape[1] + self.most_steps
        shape = len(among_BV), slots, int(counts_NB[self.steps].max())
        if shape[0] * shape[1] * shape[2] > MOST_MASK_ENTRIES:
            raise ValueError(
                f"A token was drawn among {shape[2]} ids, so the sampling mask could be {shape}, "
                f"past the limit of {MOST_MASK_ENTRIES} entries. Set top_k, or leave out "
                "return_sampling_mask: without truncation it changes no logprob."
            )
        self.candidates.frombytes(among_BV.nonzero()[:, 1].int().cpu().numpy().tobytes())

    def results(self, steps: int) -> tuple[Tensor, Tensor]:
        """Which tokens were drawn before their row ended, and their logprobs."""
        live_BN, possible_BN, logprobs_BN = (
            x[:steps].T.contiguous() for x in (self.live_NB, self.possible_NB, self.logprobs_NB)
        )
        for row, step in (live_BN & (~possible_BN | logprobs_BN.isnan())).nonzero()[:1].tolist():
            raise ValueError(
                f"Row {row} has no token to draw at step {step}: its logits are NaN or infinite, "
                "or the generation settings rule out every token. Check the weights and settings."
            )
        return live_BN, logprobs_BN.where(live_BN, 0.0)

    def sampling_mask(self, prompts: int, steps: int) -> Tensor:
        """`[B, prompts + steps, K]`, on the CPU."""
        assert self.counts_NB is not None
        counts_NB = self.counts_NB[:steps].cpu()
        ranks_K = torch.arange(int(counts_NB.max()), device="cpu")
        mask_BSK = ranks_K.new_full((counts_NB.shape[1], prompts + steps, len(ranks_K)), -1)
        ids = torch.frombuffer(self.candidates, dtype=torch.int32).long()
        mask_BSK[:, prompts:].transpose(0, 1).masked_scatter_(ranks_K < counts_NB[..., None], ids)
        return mask_BSK


def _one_hot(scores_BV: Tensor, tokens_B: Tensor) -> Tensor:
    return torch.zeros_like(scores_BV).scatter_(1, tokens_B[:, None], 1.0)
