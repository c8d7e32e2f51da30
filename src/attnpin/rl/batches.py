"""`rollout`'s decoding loop: choose rows, run, draw, retire.

Rows that start together are a cohort, which transformers' processors and criteria see as a batch.
W counts the prompts' slots, padded on the left, and R a cohort's rows.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnpin.engine.pages import PAGE
from attnpin.engine.steps import borrowed
from attnpin.hf.generation.processors import are_stock
from attnpin.hf.language import check_positions, most_positions
from attnpin.rl.picking import FIRST_STEPS, Picker

# A longer prompt has a pass to itself.
_PREFILL_TOKENS = 2048
# The cache starts with room for this many new tokens a row, and grows by half when it is full.
_FIRST_TOKENS = 256


@dataclass
class _Prompt:
    ids: np.ndarray
    rows: list[int]  # those that have yet to start
    slot: int = -1  # once it is prefilled
    logits_V: Any = None


@dataclass
class _Cohort:
    rows_R: Tensor
    slots_R: np.ndarray
    step: int = 0
    ids_R: Any = None  # the tokens to feed next


class Loop:
    """`whole` is for processors, criteria or a `streamer` of the caller's. They are shown finished
    rows too, and may change the model between steps."""

    def __init__(self, root: Any, picker: Picker, ids_BW: Tensor, most_rows: int, whole: bool):
        self.picker, self.most_rows, self.whole = picker, most_rows, whole
        self.width, self.new_tokens = ids_BW.shape[1], picker.most_steps
        self.ids_BL = ids_BW.new_empty(len(ids_BW), self.width + min(self.new_tokens, FIRST_STEPS))
        self.ids_BL[:, : self.width] = ids_BW
        self.waiting = _distinct(ids_BW, picker.real_BP)
        self.root, self.positions = root, most_positions(root)
        self.cohorts: list[_Cohort] = []

    def run(self, processors: Any, criteria: Any, streamer: Any, padding: int) -> Tensor:
        """The sequences. Past a row's end they hold anything."""
        self.processors, self.criteria, self.streamer = processors, criteria, streamer
        self.padding, self.picks_whole = padding, self.whole and not are_stock(processors)
        with borrowed(self.root, *self._first_sizes()) as self.steps:
            while self.waiting or self.cohorts:
                room = self.most_rows - sum(len(cohort.slots_R) for cohort in self.cohorts)
                # A few large cohorts cost less than many small ones.
                if self.waiting and room >= self.most_rows / 4:
                    self._admit(room)
                else:
                    self._decode()
                self.cohorts = [cohort for cohort in self.cohorts if len(cohort.slots_R)]
        if streamer is not None:
            streamer.end()
        return self.ids_BL[:, : self.width + self.picker.steps]

    def _first_sizes(self) -> tuple[int, int, int]:
        """Slots, pages, and pages a row. The first cohort shows the others' as well as anything."""
        ahead, rows, count = min(self.new_tokens, _FIRST_TOKENS), 0, 0
        for prompt in self.waiting:
            taken = min(len(prompt.rows), self.most_rows - rows)
            full, rest = divmod(len(prompt.ids), PAGE)
            rows, count = (
                rows + taken,
                count + bool(taken) * full + taken * -(-(rest + ahead) // PAGE),
            )
        longest = max(len(prompt.ids) for prompt in self.waiting)
        # One more slot holds a prompt whose rows don't all fit.
        return rows + 1, count + 1, -(-(longest + ahead) // PAGE)

    def _admit(self, room: int) -> None:
        chosen: list[tuple[_Prompt, list[int]]] = []
        while self.waiting and room:
            prompt = self.waiting[0]
            chosen.append((prompt, prompt.rows[:room]))
            prompt.rows, room = prompt.rows[room:], room - len(chosen[-1][1])
            if not prompt.rows:
                self.waiting.popleft()
        self._prefill([prompt for prompt, _ in chosen if prompt.slot < 0])
        rows, slots, logits = [], [], []
        for prompt, its_rows in chosen:
            last = [] if prompt.rows else [prompt.slot]  # the last row takes the prompt's own
            slots += self.steps.pages.fork(prompt.slot, len(its_rows) - len(last)) + last
            rows += its_rows
            logits += [prompt.logits_V] * len(its_rows)
        self.cohorts.append(_Cohort(self.ids_BL.new_tensor(rows), np.array(slots)))
        self._draw(self.cohorts[-1:], torch.stack(logits))

    def _prefill(self, prompts: list[_Prompt]) -> None:
        while prompts:
            totals = np.cumsum([len(prompt.ids) for prompt in prompts])
            count = max(int((totals <= _PREFILL_TOKENS).sum()), 1)
            batch, prompts = prompts[:count], prompts[count:]
            slots = [self.steps.pages.start() for _ in batch]
            logits_NV = self.steps.prefill(slots, [prompt.ids for prompt in batch])
            for prompt, slot, logits_V in zip(batch, slots, logits_NV, strict=True):
                prompt.slot, prompt.logits_V = slot, logits_V

    def _decode(self) -> None:
        for cohort in self.cohorts:
            longest = int(self.steps.pages.lengths[cohort.slots_R].max()) - cohort.step + 1
            check_positions(self.positions, longest, cohort.step + 1)
        slots_N = np.concatenate([cohort.slots_R for cohort in self.cohorts])
        ids_N = np.concatenate([cohort.ids_R for cohort in self.cohorts])
        self._draw(self.cohorts, self.steps.decode(slots_N, ids_N, undisturbed=not self.whole))

    def _draw(self, cohorts: list[_Cohort], logits_NV: Tensor) -> None:
        sizes = [len(cohort.slots_R) for cohort in cohorts]
        tokens_N = torch.cat(list(map(self._pick, cohorts, logits_NV.split(sizes))))
        found = self.picker.read(tokens_N, torch.cat([cohort.rows_R for cohort in cohorts]))
        ids, staying = (np.split(x, np.cumsum(sizes)[:-1]) for x in found)
        for cohort, ids_R, staying_R in zip(cohorts, ids, staying, strict=True):
            cohort.ids_R = ids_R[staying_R]
            if not staying_R.all():
                for slot in cohort.slots_R[~staying_R].tolist():
                    self.steps.pages.drop(slot)
                kept_R = torch.from_numpy(np.flatnonzero(staying_R)).to(cohort.rows_R.device)
                cohort.rows_R, cohort.slots_R = cohort.rows_R[kept_R], cohort.slots_R[staying_R]

    def _pick(self, cohort: _Cohort, logits_RV: Tensor) -> Tensor:
        """The cohort's next tokens. Only a streamer makes this wait for the device."""
        rows_R, length = cohort.rows_R, self.width + cohort.step
        if length == self.ids_BL.shape[1]:
            self.ids_BL = torch.nn.functional.pad(self.ids_BL, (0, cohort.step))
        shown_R = torch.arange(len(self.ids_BL), device=rows_R.device) if self.whole else rows_R
        picked_R, logits_RV = rows_R, logits_RV.float()
        if self.picks_whole:
            picked_R = shown_R
            logits_RV = logits_RV.new_zeros(len(shown_R), logits_RV.shape[1]).index_copy_(
                0, rows_R, logits_RV
            )
        before_RL = self.ids_BL[picked_R, :length]
        tokens_R = self.picker.pick(self.processors, before_RL, logits_RV, picked_R, cohort.step)
        if self.whole:
            self.ids_BL[:, length] = self.padding
            tokens_R = tokens_R.where(self.picker.live_B[picked_R], self.padding)
        self.ids_BL[picked_R, length] = tokens_R
        if self.streamer is not None:
            self.streamer.put(self.ids_BL[shown_R, length].cpu())
        cohort.step += 1
        ended_R = self.criteria(self.ids_BL[shown_R, : length + 1], None)
        self.picker.retire(ended_R | (cohort.step == self.new_tokens), shown_R)
        return self.ids_BL[rows_R, length]


def _distinct(ids_BW: Tensor, real_BW: Tensor) -> deque[_Prompt]:
    prompts: dict[bytes, _Prompt] = {}
    for row, (ids, real) in enumerate(
        zip(ids_BW.cpu().numpy(), real_BW.cpu().numpy(), strict=True)
    ):
        prompts.setdefault(ids[real].tobytes(), _Prompt(ids[real], [])).rows.append(row)
    return deque(prompts.values())
