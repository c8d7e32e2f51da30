"""Pick each step's tokens from the logits, and keep their logprobs.

N counts the new slots, and R the rows that are at one step together.
"""

import copy
import math
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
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
        self.most_steps, self.steps = config.max_new_tokens, 0
        shape = FIRST_STEPS, len(real_BP)
        self.live_B = real_BP.new_ones(len(real_BP))
        self.counts_B = real_BP.new_zeros(len(real_BP), dtype=torch.long)  # of tokens drawn
        self.logprobs_NB = real_BP.new_empty(shape, dtype=torch.float32)  # NaN if none could be
        self.candidates = _Candidates(real_BP, self.most_steps) if keeps_candidates else None
        self.on_finished: Callable[[int], object] | None = None

    def pick(
        self, processors: Any, ids_RS: Tensor, logits_RV: Tensor, rows_R: Tensor, step: int
    ) -> Tensor:
        """The next token of each of these rows, which have all had `step` tokens drawn."""
        if step == len(self.logprobs_NB):
            self.logprobs_NB = self.logprobs_NB.repeat(2, 1)
        process = partial(self._processed, processors, ids_RS, rows_R)
        streams = [self.streams[row] for row in rows_R.tolist()]
        scores_RV = (
            process(logits_RV.clone()) if len(processors) or self.placeholders else logits_RV
        )
        tokens_R = self._choose(scores_RV, streams)
        if self.placeholders:
            self._avoid_placeholders(process, streams, logits_RV, scores_RV, tokens_R)
        live_R = self.live_B[rows_R]
        if self.candidates is not None:
            among_RV = scores_RV.isfinite() if self.samples else one_hot(scores_RV, tokens_R) > 0
            self.candidates.add(among_RV & live_R[:, None], rows_R, step)
            logits_RV = logits_RV.masked_fill(~among_RV, -torch.inf)
        possible_R = scores_RV.gather(1, tokens_R[:, None])[:, 0].isfinite()
        logprobs_R = logprobs(logits_RV, tokens_R, temperature=self.temperature)
        self.logprobs_NB[step, rows_R] = logprobs_R.where(possible_R, torch.nan)
        self.counts_B[rows_R] += live_R
        self.steps = max(self.steps, step + 1)
        return tokens_R

    def retire(self, ended_R: Tensor, rows_R: Tensor) -> None:
        """Padding can't be told from a token by its id."""
        self.live_B[rows_R] &= ~ended_R
        if self.on_finished is not None:
            self.on_finished(int((~self.live_B).sum()))

    def _processed(
        self, processors: Any, ids_RS: Tensor, rows_R: Tensor, scores_RV: Tensor
    ) -> Tensor:
        """A processor may work in place."""
        for processor in processors:
            if isinstance(processor, RepetitionPenaltyLogitsProcessor):
                scores_RV = _for_rows(processor, rows_R)(self._unpadded(ids_RS, rows_R), scores_RV)
            else:
                scores_RV = processor(ids_RS, scores_RV)
        return scores_RV

    def _unpadded(self, ids_RS: Tensor, rows_R: Tensor) -> Tensor:
        """Padding is replaced by a token that is penalised anyway, so that it has no effect."""
        new = ids_RS.shape[1] - self.real_BP.shape[1]
        real_RS = nn.functional.pad(self.real_BP[rows_R], (0, new), value=True)
        return torch.where(real_RS, ids_RS, ids_RS[:, -1:])

    def _choose(self, scores_BV: Tensor, streams: list[Any]) -> Tensor:
        return drawing.draw(scores_BV, streams) if self.samples else drawing.likeliest(scores_BV)

    def _avoid_placeholders(
        self,
        process: Callable[[Tensor], Tensor],
        streams: list[Any],
        logits_RV: Tensor,
        scores_RV: Tensor,
        tokens_R: Tensor,
    ) -> None:
        """Scoring would want a piece of an image for one, so a row that drew one draws again."""
        banned = tokens_R.new_tensor([t for t in self.placeholders if t < scores_RV.shape[1]])
        scores_RV.index_fill_(1, banned, -torch.inf)
        for row in torch.isin(tokens_R, banned).nonzero()[:, 0].tolist():
            if scores_RV[row].isneginf().all():  # truncation left nothing else
                scores_RV[row] = process(logits_RV.index_fill(1, banned, -torch.inf))[row]
            tokens_R[row] = self._choose(scores_RV[row, None], [streams[row]])[0]

    def results(self, steps: int) -> tuple[Tensor, Tensor]:
        """Which tokens were drawn before their row ended, and their logprobs."""
        live_BN = torch.arange(steps, device=self.counts_B.device) < self.counts_B[:, None]
        logprobs_BN = self.logprobs_NB[:steps].T.contiguous().where(live_BN, 0.0)
        for row, step in logprobs_BN.isnan().nonzero()[:1].tolist():
            raise ValueError(
                f"Row {row} has no token to draw at step {step}: its logits are NaN or infinite, "
                "or the generation settings rule out every token. Check the weights and settings."
            )
        return live_BN, logprobs_BN


class _Candidates:
    """The ids that each token was drawn among, in the order of drawing."""

    def __init__(self, real_BP: Tensor, most_steps: int) -> None:
        self.rows, self.slots = len(real_BP), real_BP.shape[1] + most_steps
        self.draws = array("q")  # a row, a step and a number of ids for each
        self.ids = array("i")

    def add(self, among_RV: Tensor, rows_R: Tensor, step: int) -> None:
        counts_R = among_RV.sum(1)
        shape = self.rows, self.slots, int(counts_R.max())
        if math.prod(shape) > MOST_MASK_ENTRIES:
            raise ValueError(
                f"A token was drawn among {shape[2]} ids, so the sampling mask could be {shape}, "
                f"past the limit of {MOST_MASK_ENTRIES} entries. Set top_k, or leave out "
                "return_sampling_mask: without truncation it changes no logprob."
            )
        draws_R3 = torch.stack([rows_R, torch.full_like(rows_R, step), counts_R], 1)
        self.draws.frombytes(draws_R3.cpu().numpy().tobytes())
        self.ids.frombytes(among_RV.nonzero()[:, 1].int().cpu().numpy().tobytes())

    def as_mask(self, prompts: int, steps: int) -> Tensor:
        """`[B, prompts + steps, K]`, on the CPU."""
        rows, slots, counts = np.frombuffer(self.draws, np.int64).reshape(-1, 3).T
        mask_BSK = np.full((self.rows, prompts + steps, counts.max()), -1, np.int64)
        ranks = np.arange(len(self.ids)) - np.repeat(counts.cumsum() - counts, counts)
        mask_BSK[np.repeat(rows, counts), prompts + np.repeat(slots, counts), ranks] = self.ids
        return torch.from_numpy(mask_BSK)


def _for_rows(penalty: Any, rows_R: Tensor) -> Any:
    """`generate` tells it how much padding each row of the whole batch has."""
    if isinstance(penalty.prompt_ignore_length, Tensor):
        penalty = copy.copy(penalty)
        penalty.prompt_ignore_length = penalty.prompt_ignore_length.to(rows_R.device)[rows_R]
    return penalty


def one_hot(scores_RV: Tensor, tokens_R: Tensor) -> Tensor:
    return torch.zeros_like(scores_RV).scatter_(1, tokens_R[:, None], 1.0)
