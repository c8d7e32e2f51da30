"""Pick each step's tokens from the logits, and keep their logprobs.

N counts the new slots, and R the rows that are at one step together.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnpin.hf.generation.processors import are_stock, processed
from attnpin.ops.logprobs import logprobs
from attnpin.rl import drawing
from attnpin.rl.candidates import Candidates

FIRST_STEPS = 1024  # that there is room for; it doubles when they have been taken


class Picker:
    """Keeps no tensor that a step makes: small ones would pin the large ones' freed memory."""

    def __init__(
        self,
        config: Any,
        temperature: float,
        streams: drawing.Streams,
        real_BP: Tensor,
        banned_N: Tensor | None,
        placeholders: list[int],
        keeps_candidates: bool,
    ) -> None:
        self.samples, self.temperature, self.streams = config.do_sample, temperature, streams
        self.real_BP, self.placeholders = real_BP, placeholders
        self.banned_N = None if banned_N is None else banned_N.to(real_BP.device)
        self.most_steps, self.steps = config.max_new_tokens, 0
        shape = min(FIRST_STEPS, self.most_steps), len(real_BP)
        self.live_B = real_BP.new_ones(len(real_BP))
        self.counts_B = real_BP.new_zeros(len(real_BP), dtype=torch.long)  # of tokens drawn
        self.logprobs_NB = real_BP.new_empty(shape, dtype=torch.float32)  # NaN if none could be
        self.candidates = (
            Candidates(real_BP, 0 if banned_N is None else len(banned_N))
            if keeps_candidates
            else None
        )
        self.on_step: list[Callable[[int], object]] = []  # told how many rows have finished

    def pick(
        self, processors: Any, ids_RS: Tensor, logits_RV: Tensor, rows_R: Tensor, step: int
    ) -> Tensor:
        """The next token of each of these rows, which have all had `step` tokens drawn."""
        if step == len(self.logprobs_NB):
            self.logprobs_NB = self.logprobs_NB.repeat(2, 1)
        logits_RV = self._allowed(logits_RV)
        process = partial(self._process, processors, ids_RS, rows_R)
        choose = partial(self._choose, rows_R, step)
        scores_RV = (
            process(logits_RV.clone()) if len(processors) or self.placeholders else logits_RV
        )
        tokens_R = choose(scores_RV)
        if self.placeholders:
            # A CPU can look for free, and a caller's processor must not be called for nothing.
            looks = logits_RV.is_cpu or not are_stock(processors)
            scores_RV, tokens_R = self._without_placeholders(
                process, choose, looks, logits_RV, scores_RV, tokens_R
            )
        live_R = self.live_B[rows_R]
        if self.candidates is not None:
            among_RV = scores_RV.isfinite()
            if not self.samples:
                among_RV = torch.zeros_like(among_RV).scatter_(1, tokens_R[:, None], True)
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

    def read(self, tokens_R: Tensor, rows_R: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """These tokens, and which of their rows go on. It is a step's one wait for the device."""
        sizes = [] if self.candidates is None else self.candidates.sizes()
        parts = [tokens_R, self.live_B[rows_R], (~self.live_B).sum(0, keepdim=True), *sizes]
        values, count = torch.cat(parts).cpu().numpy(), len(rows_R)
        finished, *numbers = values[2 * count :].tolist()
        if self.candidates is not None:
            self.candidates.keep(numbers)
        for listener in self.on_step:
            listener(finished)
        return values[:count], values[count : 2 * count].astype(bool)

    def _allowed(self, scores_RV: Tensor) -> Tensor:
        if self.banned_N is None:
            return scores_RV
        return scores_RV.index_fill(1, self.banned_N, -torch.inf)

    def _process(
        self, processors: Any, ids_RS: Tensor, rows_R: Tensor, logits_RV: Tensor
    ) -> Tensor:
        """A processor may bring a banned token back, as one that forces it does."""
        return self._allowed(processed(processors, self.real_BP, ids_RS, rows_R, logits_RV))

    def _choose(
        self, rows_R: Tensor, step: int, scores_RV: Tensor, counts_R: Tensor | None = None
    ) -> Tensor:
        if self.samples:
            return self.streams.draw(scores_RV, rows_R, step, counts_R)
        return drawing.likeliest(scores_RV)

    def _without_placeholders(
        self,
        process: Callable[[Tensor], Tensor],
        choose: Callable[..., Tensor],
        looks: bool,
        logits_RV: Tensor,
        scores_RV: Tensor,
        tokens_R: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Scoring would want a piece of an image for one, so a row that drew one draws again."""
        banned_V = torch.zeros_like(logits_RV[0], dtype=torch.bool)
        for token in self.placeholders:
            banned_V[token : token + 1].fill_(True)
        again_R, scores_RV = banned_V[tokens_R], scores_RV.masked_fill_(banned_V, -torch.inf)
        if looks and not again_R.any():
            return scores_RV, tokens_R
        emptied_R1 = (again_R & scores_RV.isneginf().all(1))[:, None]  # by truncation
        if not looks or emptied_R1.any():
            others_RV = process(logits_RV.masked_fill(banned_V, -torch.inf))
            scores_RV = torch.where(emptied_R1, others_RV, scores_RV)
        return scores_RV, torch.where(again_R, choose(scores_RV, again_R), tokens_R)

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
