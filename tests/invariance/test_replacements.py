"""Each stand-in computes what torch's operator does, a row at a time."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from attnpin.invariance import operators
from attnpin.invariance.mode import InvariantMode
from attnpin.ops import opaque

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT = torch.nn.Parameter(torch.randn(37, 37, generator=GENERATOR) / 6)
STACK = torch.nn.Parameter(torch.randn(2, 37, 5, generator=GENERATOR) / 6)
VECTOR = torch.randn(37, generator=GENERATOR)
FILTERS = torch.nn.Parameter(torch.randn(4, 1, 3, 3, generator=GENERATOR))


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
    "1-norm": lambda x: x.norm(1, -1) + torch.linalg.norm(x, dim=-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "einsum": lambda x: x @ torch.einsum("eab,ecb->eac", STACK, STACK)[0],
    "patches": lambda x: functional.conv2d(x[:, :36].view(-1, 1, 6, 6), FILTERS, stride=3),
    "pooling": lambda x: functional.avg_pool2d(x[:, :36].view(-1, 1, 6, 6), 2),
    "polar": lambda x: torch.view_as_real(torch.polar(x.float().abs() + 1, x.float())),
    "dropout": lambda x: functional.dropout(x, 0.5, training=False),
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


WITHOUT_TIES = [name for name in FUNCTIONS if name != "topk"]  # torch orders them as it likes


def rows(dtype=torch.float32):
    return torch.randn(11, 37, generator=torch.Generator().manual_seed(1)).to(dtype)


def watched(function):
    def run(x):
        with InvariantMode():
            return function(x)

    return run


def value_and_gradient(function, x=None):
    x = (rows() if x is None else x).clone().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y, x, y.detach().cos())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradient_are_torchs(name):
    expected = value_and_gradient(FUNCTIONS[name])
    found = value_and_gradient(watched(FUNCTIONS[name]))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", WITHOUT_TIES)
def test_at_zero_too(name):
    zeros = torch.zeros(3, 37)
    expected = value_and_gradient(FUNCTIONS[name], zeros)
    found = value_and_gradient(watched(FUNCTIONS[name]), zeros)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", WITHOUT_TIES)
def test_under_autocast_the_dtypes_are_torchs_and_the_error_is_no_larger(name, dtype):
    function, x = FUNCTIONS[name], rows(torch.bfloat16)
    exact = value_and_gradient(function, x.float())[0]
    with torch.autocast("cpu", torch.bfloat16):
        expected, (slope,) = value_and_gradient(function, x.to(dtype))
        found, (found_slope,) = value_and_gradient(watched(function), x.to(dtype))
    assert (found.dtype, found_slope.dtype) == (expected.dtype, slope.dtype)
    assert (found - exact).abs().max() <= 2 * (expected - exact).abs().max() + 1e-4


def test_every_replacement_is_tried_here(monkeypatch):
    reached = set()

    def noting(rule):
        return lambda *args, **kwargs: reached.add(rule) or rule(*args, **kwargs)

    rules = {name: x for name, x in operators.RULES.items() if not isinstance(x, partial)}
    for name, rule in rules.items():
        monkeypatch.setitem(operators.RULES, name, noting(rule))
    for function in FUNCTIONS.values():
        watched(function)(rows(torch.float32))
    missed = {rule.__name__ for rule in set(rules.values()) - reached}
    # One only refuses. The rest are needed when compiling, which the test of tracing covers.
    assert missed <= {"own_attention", "subtract_from", "quotient", "quotient_of", "multiply"}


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
