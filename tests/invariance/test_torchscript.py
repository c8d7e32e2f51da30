"""TorchScript runs out of a pin's sight, so it is refused wherever that would matter."""

from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from support.models import INVARIANT, tiny
from torch import nn

import attnpin
from attnpin.distributed.pins import policy_of

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
if not hasattr(torch.jit, "script"):
    pytest.skip("this torch can't make TorchScript", allow_module_level=True)


@torch.jit.script
def gate(x):
    return x.sigmoid()


@torch.jit.script
def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


helpers = ModuleType("helpers")
helpers.fused_gate = gate


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return gate(x)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(F.scaled_dot_product_attention(x, x, x))

    def never_called(self, x):
        return gate(x)


class ByMethod(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return self.helper(x)

    def helper(self, x):
        return [gate(row) for row in x]


def closing_over(function):
    return lambda x: function(x)


CALLERS = {
    "an attribute": lambda: Block(gate),
    "a global": lambda: Block(lambda x: gate(x)),
    "a Python module's": lambda: Block(lambda x: helpers.fused_gate(x)),
    "a closure": lambda: Block(closing_over(gate)),
    "an autograd Function": lambda: Block(lambda x: Fused.apply(x)),
    "its bound apply": lambda: Block(Fused.apply),
    "a method": lambda: Block(ByMethod()),
    "a scripted module": lambda: Block(torch.jit.script(nn.Sigmoid())),
    "a traced module": lambda: Block(torch.jit.trace(nn.Sigmoid(), torch.ones(1))),
}


@pytest.mark.parametrize("name", CALLERS)
def test_an_invariant_pin_refuses_it_and_changes_nothing(name):
    model = CALLERS[name]()
    with pytest.raises(attnpin.InvarianceError, match=r"TorchScript.*PYTORCH_JIT=0"):
        attnpin.pin(model, INVARIANT)
    assert policy_of(model) is None


def test_a_script_that_no_pass_calls_is_left_alone():
    assert policy_of(attnpin.pin(Block(torch.sigmoid), INVARIANT)).invariant


def test_a_script_added_later_is_refused_at_the_next_pass():
    model = attnpin.pin(tiny(), INVARIANT)
    model.model.layers[0].mlp.act_fn = torch.jit.script(nn.SiLU())
    with pytest.raises(attnpin.InvarianceError, match=r"mlp\.act_fn .* is TorchScript"):
        model(torch.tensor([[1, 2]]))


@pytest.mark.parametrize("name", ["a global", "a scripted module"])
def test_a_backend_pin_refuses_only_scripts_that_attend(name):
    with attnpin.record() as calls:
        attnpin.pin(CALLERS[name](), "reference")(torch.randn(1, 2, 3, 8))
    assert [call.backend for call in calls] == ["reference"]
    with pytest.raises(attnpin.BackendError, match="TorchScript function attend"):
        attnpin.pin(Block(attend), "reference")
