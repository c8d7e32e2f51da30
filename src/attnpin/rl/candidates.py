"""The ids that each token was drawn among. N counts steps, R one step's rows, and K ids."""

import math

import torch
from torch import Tensor, nn

MOST_ENTRIES = 2**30


class Candidates:
    """A token that could have been any in the vocabulary, but for the banned ones, has none."""

    def __init__(self, real_BP: Tensor, banned: int) -> None:
        self.banned = banned
        self.rows, self.prompts = real_BP.shape
        self.spans_NB2 = real_BP.new_zeros(1, self.rows, 2, dtype=torch.long)  # start and count
        self.ids = real_BP.new_empty(1024, dtype=torch.int32)
        self.used, self.widest = 0, 1
        self.pending: list[tuple[Tensor, Tensor, Tensor, int]] = []

    def add(self, among_RV: Tensor, rows_R: Tensor, step: int) -> None:
        counts_R = among_RV.sum(1)
        partial_R = counts_R < among_RV.shape[1] - self.banned
        self.pending.append((among_RV & partial_R[:, None], counts_R * partial_R, rows_R, step))

    def sizes(self) -> list[Tensor]:
        """What `keep` must be told, once the host has read it."""
        return [torch.stack([counts_R.sum(), counts_R.max()]) for _, counts_R, *_ in self.pending]

    def keep(self, sizes: list[int]) -> None:
        for (among_RV, counts_R, rows_R, step), total, widest in zip(
            self.pending, sizes[::2], sizes[1::2], strict=True
        ):
            self.widest = max(self.widest, widest)
            self._make_room(step, total)
            starts_R = self.used + counts_R.cumsum(0) - counts_R
            self.spans_NB2[step, rows_R] = torch.stack([starts_R, counts_R], 1)
            found = among_RV.flatten().nonzero_static(size=total)[:, 0]
            self.ids[self.used : self.used + total] = found.remainder_(among_RV.shape[1])
            self.used += total
        self.pending.clear()

    def as_mask(self, prompts: int, steps: int, device: torch.device) -> Tensor:
        """`[B, prompts + steps, K]`. A step at a time, so that nothing else is as large."""
        ids, spans_NB2 = self.ids.to(device), self.spans_NB2[:steps].to(device)
        mask_BSK = torch.full((self.rows, prompts + steps, self.widest), -1, device=device)
        ranks_K = torch.arange(self.widest, device=device)
        for slot, spans_B2 in enumerate(spans_NB2, prompts):
            places_BK = (spans_B2[:, :1] + ranks_K).clamp_(max=len(ids) - 1)
            mask_BSK[:, slot] = ids[places_BK].masked_fill_(ranks_K >= spans_B2[:, 1:], -1)
        return mask_BSK

    def _make_room(self, step: int, count: int) -> None:
        if step == len(self.spans_NB2):
            self.spans_NB2 = torch.cat([self.spans_NB2, torch.zeros_like(self.spans_NB2)])
        shape = self.rows, self.prompts + step + 1, self.widest
        if math.prod(shape) > MOST_ENTRIES:
            raise ValueError(
                f"A token was drawn among {self.widest} ids, so the sampling mask would be at "
                f"least {shape}, past the limit of {MOST_ENTRIES} entries. Set top_k."
            )
        if self.used + count > len(self.ids):
            self.ids = nn.functional.pad(self.ids, (0, count + len(self.ids) // 4))
