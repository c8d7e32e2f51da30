"""Replay decoding steps without their Python, as CUDA graphs do on a GPU. N counts sequences."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context

from attnpin.dispatch import recording
from attnpin.integrations.vllm.attention import Step
from attnpin.invariance.trust import SnapshotWithWeights
from attnpin.kernels import replay
from attnpin.rl import flat

# Recording is slow, so it waits for a batch that has kept its size for this many steps.
_STEADY_STEPS = 3


class Replays:
    """Stands in for the `forward` of the model that vLLM runs."""

    def __init__(self, model: Any) -> None:
        self.model, self.forward = model, model.forward
        self.size = self.steady = 0
        self.forget()

    def forget(self) -> None:
        self.recorded: _Recording | None = None
        self.may_record = True

    def __call__(self, input_ids: Tensor, positions: Tensor, **_: Any) -> Tensor:
        steps = get_forward_context().attn_metadata
        if not steps or next(iter(steps.values())).longest > 1 or recording.OPEN:
            return self.forward(input_ids, positions)
        size = len(input_ids)
        self.size, self.steady = size, self.steady + 1 if size == self.size else 1
        if self.recorded is not None and self.recorded.serves(size):
            return self.recorded.play(input_ids, positions, steps)
        if self.steady < _STEADY_STEPS or not self.may_record:
            return self.forward(input_ids, positions)
        self.recorded, self.may_record = None, self._only_computes()
        if not self.may_record:
            return self.forward(input_ids, positions)
        new = _Recording(self.model.body.model, input_ids, positions, steps)
        hidden_NH = new.record(self.forward)
        self.may_record = new.replay is not None
        self.recorded = new if self.may_record else None
        return hidden_NH

    def _only_computes(self) -> bool:
        body, weights = self.model.body, self.model.weights
        return body.do_not_compile and not weights.is_split and flat.objection(body.model) is None


class _Recording:
    def __init__(
        self, root: Any, ids_N: Tensor, positions_N: Tensor, steps: dict[str, Step]
    ) -> None:
        self.root, self.ids_N, self.positions_N = root, ids_N.clone(), positions_N.clone()
        # Layers with the same pages share one step.
        self.names = list({id(step): name for name, step in steps.items()}.values())
        copies = {id(steps[name]): _copy(steps[name]) for name in self.names}
        self.steps = {name: copies[id(step)] for name, step in steps.items()}

    def record(self, forward: Any) -> Tensor:
        context = get_forward_context()
        theirs, context.attn_metadata = context.attn_metadata, self.steps
        try:
            run = partial(forward, self.ids_N, self.positions_N)
            hidden_NH, self.replay = replay.record(run, self.ids_N.device)
        finally:
            context.attn_metadata = theirs
        self.snapshot = SnapshotWithWeights(self.root)
        return hidden_NH

    def serves(self, size: int) -> bool:
        """A few sequences fewer are made up with padding."""
        return 0 <= len(self.ids_N) - size <= max(2, size // 4) and self.snapshot.holds()

    def play(self, ids_N: Tensor, positions_N: Tensor, steps: dict[str, Step]) -> Tensor:
        size = len(ids_N)
        self.ids_N[:size], self.positions_N[:size] = ids_N, positions_N
        for name in self.names:
            ours, step = self.steps[name], steps[name]
            ours.boundaries.fill_(size)[: size + 1] = step.boundaries
            ours.lengths_N.zero_()[:size] = step.lengths_N
            ours.pages_NP.zero_()[:size] = step.pages_NP
            ours.slots_T.fill_(-1)[:size] = step.slots_T
        assert self.replay is not None
        return self.replay()[:size]


def _copy(step: Step) -> Step:
    return Step._make(x.clone() if isinstance(x, Tensor) else x for x in step)
