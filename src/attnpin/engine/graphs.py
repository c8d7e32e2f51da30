"""When a decoding step is recorded, and which recording serves a number of rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.dispatch import recording
from attnpin.distributed import hooks
from attnpin.distributed.fsdp import is_unit
from attnpin.engine import flat
from attnpin.engine.snapshots import DeepSnapshot
from attnpin.hf import precision
from attnpin.invariance.trust import hooks_on
from attnpin.kernels import replay
from attnpin.kernels.graphs import Replay

# Recording costs a few steps, so a bucket waits until it has been asked for this often. It waits
# longer if a slightly larger one can serve meanwhile.
_PATIENCE, _PATIENCE_IF_SERVED = 2, 48


def bucket(rows: int) -> int:
    """At most a quarter more."""
    unit = 1 << max((rows - 1).bit_length() - 3, 0)
    return -(-rows // unit) * unit


class Graphs:
    """They last until the model changes in anything but its weights' values."""

    def __init__(self, root: nn.Module, device: torch.device, is_split: bool) -> None:
        self.root, self.device, self.is_split = root, device, is_split
        self.memory: Any = None
        self.ever_asked: Counter[int] = Counter()  # alike on all ranks, whatever each has kept
        self.forget()

    def forget(self) -> None:
        self.recorded: dict[int, tuple[Replay, list[Tensor]]] = {}  # the latest to be used last
        self.asked: Counter[int] = Counter()
        self.snapshot: DeepSnapshot | None = None
        self.may_record = True
        self.has_replayed = False  # the last step, so none of the model's code ran in it

    def on_trial(self) -> int | None:
        """The rows of a graph with which to try them all. Ranks give one answer, kept or not."""
        self._check_snapshot()
        if self.is_split:
            never_records = any(map(is_unit, self.root.modules())) or not self.ever_asked
            return None if never_records else self.ever_asked.most_common(1)[0][0]
        if recording.OPEN:  # which would list the trial's calls, and let no graph run
            self.forget()
        return next(reversed(self.recorded), None)

    def rows_for(self, rows: int, undisturbed: bool = False) -> int:
        """How many the caller must pad its next step to.

        `undisturbed` promises that no code of the model's or the user's has run since the last.
        """
        if not (undisturbed and self.has_replayed):
            self._check_snapshot()
        own = bucket(rows)
        self.asked[own] += 1
        if self.is_split:  # ranks must send each other as many, whatever each has recorded
            self.ever_asked[own] += 1
            return own
        if recording.OPEN or not self.may_record:
            return rows
        near = [size for size in self.recorded if rows <= size <= rows + max(2, rows // 3)]
        if self.asked[own] > (_PATIENCE_IF_SERVED if near else _PATIENCE):
            return min([own, *near])
        return min(near, default=rows)

    def run(
        self, step: Callable[..., Tensor], rows: int, inputs: Sequence[Tensor], memory: Any = None
    ) -> Tensor:
        """`step(*inputs)`, which the next call may overwrite.

        `memory` must change whenever anything else that the step reads has moved.
        """
        if memory != self.memory:
            self.memory, self.recorded = memory, {}
        self.has_replayed = rows in self.recorded and not recording.OPEN
        if self.has_replayed:
            found, held = self.recorded[rows] = self.recorded.pop(rows)
            for old, new in zip(held, inputs, strict=True):
                old.copy_(new, non_blocking=True)
            return found.play()
        if recording.OPEN or self.asked[rows] <= _PATIENCE or not self.may_record:
            return step(*(x.to(self.device) for x in inputs))
        return self._record(step, rows, [x.to(self.device, copy=True) for x in inputs])

    def _check_snapshot(self) -> None:
        if self.snapshot is not None and not self.snapshot.holds():
            self.forget()

    def _record(self, step: Callable[..., Tensor], rows: int, held: list[Tensor]) -> Tensor:
        beside = next((found for found, _ in self.recorded.values()), None)
        if _only_computes(self.root):
            result, new = replay.record(partial(step, *held), self.device, beside)
        else:
            result, new = step(*held), None
        self.snapshot = self.snapshot or DeepSnapshot(self.root)
        if new is None:
            self.may_record = False
            return result
        self.recorded[rows] = new, held
        while sum(found.bytes for found, _ in self.recorded.values()) > replay.MOST_BYTES:
            oldest = next(iter(self.recorded))
            del self.recorded[oldest], self.asked[oldest]
        return result


def _only_computes(root: nn.Module) -> bool:
    """Whether nothing would miss being called: no hook of FSDP's, for instance."""
    found = [hook for module in root.modules() for hook in hooks_on(module)]
    homes = {getattr(hook, "func", hook).__module__ for hook in found}
    return homes <= {precision.__name__, hooks.__name__} and flat.objection(root) is None
