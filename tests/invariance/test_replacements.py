"""Each stand-in computes what torch's operator does, a row at a time."""

import pytest
import torch
from torch.nn import functional

from attnpin.invariance.mode import InvariantMode
from attnpin.ops import opaque

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT = torch.nn.Parameter(torch.randn(37, 37, generator=GENERATOR) / 6)
STACK = torch.nn.Parameter(torch.randn(2, 37, 5, generator=GENERATOR) / 6)
VECTOR = torch.randn(37, generator=GENERATOR)


def divided_in_place(x):
    y = x.abs() + 1
    y /= y.sum(-1, keepdim=True)
    return y


FUNCTIONS = {
    "linear": lambda x: functional.linear(x, WEIGHT, VECTOR),
    "matmul": lambda x: x @ WEIGHT,
    "mm": lambda x: torch.mm(x, WEIGHT.T),
    "stack of weights": lambda x: torch.bmm(x.expand(2, -1, -1), STACK)[1],
    "outer product": lambda x: (x[:, :, None] @ x[:, None, :3]).flatten(1),
    "addmm": lambda x: torch.addmm(VECTOR, x, WEIGHT),
    "scaled addmm": lambda x: torch.addmm(x, x, WEIGHT, beta=0.5, alpha=3),
    "layer_norm": lambda x: functional.layer_norm(x, (37,), VECTOR, VECTOR),
    "rms_norm": lambda x: functional.rms_norm(x, (37,), VECTOR),
    "sum": lambda x: x.sum(dim=1),
    "mean": lambda x: torch.mean(x, (-1,), True),
    "norm": lambda x: x.norm(dim=-1, keepdim=True) + torch.linalg.vector_norm(x, 2, 1, True),
    "softmax": lambda x: functional.softmax(x, dim=-1, dtype=torch.float32),
    "log_softmax": lambda x: x.log_softmax(1),
    "topk": lambda x: x.topk(3).values + x.topk(3, dim=1, largest=False)[1],
    "extremes": lambda x: x.max(-1).values + x.amax(1) + torch.min(x, -x).min(dim=1)[0],
    "silu": lambda x: functional.silu(x * 1, inplace=True),
    "gelu": lambda x: functional.gelu(x) + functional.gelu(x, approximate="tanh"),
    "sigmoid": lambda x: x.sigmoid() + functional.softplus(x),
    "powers": lambda x: x**3 + x.square() + sum((x.abs() + 1) ** p for p in (0.5, -0.5, -1, 1)),
    "rsqrt": lambda x: (x.abs() + 1).rsqrt(),
    "alpha": lambda x: torch.add(x, x, alpha=0.3) + x.sub(VECTOR, alpha=2),
    "scalars": lambda x: (1.7 - x) * 0.3 + 2 / (x.abs() + 0.1) - 0.7 + x / 3,
    "in place": divided_in_place,
    "transcendental": lambda x: sum(getattr(x.abs() + 1, name)() for name in opaque.UNARY),
}


def rows(dtype=torch.float32):
    return torch.randn(11, 37, generator=torch.Generator().manual_seed(1)).to(dtype)


def watched(function):
    def run(x):
        with InvariantMode():
            return function(x)

    return run


def value_and_gradient(function):
    x = rows().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y, x, y.detach().cos())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradient_are_torchs(name):
    expected = value_and_gradient(FUNCTIONS[name])
    found = value_and_gradient(watched(FUNCTIONS[name]))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_row_has_the_same_bits_alone(name):
    function, x = watched(FUNCTIONS[name]), rows()
    assert torch.equal(torch.cat([function(row) for row in x.split(1)]), function(x))


@pytest.mark.slow
def test_tracing_keeps_bits_and_gradients():
    def everything(x):
        return torch.cat([function(x).flatten() for function in FUNCTIONS.values()])

    expected = value_and_gradient(watched(everything))
    compiled = torch.compile(watched(everything), backend="aot_eager", fullgraph=True)
    found = value_and_gradient(compiled)
    assert torch.equal(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], atol=1e-4, rtol=1e-4)


def test_opaque_operators_pass_opcheck():
    x = rows().requires_grad_()
    torch.library.opcheck(torch.ops.attnpin.elementwise, (rows().T.requires_grad_(), "tanh", None))
    torch.library.opcheck(torch.ops.attnpin.elementwise, (x, "div", 3.0))
    torch.library.opcheck(torch.ops.attnpin.divide, (x, rows()[:, :1].exp().requires_grad_()))
