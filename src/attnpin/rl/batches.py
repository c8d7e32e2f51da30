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

from attnpin.distributed.wrappers import on_any_rank
from attnpin.rl.pages import PAGE, Pages
from attnpin.rl.picking import FIRST_STEPS, Picker
from attnpin.rl.rowwise import ROW_BY_ROW
from attnpin.rl.steps import Steps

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
    """`whole` keeps finished rows in what the processors, the criteria and `streamer` are shown."""

    def __init__(self, root: Any, picker: Picker, ids_BW: Tensor, most_rows: int, whole: bool):
        self.picker, self.most_rows, self.whole = picker, most_rows, whole
        self.width, self.new_tokens = ids_BW.shape[1], picker.most_steps
        self.ids_BL = ids_BW.new_empty(len(ids_BW), self.width + min(self.new_tokens, FIRST_STEPS))
        self.ids_BL[:, : self.width] = ids_BW
        self.waiting = _distinct(ids_BW, picker.real_BP)
        self.steps = Steps(root, self._pages(root.device))
        self.cohorts: list[_Cohort] = []
        self.synced = False

    def run(
        self, processors: Any, criteria: Any, streamer: Any, padding: int, synced: bool
    ) -> Tensor:
        """The sequences. Past a row's end they hold anything."""
        self.processors, self.criteria, self.streamer = processors, criteria, streamer
        self.padding, self.synced = padding, synced
        self.picks_whole = self.whole and not all(type(x) in ROW_BY_ROW for x in processors)
        while self.waiting or self.cohorts:
            room = self.most_rows - sum(len(cohort.slots_R) for cohort in self.cohorts)
            # A few large cohorts cost less than many small ones.
            if self.waiting and room >= self.most_rows / 4:
                self._admit(room)
            else:
                self._decode()
            self.cohorts = [cohort for cohort in self.cohorts if len(cohort.slots_R)]
        while synced and on_any_rank(False, self.ids_BL.device):
            self._keep_company()
        if streamer is not None:
            streamer.end()
        return self.ids_BL[:, : self.width + self.picker.steps]

    def _pages(self, device: torch.device) -> Pages:
        """With room for the first cohort, which shows the others' sizes as well as anything."""
        ahead, rows, count = min(self.new_tokens, _FIRST_TOKENS), 0, 0
        for prompt in self.waiting:
            taken = min(len(prompt.rows), self.most_rows - rows)
            full, rest = divmod(len(prompt.ids), PAGE)
            rows, count = (
                rows + taken,
                count + bool(taken) * full + taken * -(-(rest + ahead) // PAGE),
            )
        # One more slot holds a prompt whose rows don't all fit.
        pages = Pages(rows + 1, count + 1, device)
        pages.widen(-(-(max(len(prompt.ids) for prompt in self.waiting) + ahead) // PAGE))
        return pages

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
        self._draw(self.cohorts[-1], torch.stack(logits))

    def _prefill(self, prompts: list[_Prompt]) -> None:
        while prompts:
            totals = np.cumsum([len(prompt.ids) for prompt in prompts])
            count = max(int((totals <= _PREFILL_TOKENS).sum()), 1)
            batch, prompts = prompts[:count], prompts[count:]
            slots = [self.steps.pages.start() for _ in batch]
            self._announce_pass()
            logits_NV = self.steps.prefill(slots, [prompt.ids for prompt in batch])
            for prompt, slot, logits_V in zip(batch, slots, logits_NV, strict=True):
                prompt.slot, prompt.logits_V = slot, logits_V

    def _decode(self) -> None:
        slots_N = np.concatenate([cohort.slots_R for cohort in self.cohorts])
        ids_N = np.concatenate([cohort.ids_R for cohort in self.cohorts])
        self._announce_pass()
        logits_NV = self.steps.decode(slots_N, ids_N, self.new_tokens - self.cohorts[-1].step - 1)
        sizes = [len(cohort.slots_R) for cohort in self.cohorts]
        for cohort, logits_RV in zip(self.cohorts, logits_NV.split(sizes), strict=True):
            self._draw(cohort, logits_RV)

    def _draw(self, cohort: _Cohort, logits_RV: Tensor) -> None:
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
        stays_R = self.picker.live_B[rows_R]
        staying_R = stays_R.cpu().numpy()
        for slot in cohort.slots_R[~staying_R].tolist():
            self.steps.pages.drop(slot)
        cohort.rows_R, cohort.slots_R = rows_R[stays_R], cohort.slots_R[staying_R]
        cohort.ids_R = self.ids_BL[cohort.rows_R, length].cpu().numpy()

    def _announce_pass(self) -> None:
        """Ranks that share weights gather them in each pass, so all must run the same number."""
        if self.synced:
            on_any_rank(True, self.ids_BL.device)

    def _keep_company(self) -> None:
        slot = self.steps.pages.start()
        self.steps.prefill([slot], [np.zeros(1, np.int64)])
        self.steps.pages.drop(slot)


def _distinct(ids_BW: Tensor, real_BW: Tensor) -> deque[_Prompt]:
    prompts: dict[bytes, _Prompt] = {}
    for row, (ids, real) in enumerate(
        zip(ids_BW.cpu().numpy(), real_BW.cpu().numpy(), strict=True)
    ):
        prompts.setdefault(ids[real].tobytes(), _Prompt(ids[real], [])).rows.append(row)
    return deque(prompts.values())
