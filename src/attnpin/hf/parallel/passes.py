"""What is checked as each forward pass enters a parallelized model."""

import torch
from torch import Tensor, nn

from attnpin.distributed.agreement import Peers
from attnpin.distributed.groups import averaged
from attnpin.distributed.hooks import Call, Steps
from attnpin.distributed.mesh import Ranks
from attnpin.distributed.weights import copies_agree
from attnpin.hf import stamps
from attnpin.invariance.refusals import describe

_SAME_WEIGHTS = "Load a checkpoint, or give all ranks one seed before they initialise the model."


class Passes:
    """Checks each pass once, wherever it enters."""

    def __init__(self, model: nn.Module, ranks: Ranks, hooked: list[nn.Module]) -> None:
        self.model, self.ranks = model, ranks
        self.known = {module: _parameter_names(module) for module in model.modules()}
        needed = set(hooked)
        self.hooked = {m: describe(name, m) for name, m in model.named_modules() if m in needed}
        # Real weights were made alike as they were split. These are filled in later.
        self.unseen_weights = any(parameter.is_meta for parameter in model.parameters())
        self.inside = False

    def entering(self, call: Call) -> Steps:
        if self.inside:
            yield
            return
        arguments = call.arguments()
        ids = arguments.get("input_ids")
        decodes = ids is not None and ids.shape[-1] == 1 and not torch.is_grad_enabled()
        if not self.ranks.agreed:
            modes = {"gradients": torch.is_grad_enabled(), "training": call.module.training}
            own = {"the function called": type(call.module).__name__, **arguments, **modes}
            peers = Peers(self.ranks.replica, self.ranks.dp, self.ranks.device)
            peers.meet(own if decodes else own | stamps.switches(self.model))
        if not decodes:
            self._check_unchanged()
        if self.unseen_weights:
            self._check_weights()
        groups = list(self.ranks.along.values())
        assert self.ranks.replica is not None
        for name, value in () if self.ranks.completes else arguments.items():
            if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
                (call[name],) = averaged([value], groups, self.ranks.replica.size)
        self.inside = True
        try:
            yield
        finally:
            self.inside = False

    def _check_unchanged(self) -> None:
        present = {module: name for name, module in self.model.named_modules()}
        for module, name in present.items():
            if _parameter_names(module) - self.known.get(module, set()):
                raise ValueError(
                    f"{describe(name, module)} got its parameters after attnpin.parallelize, so "
                    "they aren't split or kept alike. Add adapters and resize embeddings first."
                )
        for module, label in self.hooked.items():
            if module not in present:
                raise ValueError(
                    f"{label} has been taken out since attnpin.parallelize, and its part in the "
                    "split with it. Replace layers and unload adapters first."
                )

    def _check_weights(self) -> None:
        if any(parameter.is_meta for parameter in self.model.parameters()):
            raise ValueError(
                "The model is still on the meta device. Call model.to_empty(device=...), and then "
                "load its weights."
            )
        with Peers(self.ranks.replica, self.ranks.dp, self.ranks.device).together():
            if not copies_agree(self.model, self.ranks):
                raise ValueError(f"The ranks' copies of a weight differ. {_SAME_WEIGHTS}")
        self.unseen_weights = False


def _parameter_names(module: nn.Module) -> set[str]:
    return {name for name, parameter in module._parameters.items() if parameter is not None}
