"""Documents packed into one row, found once per forward pass. T counts all of a batch's slots."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnpin.hf.refusals import require
from attnpin.padding import packing

_TOO_MANY = "position_ids start more documents than a compiled pass allows for. Pass cu_seq_lens_q."


class Packing(NamedTuple):
    """How to lay a batch's real tokens end to end."""

    indices_T: Tensor | None  # as `unpad` gives them; None if nothing is padding
    cu_seqlens: Tensor  # may end in empty sequences
    longest: int  # an upper bound


class Documents(NamedTuple):
    ids_BS: Tensor  # each slot's document, counted across the batch
    packing: Packing

    @property
    def starts_BS(self) -> Tensor:
        return torch.nn.functional.pad(self.ids_BS.diff() != 0, (1, 0), value=True)

    def of_last(self, count: int, real_BS: Tensor | None) -> Packing:
        """The packing of each row's last slots, with an entry for every document."""
        real_BS = None if real_BS is None else real_BS[:, -count:]
        groups = self.packing.cu_seqlens.shape[0] - 1
        return grouped(self.ids_BS[:, -count:], real_BS, groups, min(count, self.packing.longest))

    def in_chunks(self, size: int, real_BS: Tensor | None) -> "Documents":
        """Each chunk of each document as one of its own."""
        batch, length = self.ids_BS.shape
        ranks_BS = positions_within(self.starts_BS, real_BS)
        at_most = self.packing.cu_seqlens.shape[0] + batch * (length // size)
        return documents(
            self.starts_BS | ((ranks_BS > 0) & (ranks_BS % size == 0)), real_BS, at_most
        )


def starts_from_positions(positions_BS: Tensor, real_BS: Tensor | None, jumps: bool) -> Tensor:
    """Where positions start again, or, if `jumps`, do anything but count up by one."""
    steps_BS = _steps(positions_BS, real_BS, otherwise=1)
    return torch.nn.functional.pad(steps_BS != 1 if jumps else steps_BS < 1, (1, 0), value=True)


def starts_from_numbers(numbers_BS: Tensor, real_BS: Tensor | None) -> Tensor:
    """Where the number that each token's document is given changes."""
    steps_BS = _steps(numbers_BS, real_BS, otherwise=0)
    return torch.nn.functional.pad(steps_BS != 0, (1, 0), value=True)


def _steps(values_BS: Tensor, real_BS: Tensor | None, otherwise: int) -> Tensor:
    """From the second slot on, each real token's value less that of the real token before it."""
    if real_BS is None:
        return values_BS.diff()
    slots_S = torch.arange(real_BS.shape[1], device=real_BS.device)
    last_BS = torch.where(real_BS, slots_S, -1).cummax(1).values[:, :-1]
    steps_BS = values_BS[:, 1:] - values_BS.gather(1, last_BS.clamp(min=0))
    return steps_BS.where(real_BS[:, 1:] & (last_BS >= 0), otherwise)


def starts_from_boundaries(boundaries: Tensor, batch: int, length: int) -> Tensor:
    """The same from `cu_seq_lens_q`, which counts slots of the flattened batch."""
    _check_boundaries(boundaries, batch * length)
    marks_T = torch.zeros(batch * length + 1, dtype=torch.bool, device=boundaries.device)
    marks_BS = marks_T.scatter(0, boundaries.long(), True)[:-1].view(batch, length)
    return torch.nn.functional.pad(marks_BS[:, 1:], (1, 0), value=True)


def room_for_documents(batch: int, length: int, device: torch.device) -> int:
    """How many a compiled pass allows for, when only positions say where they start.

    FlashAttention spends memory and a slot of its grid on every sequence, even an empty one.
    """
    return batch * length if device.type == "cpu" else batch + 128 + batch * length // 32


def documents(starts_BS: Tensor, real_BS: Tensor | None, at_most: int) -> Documents:
    """While tracing there are always `at_most`, so that new boundaries never recompile."""
    ids_BS = (starts_BS.flatten().cumsum(0) - 1).view(starts_BS.shape)
    if is_tracing(ids_BS):
        require(ids_BS[-1, -1] < at_most, ValueError, _TOO_MANY)
        return Documents(ids_BS, grouped(ids_BS, real_BS, at_most, starts_BS.shape[1]))
    found = grouped(ids_BS, real_BS, int(ids_BS[-1, -1]) + 1, 0)
    return Documents(ids_BS, found._replace(longest=max(int(found.cu_seqlens.diff().max()), 1)))


def grouped(ids_BS: Tensor, real_BS: Tensor | None, groups: int, longest: int) -> Packing:
    """`ids_BS` never falls, along a row or from one row to the next."""
    ids_T = ids_BS.flatten()
    counted_T = torch.ones_like(ids_T) if real_BS is None else real_BS.flatten().long()
    sizes = ids_T.new_zeros(groups).scatter_add(0, ids_T, counted_T)
    cu_seqlens = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int()
    return Packing(None if real_BS is None else packing(real_BS)[0], cu_seqlens, longest)


def one_per_row(real_BS: Tensor) -> Packing:
    return Packing(*packing(real_BS), real_BS.shape[1])


def whole_rows(batch: int, length: int, device: torch.device) -> Packing:
    return Packing(None, torch.arange(batch + 1, dtype=torch.int32, device=device) * length, length)


def positions_within(starts_BS: Tensor, real_BS: Tensor | None) -> Tensor:
    """Each real token's position in its own document; 0 for padding."""
    counted_BS = torch.ones_like(starts_BS).long() if real_BS is None else real_BS.long()
    before_BS = counted_BS.cumsum(1) - counted_BS
    return (before_BS - (before_BS * starts_BS).cummax(1).values) * counted_BS


def _check_boundaries(boundaries: Tensor, slots: int) -> None:
    if not isinstance(boundaries, Tensor) or boundaries.is_floating_point() or boundaries.ndim != 1:
        raise TypeError(f"cu_seq_lens_q is {boundaries!r}; it must be a 1-D tensor of integers.")
    if is_tracing(boundaries):
        return
    values = boundaries.tolist()
    if values[:1] != [0] or values != sorted(values) or values[-1] > slots:
        raise ValueError(
            f"cu_seq_lens_q is {values}; it must start at 0, never decrease, and end at or before "
            f"{slots}, the number of tokens in the batch."
        )
