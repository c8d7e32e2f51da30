"""A model's last step, from hidden states to logits, run on its own.

Softcaps and scales live in each model's `forward`, under many names. So that code itself runs, on a
shallow copy of the model whose decoder only hands back what it is given.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import output_capturing

from attnpin.compat.peft import adapter_state
from attnpin.compat.torch import is_flattened, shallow_copy, without_fsdp_hooks
from attnpin.distributed.fsdp import is_unit
from attnpin.distributed.pins import policy_of
from attnpin.distributed.wrappers import path_to
from attnpin.hf import stamps
from attnpin.hf.entries import LAST_HIDDEN
from attnpin.hf.language import is_invariant, without_router_loss
from attnpin.hf.precision import float32_head, has_float32_head
from attnpin.invariance.forwards import forward_of


def asking_for_hidden(root: Any) -> dict[str, Any]:
    """transformers' own way leaves hooks on every layer, which don't pickle and break a graph."""
    if policy_of(root) is not None:
        return {LAST_HIDDEN: True}
    selects = hasattr(output_capturing, "selected_hidden_states")  # older releases give every layer
    return {"output_hidden_states": [-1] if selects else True}


class Head:
    def __init__(self, model: nn.Module, root: Any, is_wider: bool | None = None) -> None:
        self.root = root
        self.layer = root.get_output_embeddings()
        # The FSDP2 units whose weights a call may read.
        self.units: list[Any] = [m for m in path_to(model, self.layer) if is_unit(m)]
        self.keywords = {"return_dict": True, **without_router_loss(root)}
        self.is_wider = has_float32_head(root) if is_wider is None else is_wider

    def stamp(self) -> stamps.Stamp:
        """What a chunk's logits follow from. FSDP2 itself writes to gathered weights."""
        found = {"pin": policy_of(self.root), "adapters": adapter_state(self.layer)}
        return found | {"weights": None if self.units else stamps.writes(self.layer)}

    def is_in_another_model(self) -> bool:
        """As in Llama 4 with images, whose "decoder" then gives logits and not hidden states."""
        return any(isinstance(m, PreTrainedModel) for m in path_to(self.root, self.layer)[1:])

    def talks_to_other_ranks(self) -> bool:
        """If so it must run once a pass, since ranks have different numbers of chunks."""
        inner = list(self.layer.modules())[1:]
        return any(map(is_unit, inner)) or any(map(is_flattened, self.layer.parameters()))

    def __call__(self, hidden_RH: Tensor) -> Tensor:
        """`[R, V]`. Any FSDP2 units must have been gathered."""
        with float32_head(self.root, self.is_wider):
            return self._logits(hidden_RH)

    def _logits(self, hidden_RH: Tensor) -> Tensor:
        # Wrappers widen a model's outputs to float32, which this undoes exactly.
        weight = next((p for p in self.layer.parameters() if p.is_floating_point()), hidden_RH)
        if weight.element_size() < hidden_RH.element_size():
            hidden_RH = hidden_RH.to(weight.dtype)
        twin = shallow_copy(self.root)
        twin._modules = {
            name: self._stand_in(child, hidden_RH[None]) for name, child in twin._modules.items()
        }
        forward = partial(type(self.root).forward, twin)
        ids_1R = torch.zeros(1, len(hidden_RH), dtype=torch.long, device=hidden_RH.device)
        keywords = {"input_ids": ids_1R, **self.keywords}
        if is_invariant(self.root):
            return forward_of(self.root).watch(forward, (), keywords).logits[0]  # type: ignore[union-attr]
        return forward(**keywords).logits[0]

    def reproduces(self, hidden_BH: Tensor, logits_BV: Tensor) -> bool:
        """Whether running apart gives the logits that the whole model has just given."""
        try:
            apart_BV = self(hidden_BH).detach()
        except (AttributeError, IndexError, TypeError):  # it wants more from its decoder
            return False
        if apart_BV.shape != logits_BV.shape:
            return False
        whole_BV = logits_BV.detach().to(apart_BV.device, torch.float32)
        rounding = 0 if is_invariant(self.root) else max(2 * torch.finfo(apart_BV.dtype).eps, 1e-4)
        margin = rounding * float(whole_BV.nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(apart_BV.float(), whole_BV, rtol=0, atol=margin, equal_nan=True)

    def _stand_in(self, child: Any, hidden_1RH: Tensor) -> Any:
        if isinstance(child, PreTrainedModel):
            return _Decoder(child, hidden_1RH)
        return without_fsdp_hooks(child) if child is self.layer and is_unit(child) else child


class _Decoder:
    """Answers as the decoder would, but for calls."""

    def __init__(self, decoder: nn.Module, hidden_1RH: Tensor) -> None:
        self._decoder, self._hidden_1RH = decoder, hidden_1RH

    def __call__(self, *args: Any, **kwargs: Any) -> "_Output":
        return _Output(self._hidden_1RH)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._decoder, name)
        return _Decoder(value, self._hidden_1RH) if isinstance(value, PreTrainedModel) else value


class _Output:
    """A decoder's output in which every other field is None."""

    def __init__(self, hidden_1RH: Tensor) -> None:
        self.last_hidden_state = hidden_1RH

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
