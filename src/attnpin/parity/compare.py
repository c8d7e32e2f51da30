"""Rescore an engine's samples, and measure how far its logprobs are from the trainer's."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnpin.parity.agreement import Agreement
from attnpin.parity.compare_file import Sample
from attnpin.rl import score

_BATCH_SLOTS = 4096
_BATCH_CANDIDATES = 2**24
# Four to a decade. The first and last also take whatever lies beyond them.
GAP_EDGES = torch.logspace(-9, 2, 45, dtype=torch.float64)


class Mismatch:
    """Running figures, whose size doesn't grow with the number of samples."""

    def __init__(self) -> None:
        self.sequences = self.tokens = self.identical = 0
        self.gap_sum = self.kl_sum = self.largest_gap = 0.0
        self.worst: Sample | None = None
        # Of log(trainer's probability / sampler's).
        self.token_range = self.sequence_range = (math.inf, -math.inf)
        self.gap_counts = torch.zeros(len(GAP_EDGES) - 1, dtype=torch.long)
        self.by_position = torch.zeros(0, 2, dtype=torch.float64)  # summed gaps, and how many

    def add(self, sample: Sample, scored_T: Tensor) -> None:
        if not scored_T.isfinite().all():
            raise ValueError(
                f"The model gives sample {self.sequences + 1} a logprob that is not finite. "
                "Try a wider --dtype."
            )
        logs_T = scored_T.double() - torch.tensor(sample.logprobs, dtype=torch.float32).double()
        gaps_T = logs_T.abs()
        self.sequences += 1
        self.tokens += len(gaps_T)
        self.identical += int((gaps_T == 0).sum())
        self.gap_sum += float(gaps_T.sum())
        # r - 1 - log r: unbiased, never negative, and far steadier than -log r alone.
        self.kl_sum += float((logs_T.expm1() - logs_T).sum())
        if gaps_T.max() > self.largest_gap:
            self.largest_gap, self.worst = float(gaps_T.max()), sample
        self.token_range = _widened(self.token_range, logs_T)
        self.sequence_range = _widened(self.sequence_range, logs_T.sum())
        bins_T = torch.bucketize(gaps_T[gaps_T > 0], GAP_EDGES[1:-1])
        self.gap_counts += torch.bincount(bins_T, minlength=len(self.gap_counts))
        missing = max(len(gaps_T) - len(self.by_position), 0)
        self.by_position = torch.nn.functional.pad(self.by_position, (0, 0, 0, missing))
        self.by_position[: len(gaps_T)] += torch.stack([gaps_T, torch.ones_like(gaps_T)], 1)

    @property
    def agreement(self) -> Agreement:
        return Agreement(self.identical, self.tokens, self.largest_gap)

    def figures(self) -> dict[str, Any]:
        """A figure too large for a float is None, since JSON has no infinity."""

        def ratios(logs: tuple[float, float]) -> list[float | None]:
            return [math.exp(log) if log < 700 else None for log in logs]

        return {
            "sequences": self.sequences,
            "tokens": self.tokens,
            "identical": self.identical,
            "largest_gap": self.largest_gap,
            "mean_gap": self.gap_sum / self.tokens,
            "kl": self.kl_sum / self.tokens if math.isfinite(self.kl_sum) else None,
            "token_ratio": ratios(self.token_range),
            "sequence_ratio": ratios(self.sequence_range),
        }


def _widened(extremes: tuple[float, float], values: Tensor) -> tuple[float, float]:
    return min(extremes[0], float(values.min())), max(extremes[1], float(values.max()))


@torch.no_grad()
def measure(model: Any, samples: Iterable[Sample]) -> Mismatch:
    mismatch = Mismatch()
    for batch in _batches(sample for sample in samples if sample.tokens):
        for sample, scored_T in zip(batch, _rescore(model, batch), strict=True):
            mismatch.add(sample, scored_T)
    return mismatch


def _batches(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    longest = widest = 0
    for sample in samples:
        length, width = len(sample.prompt) + len(sample.tokens), _width(sample)
        longest, widest = max(longest, length), max(widest, width)
        slots = (len(batch) + 1) * longest
        if batch and (slots > _BATCH_SLOTS or slots * widest > _BATCH_CANDIDATES):
            yield batch
            batch, longest, widest = [], length, width
        batch.append(sample)
    if batch:
        yield batch


def _width(sample: Sample) -> int:
    return max(map(len, sample.candidates or [[]]))


def _rescore(model: Any, batch: list[Sample]) -> tuple[Tensor, ...]:
    def padded(rows: Iterable[list[int]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    ids_BS = padded(sample.prompt + sample.tokens for sample in batch)
    kinds_BS = padded([1] * len(sample.prompt) + [2] * len(sample.tokens) for sample in batch)
    mask_BSK = None
    if width := max(map(_width, batch)):
        mask_BSK = torch.full((*ids_BS.shape, width), -1, dtype=torch.int32)
        for mask_SK, sample in zip(mask_BSK, batch, strict=True):
            for slot, ids in enumerate(sample.candidates or (), len(sample.prompt)):
                mask_SK[slot, : len(ids)] = torch.tensor(ids)
    scored_BS = score(
        model,
        ids_BS,
        kinds_BS > 0,
        temperature=[sample.temperature for sample in batch],
        completion_mask=kinds_BS == 2,
        sampling_mask=mask_BSK,
    )
    return scored_BS[kinds_BS == 2].split([len(sample.tokens) for sample in batch])
