"""A traced call is replaced or refused as an eager one is, whatever Dynamo makes of it."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import attnpin

pytestmark = pytest.mark.slow
INVARIANT = attnpin.Policy(invariant=True)


@torch.compiler.allow_in_graph
def hidden_sum(x):
    return x.sum(-1)


@torch.compiler.allow_in_graph
def hidden_cumsum(x):
    return x.cumsum(1)


REPLACED = {
    "F.sigmoid": lambda x: F.sigmoid(x),
    "torch.sigmoid_": lambda x: torch.sigmoid_(x.clone()),
    "the builtin silu": lambda x: torch._C._nn.silu(x),
    "allow_in_graph": lambda x: hidden_sum(x),
}
EXACT = {
    "F.tanh": lambda x: F.tanh(x),
    "torch.relu_": lambda x: torch.relu_(x.clone()),
    "transposes": lambda x: x[0, 0].T.H.mT.mH,
    "other attributes": lambda x: x.data + x.real,
    "annotate": lambda x: torch.jit.annotate(torch.Tensor, x),
    "a question": lambda x: x if torch.is_tensor(x) and not torch.jit.is_scripting() else None,
}
REFUSED = {
    "hardsigmoid": lambda x: F.hardsigmoid(x),
    "hardswish": lambda x: F.hardswish(x),
    "randn_like": lambda x: torch.randn_like(x),
    "normal": lambda x: x + torch.normal(0.0, 1.0, (32,)),
    "_softmax": lambda x: torch._softmax(x, 1, False),
    "_grouped_mm": lambda x: torch._grouped_mm(x[0].bfloat16(), x[0].bfloat16().mT),
    "cumsum": lambda x: hidden_cumsum(x),
}


class Then(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.attention, self.function = attnpin.Attention(), function

    def forward(self, x):
        return self.function(self.attention(x, x, x))


@pytest.fixture
def x():
    torch.compiler.reset()
    return torch.randn(2, 50, 2, 32, generator=torch.Generator().manual_seed(0))


def compiled(part, function):
    if part == "the function":
        return attnpin.pin(Then(torch.compile(function, backend="aot_eager")), INVARIANT)
    return attnpin.compile(attnpin.pin(Then(function), INVARIANT), backend="aot_eager")


@pytest.mark.parametrize("name", [*REPLACED, *EXACT])
def test_one_graph_has_eagers_bits(x, name):
    function = (REPLACED | EXACT)[name]
    model = attnpin.pin(Then(function), INVARIANT)
    assert torch.equal(attnpin.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
    assert torch.equal(function(model.attention(x, x, x)), model(x)) == (name in EXACT)


@pytest.mark.parametrize("part", ["the model", "the function"])
@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_is_refused(x, name, part):
    with pytest.raises(attnpin.InvarianceError, match=rf"calls {name}\("):
        compiled(part, REFUSED[name])(x)


def test_a_namesake_is_not_taken_for_the_operator(x):
    def function(x):
        return torch.masked.sum(x, -1, mask=x > 0)

    assert torch.equal(
        compiled("the model", function)(x), attnpin.pin(Then(function), INVARIANT)(x)
    )


def test_a_function_that_another_compiler_takes_is_warned_of(x):
    function = torch.compile(lambda x: x * x + x, backend=lambda graph, _: graph)
    with pytest.warns(UserWarning, match="may fuse its arithmetic"):
        attnpin.pin(Then(function), INVARIANT)(x)


def test_other_code_is_traced_as_before(x):
    def backend(graph, _):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    class Passing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    targets = []
    compiled("the model", REPLACED["allow_in_graph"])(x)
    with Passing():
        torch.compile(lambda x: hidden_sum(x), backend=backend, fullgraph=True)(x)
    assert hidden_sum in targets
