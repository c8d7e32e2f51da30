"""Our own cache: keys and values in pages that samples of one prompt share, and mixers' states.

A sequence is known by its slot. N counts a pass's sequences, and T their tokens, laid end to end.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from attnpin.engine.step import Step, cached_width, widened
from attnpin.hf.masks import Visibility
from attnpin.hf.mixers import MixerStates, state_shapes
from attnpin.kernels.context import fixed_indices
from attnpin.ops.decoding import store

PAGE = 32
SPARE = 0  # the slot of a row that is only padding, and the page that takes what it writes

# Runs a model under an engine, on `[T]` tokens at `[T]` positions.
Run = Callable[["Pages", Tensor, Tensor], Tensor]


class Layer(NamedTuple):
    """One call of a layer that remembers earlier tokens."""

    module: nn.Module
    held: list[Any]  # its keys and values, or its convolution's and its recurrent states
    heads: int = 0  # of queries; 0 for a layer that doesn't attend
    options: Any = None  # keywords of `attnpin.attention`


class Pages:
    """The engine that a pinned model's layers call. Layers are told apart by the order of calls."""

    step: Step
    slots_N: Tensor
    conv_dtype = torch.float32

    def __init__(self, slots: int, pages: int, device: torch.device, page: int = PAGE) -> None:
        self.device, self.page = device, page
        self.free_slots = list(range(slots, SPARE, -1))
        self.lengths = np.zeros(slots + 1, np.int64)
        self.table = np.zeros((slots + 1, 1), np.int64)
        self.users = np.zeros(pages + 1, np.int64)
        self.free_pages = list(range(pages, SPARE, -1))
        self.layers: list[Layer] = []
        self.seen = 0
        self.moves = 0  # how often the pages or the table have grown, which ends a replay
        self.objection: str | None = None

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for layer in self.layers for x in layer.held if x is not None)

    def start(self) -> int:
        return self.free_slots.pop()

    def drop(self, slot: int) -> None:
        held = self.table[slot, : -(-self.lengths[slot] // self.page)]
        self.users[held] -= 1
        self.free_pages += held[self.users[held] == 0].tolist()
        self.lengths[slot] = 0
        self.free_slots.append(slot)

    def fork(self, slot: int, count: int) -> list[int]:
        """Copies of a sequence. They share its full pages."""
        copies = [self.start() for _ in range(count)]
        full, rest = divmod(int(self.lengths[slot]), self.page)
        self.lengths[copies], self.table[copies] = self.lengths[slot], self.table[slot]
        self.users[self.table[slot, :full]] += count
        if rest and count:
            source, targets = int(self.table[slot, full]), self._take(count)
            self.table[copies, full] = targets
            self._copy([layer for layer in self.layers if layer.heads], source, targets)
        self._copy([layer for layer in self.layers if not layer.heads], slot, copies)
        return copies

    def feed(self, run: Run, slots: Sequence[int], runs: Sequence[np.ndarray]) -> Tensor:
        """One pass that gives each of these sequences its run of tokens."""
        counts_N = np.array([len(ids) for ids in runs])
        values = self.extend(np.array(slots), np.concatenate(runs), counts_N).to(self.device)
        return self.follow(run, int(counts_N.sum()), len(slots), int(counts_N.max()), values)

    def extend(self, slots_N: np.ndarray, ids_T: np.ndarray, counts_N: np.ndarray) -> Tensor:
        """Make room for new tokens, and describe their pass in one tensor, for one copy to bring.

        Sequences that get none come last. Each adds one token that nothing sees.
        """
        size, before_N = self.page, self.lengths[slots_N]
        after_N = before_N + counts_N
        for n in np.flatnonzero(-(-after_N // size) > -(-before_N // size)):
            self._add_pages(slots_N[n], -(-before_N[n] // size), -(-after_N[n] // size))
        self.lengths[slots_N] = after_N
        ends_N, table_NP = counts_N.cumsum(), self.table[slots_N]
        owners_T = np.repeat(np.arange(len(slots_N)), counts_N)
        positions_T = np.arange(len(ids_T)) + (after_N - ends_N)[owners_T]
        places_T = table_NP[owners_T, positions_T // size] * size + positions_T % size
        spare = np.full((counts_N == 0).sum(), SPARE)
        per_token = (ids_T, spare, positions_T, spare, places_T, spare)
        per_sequence = ([0], ends_N, after_N, slots_N, table_NP.ravel())
        return torch.from_numpy(np.concatenate([*per_token, *per_sequence]))

    def follow(self, run: Run, tokens: int, rows: int, longest: int, values: Tensor) -> Tensor:
        """Run the pass that `extend` described."""
        sizes = [tokens, tokens, tokens, rows + 1, rows, rows]
        parts = values.split([*sizes, len(values) - sum(sizes)])
        ids_T, positions_T, places_T, boundaries, lengths_N, self.slots_N, table = parts
        self.step = Step(longest, boundaries, lengths_N, table.view(rows, -1), places_T)
        self.seen = 0
        with fixed_indices():
            return run(self, ids_T, positions_T)

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seen: Visibility,
        options: dict[str, Any],
    ) -> Tensor:
        if objection := seen.beyond_pages() or self._objection(k, options):
            # Not raised, since other ranks may be waiting for this pass to go on.
            self.objection = f"has a {type(module).__name__} that {objection}"
            return q.new_zeros(*q.shape[:3], v.shape[3])
        scale = q.shape[3] ** -0.5 if options["scale"] is None else options["scale"]
        options = {**options, "causal": True, "window_size": seen.window, "scale": scale}
        if self.seen == len(self.layers):
            held = [self._allocate(x, options["policy"]) for x in (k, v)]
            self.layers.append(Layer(module, held, q.shape[2], options))
        keys, values = self._next()
        new = widened(k[0], keys.shape[3]), widened(v[0], values.shape[3])
        store(*new, self.step.places_T, keys, values)
        out = self.step.attend(widened(q[0], keys.shape[3]), keys, values, options)
        return out[None, ..., : v.shape[3]]

    def mixer_states(self, module: nn.Module) -> MixerStates:
        if self.seen == len(self.layers):
            shapes: Any = state_shapes(module, self.device.type)
            held = [
                shape and self.slots_N.new_zeros(len(self.lengths), *shape, dtype=dtype)
                for shape, dtype in zip(shapes, (self.conv_dtype, torch.float32), strict=True)
            ]
            self.layers.append(Layer(module, held))
        return self.step.mixer_states(self.slots_N, *self._next())

    def widen(self, pages: int) -> None:
        """Let each sequence have this many. With room to spare, since graphs don't survive it."""
        if pages > self.table.shape[1]:
            width = 1 << (int(pages) - 1).bit_length()
            self.table = np.pad(self.table, ((0, 0), (0, width - self.table.shape[1])))
            self.moves += 1

    def make_room(self, pages: int) -> None:
        """One tensor at a time, so that the old and the new are never both held whole."""
        if pages <= len(self.free_pages):
            return
        before = len(self.users)
        count = max(pages - len(self.free_pages), before // 2)
        self.users = np.pad(self.users, (0, count))
        self.free_pages[:0] = range(before + count - 1, before - 1, -1)
        for held in (layer.held for layer in self.layers if layer.heads):
            for index, old in enumerate(held):
                held[index] = old.new_empty(before + count, *old.shape[1:])
                held[index][:before] = old
        self.moves += 1

    def _objection(self, k: Tensor, options: dict[str, Any]) -> str | None:
        if options["bias"] is not None:
            return "computes a `bias` for its attention in each pass"
        return None if k.shape[1] == len(self.step.places_T) else "attends to tokens of its own"

    def _next(self) -> list[Any]:
        self.seen += 1
        return self.layers[self.seen - 1].held

    def _add_pages(self, slot: int, first: int, end: int) -> None:
        self.widen(end)
        self.table[slot, first:end] = self._take(end - first)

    def _take(self, count: int) -> list[int]:
        self.make_room(count)
        taken = [self.free_pages.pop() for _ in range(count)]
        self.users[taken] = 1
        return taken

    def _allocate(self, like: Tensor, policy: Any) -> Tensor:
        width = cached_width(like.shape[3], like, policy)
        return like.new_empty(len(self.users), self.page, like.shape[2], width)

    def _copy(self, layers: list[Layer], source: int, targets: Sequence[int]) -> None:
        index = torch.tensor(targets, dtype=torch.long, device=self.device)
        for held in (x for layer in layers for x in layer.held if x is not None):
            held[index] = held[source].clone()
