"""`rollout`'s cache: keys and values in pages that samples of one prompt share, and mixers' states.

A sequence is known by its slot. N counts a pass's sequences, and T their tokens, laid end to end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from attnpin.dispatch.api import attention
from attnpin.hf.masks import Visibility
from attnpin.hf.mixers import MixerStates, state_shapes

PAGE = 32
_SPARE_PAGE = 0  # takes what a replayed step writes for rows that have left


class Plan(NamedTuple):
    """One pass. All are views of one tensor, so that one copy brings the next step's values."""

    ids_T: Tensor
    positions_T: Tensor
    places_T: Tensor  # where each token's key goes, counted across all pages
    cu_seqlens: Tensor
    kv_lens_N: Tensor
    slots_N: Tensor
    table_NP: Tensor

    @staticmethod
    def within(values: Tensor, tokens: int, sequences: int) -> "Plan":
        sizes = [tokens, tokens, tokens, sequences + 1, sequences, sequences]
        *parts, table = values.split([*sizes, len(values) - sum(sizes)])
        return Plan(*parts, table.view(sequences, -1))  # type: ignore[call-arg]


class Pages:
    """The engine that a pinned model's layers call. Layers are told apart by the order of calls."""

    plan: Plan
    longest: int  # of the pass's runs of new tokens
    prefills: bool

    def __init__(self, slots: int, pages: int, device: torch.device) -> None:
        self.device = device
        self.free_slots = list(range(slots))[::-1]
        self.lengths = np.zeros(slots, np.int64)
        self.table = np.zeros((slots, 1), np.int64)
        self.users = np.zeros(pages + 1, np.int64)
        self.free_pages = list(range(pages, _SPARE_PAGE, -1))
        self.layers: list[list[Tensor]] = []
        self.states: list[list[Any]] = []
        self.layers_seen = self.states_seen = 0
        self.moves = 0  # how often the pages or the table have grown, which ends a replay
        self.objection: str | None = None

    def start(self) -> int:
        return self.free_slots.pop()

    def drop(self, slot: int) -> None:
        held = self._held(slot)
        self.users[held] -= 1
        self.free_pages += held[self.users[held] == 0].tolist()
        self.lengths[slot] = 0
        self.free_slots.append(slot)

    def fork(self, slot: int, count: int) -> list[int]:
        """Copies of a sequence. They share its full pages."""
        copies = [self.start() for _ in range(count)]
        full, rest = divmod(int(self.lengths[slot]), PAGE)
        self.lengths[copies], self.table[copies] = self.lengths[slot], self.table[slot]
        self.users[self.table[slot, :full]] += count
        if rest and count:
            source, targets = int(self.table[slot, full]), self._take(count)
            self.table[copies, full] = targets
            self._copy(self.layers, source, targets)
        self._copy(self.states, slot, copies)
        return copies

    def extend(self, slots_N: np.ndarray, ids_T: np.ndarray, counts_N: np.ndarray) -> np.ndarray:
        """Make room for new tokens, and give the values of their `Plan`.

        Sequences that get none come last. Each adds one token that nothing sees.
        """
        before_N = self.lengths[slots_N]
        after_N = before_N + counts_N
        for n in np.flatnonzero(-(-after_N // PAGE) > -(-before_N // PAGE)):
            self._add_pages(slots_N[n], -(-before_N[n] // PAGE), -(-after_N[n] // PAGE))
        self.lengths[slots_N] = after_N
        ends_N, table_NP = counts_N.cumsum(), self.table[slots_N]
        owners_T = np.repeat(np.arange(len(slots_N)), counts_N)
        positions_T = np.arange(len(ids_T)) + (after_N - ends_N)[owners_T]
        places_T = table_NP[owners_T, positions_T // PAGE] * PAGE + positions_T % PAGE
        spare = np.zeros((counts_N == 0).sum(), np.int64)
        per_token = (ids_T, spare, positions_T, spare, places_T, spare + _SPARE_PAGE * PAGE)
        lengths_N = after_N * (counts_N > 0)
        return np.concatenate([*per_token, [0], ends_N, lengths_N, slots_N, table_NP.ravel()])

    def begin(self, plan: Plan, longest: int, prefills: bool) -> None:
        self.plan, self.longest, self.prefills = plan, longest, prefills
        self.layers_seen = self.states_seen = 0

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seen: Visibility,
        options: dict[str, Any],
    ) -> Tensor:
        plan = self.plan
        if seen.beyond_pages() or options["bias"] is not None or k.shape[1] != len(plan.ids_T):
            # Not raised, since other ranks may be waiting for this pass to go on.
            self.objection = f"its {type(module).__name__} attends in a way of its own"
            return q.new_zeros(*q.shape[:3], v.shape[3])
        if torch.is_autocast_enabled(q.device.type):  # or the call would cast every page
            k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (k, v))
        if self.layers_seen == len(self.layers):
            self.layers.append([self._allocate(x, len(self.users)) for x in (k, v)])
        keys, values = self.layers[self.layers_seen]
        self.layers_seen += 1
        for pages, new in ((keys, k), (values, v)):
            pages.flatten(0, 1).index_copy_(0, plan.places_T, new[0])
        out = attention(
            q[0],
            keys,
            values,
            causal=True,
            window_size=seen.window,
            block_table=plan.table_NP,
            kv_lens=plan.kv_lens_N,
            cu_seqlens_q=plan.cu_seqlens,
            max_seqlen_q=self.longest,
            **options,
        )
        return out[None]

    def mixer_states(self, module: nn.Module) -> MixerStates:
        if self.states_seen == len(self.states):
            shapes: Any = state_shapes(module)
            like: dict[str, Any] = {"dtype": torch.float32, "device": self.device}
            self.states.append([x and torch.zeros(len(self.lengths), *x, **like) for x in shapes])
        self.states_seen += 1
        slots_N = self.plan.slots_N
        resumes_N = torch.zeros_like(slots_N, dtype=torch.bool) if self.prefills else None
        states = self.states[self.states_seen - 1]
        return MixerStates(self.plan.cu_seqlens, slots_N, resumes_N, *states)

    def _held(self, slot: int) -> np.ndarray:
        return self.table[slot, : -(-self.lengths[slot] // PAGE)]

    def _add_pages(self, slot: int, first: int, end: int) -> None:
        if end > self.table.shape[1]:
            self.widen(2 * end)
        self.table[slot, first:end] = self._take(end - first)

    def widen(self, pages: int) -> None:
        """Let each sequence have this many."""
        self.table = np.pad(self.table, ((0, 0), (0, max(pages - self.table.shape[1], 0))))
        self.moves += 1

    def _take(self, count: int) -> list[int]:
        if count > len(self.free_pages):
            self._grow(max(count, len(self.users) // 2))
        taken = [self.free_pages.pop() for _ in range(count)]
        self.users[taken] = 1
        return taken

    def _grow(self, count: int) -> None:
        """One tensor at a time, so that the old and the new are never both held whole."""
        before = len(self.users)
        self.users = np.pad(self.users, (0, count))
        self.free_pages[:0] = range(before + count - 1, before - 1, -1)
        for layer in self.layers:
            for index, old in enumerate(layer):
                layer[index] = self._allocate(old, before + count)
                layer[index][:before] = old
        self.moves += 1

    @staticmethod
    def _allocate(like: Tensor, pages: int) -> Tensor:
        return like.new_empty(pages, PAGE, *like.shape[2:])

    def _copy(self, layers: list[list[Any]], source: int, targets: Sequence[int]) -> None:
        index = torch.tensor(targets, dtype=torch.long, device=self.device)
        for held in (x for layer in layers for x in layer if x is not None):
            held[index] = held[source].clone()
