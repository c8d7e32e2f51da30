"""Replay decoding steps without their Python, as CUDA graphs do on a GPU. N counts sequences."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from vllm.forward_context import get_forward_context

from attnpin.engine.graphs import Graphs
from attnpin.engine.step import Step


class Replays:
    """Stands in for the `forward` of the model that vLLM runs."""

    def __init__(self, model: Any) -> None:
        self.model, self.forward = model, model.forward
        self.graphs: Any = None

    def __call__(self, input_ids: Tensor, positions: Tensor, **_: Any) -> Tensor:
        steps, served = get_forward_context().attn_metadata, self.model.served
        compiled = not self.model.body.do_not_compile
        if compiled or not steps or next(iter(steps.values())).longest > 1:
            return self.forward(input_ids, positions)
        if self.graphs is None or self.graphs.root is not served.model:
            self.graphs = Graphs(served.model, served.device, served.group is not None)
        count = len(input_ids)
        rows = self.graphs.rows_for(count)
        # Layers with the same pages share one step.
        distinct = list({id(step): step for step in steps.values()}.values())
        shared = {name: list(map(id, distinct)).index(id(step)) for name, step in steps.items()}
        inputs = [pad(x, (0, rows - count)) for x in (input_ids, positions)]
        inputs += [x for step in distinct for x in _padded(step, rows - count)]
        return self.graphs.run(partial(self._step, shared), rows, inputs)[:count]

    def _step(self, shared: dict[str, int], ids_N: Tensor, positions_N: Tensor, *rest: Any) -> Any:
        steps = [Step(1, *rest[start : start + 4]) for start in range(0, len(rest), 4)]
        context = get_forward_context()
        theirs = context.attn_metadata
        context.attn_metadata = {name: steps[index] for name, index in shared.items()}
        try:
            return self.forward(ids_N, positions_N)
        finally:
            context.attn_metadata = theirs


def _padded(step: Step, spare: int) -> list[Tensor]:
    return [
        pad(step.boundaries, (0, spare), value=len(step.places_T)),
        pad(step.lengths_N, (0, spare)),
        pad(step.pages_NP, (0, 0, 0, spare)),
        pad(step.places_T, (0, spare)),
    ]
