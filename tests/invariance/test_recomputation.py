"""Checkpointing a plain function inside a pinned module changes no bit, of gradients either."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import attnpin

INVARIANT = attnpin.Policy(invariant=True)
X, WEIGHT = (
    torch.randn(s, generator=torch.Generator().manual_seed(0)) for s in ((2, 50, 2, 32), (32, 32))
)
TARGETS = torch.arange(200) % 32
FUNCTIONS = {
    "sigmoid": lambda x: x.sigmoid(),
    "linear and silu": lambda x: F.silu(F.linear(x, WEIGHT)),
    "softmax": lambda x: x.softmax(-1),
    "sdpa": lambda x: F.scaled_dot_product_attention(x, x, x),
    "attention": lambda x: attnpin.attention(x, x, x),
    "each token's loss": lambda x: F.cross_entropy(x.view(200, 32), TARGETS, reduction="none"),
}
usual, reentrant = (partial(checkpoint, use_reentrant=kind) for kind in (False, True))
CHECKPOINTS = {
    "usual": usual,
    "reentrant": reentrant,
    "nested": lambda f, x: usual(lambda y: usual(f, y), x),
    "reentrant round usual": lambda f, x: reentrant(lambda y: usual(f, y), x),
    "sequential": lambda f, x: checkpoint_sequential(
        [f, torch.neg], 2, x, use_reentrant=False
    ).neg(),
}


class Block(nn.Module):
    def __init__(self, function, calling=lambda function, x: function(x)):
        super().__init__()
        self.function, self.calling = function, calling

    def forward(self, x):
        return self.calling(self.function, F.scaled_dot_product_attention(x, x, x))


def results(model):
    x = X.clone().requires_grad_()
    out = model(x)
    out.backward(out.detach().cos())
    return torch.cat([out.flatten(), x.grad.flatten()])


@pytest.mark.parametrize("policy", [INVARIANT, "reference"], ids=["invariant", "backend"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_keep_their_bits(name, kind, policy):
    plain, checkpointed = Block(FUNCTIONS[name]), Block(FUNCTIONS[name], CHECKPOINTS[kind])
    stock = results(plain)
    found = results(attnpin.pin(checkpointed, policy))
    assert torch.equal(found, results(attnpin.pin(plain, policy)))
    assert not torch.equal(found, stock)
    torch.testing.assert_close(found, stock, atol=1e-3, rtol=1e-3)


def test_code_round_a_pinned_module_is_recomputed_outside_the_pin():
    model = attnpin.pin(Block(FUNCTIONS["sigmoid"]), INVARIANT)

    def outer(x):
        return model(x.sigmoid()).cumsum(1).sigmoid()

    assert torch.equal(results(partial(usual, outer)), results(outer))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sigmoid", "sdpa", "attention"])
@pytest.mark.parametrize("part", ["the model", "the function"])
def test_compiled(name, part):
    torch.compiler.reset()
    function, options = FUNCTIONS[name], {"backend": "aot_eager", "fullgraph": True}
    if part == "the model":
        model = attnpin.compile(attnpin.pin(Block(function, usual), INVARIANT), **options)
    else:
        model = attnpin.pin(Block(torch.compile(function, **options), usual), INVARIANT)
    assert torch.equal(results(model), results(attnpin.pin(Block(function), INVARIANT)))


@pytest.mark.slow
@pytest.mark.parametrize("policy", [INVARIANT, "reference"], ids=["invariant", "backend"])
@pytest.mark.parametrize("kind", ["usual", "reentrant"])
def test_a_function_that_was_compiled_before_any_checkpoint(kind, policy):
    torch.compiler.reset()
    function = torch.compile(lambda x: FUNCTIONS["sdpa"](x).sigmoid(), backend="aot_eager")
    expected = results(attnpin.pin(Block(function), policy))
    model = attnpin.pin(Block(function, CHECKPOINTS[kind]), policy)
    assert all(torch.equal(results(model), expected) for _ in range(2))
    assert not torch.equal(results(Block(function)), expected)


@pytest.mark.slow
def test_a_compiled_checkpoint_hides_nothing_from_the_guard():
    model = attnpin.pin(Block(lambda x: x.cumsum(1), usual), INVARIANT)
    with pytest.raises(attnpin.InvarianceError, match="calls cumsum"):
        results(attnpin.compile(model, backend="aot_eager"))
