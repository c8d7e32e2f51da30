"""Routers that keep the largest of a softmax. T tokens, X experts, C choices for each token."""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.torch import shallow_copy
from attnpin.compat.transformers import names_used
from attnpin.invariance.leaves import Leaf
from attnpin.invariance.mode import InvariantMode
from attnpin.ops.products import linear
from attnpin.ops.routing import MOST_EXPERTS, route

# Code that names nothing but these and its own settings can't tell a trial from a pass.
_NAMES = frozenset(
    {"torch", "nn", "functional", "F", "weight", "reshape", "linear", "softmax", "topk", "sum"}
    | {"float", "float32", "to", "dtype"}
)
# The dtype of the input and the weight, and whether autocast is on.
_TRIALS = ((torch.float32, False), (torch.bfloat16, False), (torch.float32, True))


class Router(Leaf):
    choices: int
    normalizes: bool
    narrows: bool  # the weights, to the dtype of the logits

    def compute(self, x: Tensor) -> Any:
        weight: Any = self.module.weight
        logits_TX = linear(x.reshape(-1, weight.shape[1]), weight)
        dtype = logits_TX.dtype if self.narrows else torch.float32
        return logits_TX, *route(logits_TX, self.choices, self.normalizes, dtype)


def forward_for(module: nn.Module, name: str) -> Router | None:
    weight = module._parameters.get("weight")
    if weight is None or weight.ndim != 2 or len(weight) > MOST_EXPERTS or module._modules:
        return None
    settings = {key for key, value in vars(module).items() if type(value) in (int, bool)}
    names = names_used(type(module).forward)
    if "topk" not in names or not names <= _NAMES | settings - {"training"}:
        return None
    forms = set(product((False, True), repeat=2))
    with torch.no_grad(), torch.device("cpu"):
        for dtype, autocast in _TRIALS:
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                choices, agreeing = _trial(module, weight.shape, dtype)
            forms &= agreeing
    if len(forms) != 1:
        return None
    forward = Router(module, name)
    forward.choices, (forward.normalizes, forward.narrows) = choices, forms.pop()
    forward.note_settings()
    return forward


def _trial(module: nn.Module, shape: Any, dtype: torch.dtype) -> tuple[int, set[tuple[bool, ...]]]:
    """Its number of choices, and the values of `normalizes` and `narrows` that give its bits."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        (torch.randn(size, generator=generator, dtype=torch.float32) / shape[1] ** 0.25).to(dtype)
        for size in ((2, 16, shape[1]), shape)
    )
    twin = shallow_copy(module)
    twin._parameters = {"weight": nn.Parameter(weight)}
    agreeing = set()
    try:
        with InvariantMode():
            found = type(module).forward(twin, x)
            logits_TX, choices = nn.functional.linear(x.flatten(0, 1), weight), found[2].shape[1]
            top_TC, chosen_TC = logits_TX.softmax(-1, dtype=torch.float32).topk(choices)
            by_form = {False: top_TC, True: top_TC / top_TC.sum(-1, keepdim=True)}
        for form in product((False, True), repeat=2):
            weights_TC = by_form[form[0]].to(logits_TX.dtype if form[1] else torch.float32)
            pairs = zip(found, (logits_TX, weights_TC, chosen_TC), strict=True)
            if type(found) is tuple and all(a.dtype == b.dtype and a.equal(b) for a, b in pairs):
                agreeing.add(form)
    except Exception:  # whatever it is, it is not such a router
        return 0, set()
    return choices, agreeing
