"""Where a mixer's states come from and go to: transformers' cache, an engine, or nowhere.

B batch, S slots, C channels, W a convolution's width.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnpin.compat import transformers as internals
from attnpin.ops import StatePool

# One of our recurrent operators, short of its inputs for each token and the keywords for a state.
Operator = Callable[..., Any]


class MixerStates(NamedTuple):
    """An engine's answer to `mixer_states(module)`, for the N sequences of a flat row."""

    cu_seqlens: Tensor  # [N + 1]
    slots: Tensor | None  # [N], each sequence's place in both pools; None for in order
    resumes: Tensor | None  # [N], false for a sequence that starts here; None for all true
    conv: Tensor  # [pool, *shape], with the shapes of `state_shapes`. Both are updated in place.
    recurrent: Tensor | None  # float32


class Stateless:
    def __init__(self, **division: Tensor | None) -> None:
        self.division = division

    def convolve(self, run: Operator, x_BSC: Tensor, width: int, place: tuple[int, int]) -> Tensor:
        """`place` is the layer's number, and the state's among that layer's."""
        return run(x_BSC, **self.division)

    def scan(self, run: Operator, inputs: tuple[Tensor, ...], layer: int, by_rows: bool) -> Tensor:
        """`by_rows` is false if the operator is fastest on a state with contiguous columns."""
        return run(*inputs, **self.division)


class InEngine(Stateless):
    def __init__(self, states: MixerStates) -> None:
        super().__init__(cu_seqlens=states.cu_seqlens)
        self.states = states

    def convolve(self, run: Operator, x_BSC: Tensor, width: int, place: tuple[int, int]) -> Tensor:
        return run(x_BSC, state=self._pool(self.states.conv), **self.division)

    def scan(self, run: Operator, inputs: tuple[Tensor, ...], layer: int, by_rows: bool) -> Tensor:
        return run(*inputs, state=self._pool(self.states.recurrent), **self.division)

    def _pool(self, states: Any) -> StatePool:
        return StatePool(states, self.states.slots, self.states.resumes)


class InCache(Stateless):
    """A state or a record is one tensor, which the cache reorders, crops and resets as ever."""

    def __init__(self, cache: Any, **division: Tensor | None) -> None:
        super().__init__(**division)
        self.cache = internals.for_mixers(cache)

    def convolve(self, run: Operator, x_BSC: Tensor, width: int, place: tuple[int, int]) -> Tensor:
        cache, recording = self.cache, self._is_recording(place[0])
        held = cache.get_conv_state(*place)
        if held is not None and x_BSC.shape[1] == 1 and not recording:
            cache.increase_count(*place)
            return run(x_BSC, state=StatePool(held), **self.division)
        if held is None:
            held = x_BSC.new_zeros(x_BSC.shape[0], x_BSC.shape[2], 0)
        # A copy, too: the backward pass reads it after the cache has been overwritten.
        first_BCW = torch.cat([held.new_zeros(*held.shape[:2], width), held], 2)[..., -width:]
        out, last_BCW = run(x_BSC, state=first_BCW, return_state=True, **self.division)
        cache.update_conv_state(x_BSC.mT, place[0], state_idx=place[1], conv_kernel_size=width)
        if not recording:  # it has kept the last slots, which may be padding
            cache.get_conv_state(*place).copy_(last_BCW)
        return out

    def scan(self, run: Operator, inputs: tuple[Tensor, ...], layer: int, by_rows: bool) -> Tensor:
        held = self.cache.get_recurrent_state(layer, 0)
        if self._is_recording(layer):
            return self._scan_recording(run, inputs, layer, held)
        if held is None:
            out, last = run(*inputs, return_state=True, **self.division)
            self.cache.update_recurrent_state(last, layer)
            return out
        by_columns = not by_rows and held.ndim == 4  # a record has one layout
        if by_columns and not is_compiling() and held.stride(-2) != 1:  # rows have been reordered
            held = held.mT.contiguous().mT
            internals.replace_recurrent_state(self.cache, layer, held)
        return run(*inputs, state=StatePool(held), **self.division)

    def _scan_recording(
        self, run: Operator, inputs: tuple[Tensor, ...], layer: int, held: Tensor | None
    ) -> Tensor:
        """Hands over the state after each of the last tokens, which a draft may take back."""
        length = inputs[0].shape[1]
        first_cut = max(1, length - self.cache.get_recurrent_states_to_keep(layer))
        outputs, states = [], []
        for begin, end in pairwise((0, *range(first_cut, length), length)):
            out, held = run(*(x[:, begin:end] for x in inputs), state=held, return_state=True)
            outputs.append(out)
            states.append(held)
        self.cache.update_recurrent_state(states, layer)
        return torch.cat(outputs, 1)

    def _is_recording(self, layer: int) -> bool:
        recording = self.cache.is_recording_past(layer)
        if recording and any(x is not None for x in self.division.values()):
            raise ValueError(
                "This cache records past states, as for assisted generation, and can't take "
                "padding or packed documents back. Pass one sequence, without padding."
            )
        return recording
