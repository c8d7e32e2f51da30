"""The public operators that have torch's signatures."""

from functools import partial

import pytest
import torch
from support.bits import assert_all_same, at_thread_counts, normal, with_gradients
from support.operators import assert_near_float64
from torch.nn import functional

import attnpin
from attnpin import ops

X = normal(6, 5, 40)
# Each takes a library of operators, then tensors.
CALLS = {
    "linear": (lambda f, x, w, b: f.linear(x, weight=w, bias=b), normal(7, 40), normal(7)),
    "linear by a vector": (lambda f, x, w: f.linear(input=x, weight=w), normal(40)),
    "rms_norm": (lambda f, x, w: f.rms_norm(x, [40], w), normal(40)),
    "rms_norm of matrices": (lambda f, x: f.rms_norm(x, x.shape[1:], eps=0.1),),
    "layer_norm": (lambda f, x, w, b: f.layer_norm(x, (5, 40), w, b), X[0], X[1]),
    "silu": (lambda f, x: f.silu(x),),
    "silu in place": (lambda f, x: (f.silu(y := x.clone(), inplace=True), y)[1],),
    "sigmoid": (lambda f, x: f.sigmoid(x),),
    "gelu": (lambda f, x: f.gelu(x) + f.gelu(x * 2, approximate="tanh"),),
    "softplus": (lambda f, x: f.softplus(x * 16),),
    "sharp softplus": (lambda f, x: f.softplus(x, beta=3, threshold=2),),
    "softmax": (lambda f, x: f.softmax(x, dim=-1),),
    "softmax in the middle": (lambda f, x: f.softmax(x, 1),),
    "log_softmax": (lambda f, x: f.log_softmax(x, dim=2),),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_is_torchs_and_invariant(name):
    call, *weights = CALLS[name]
    assert_near_float64(partial(call, ops), partial(call, functional), X, *weights)
    assert torch.equal(call(ops, X[2:3], *weights), call(ops, X, *weights)[2:3])
    compute = partial(with_gradients, partial(call, ops), X, *weights)
    assert_all_same(at_thread_counts(compute, (1, 3)))


def test_products():
    b, offs = normal(2, 40, 3), torch.tensor([2, 5], dtype=torch.int32)
    assert_near_float64(ops.matmul, torch.matmul, X[:2], b)
    expected = torch.cat([ops.matmul(X[0, :2], b[0]), ops.matmul(X[0, 2:], b[1])])
    assert torch.equal(ops.grouped_matmul(X[0], b, offs=offs), expected)


def test_softmax_converts_first_and_takes_a_scalar():
    narrow = X.bfloat16()
    assert torch.equal(ops.softmax(narrow, -1, torch.float32), ops.softmax(narrow.float(), -1))
    assert ops.softmax(narrow, -1).dtype == torch.bfloat16
    assert ops.softmax(torch.tensor(3.0), 0).tolist() == 1.0


@pytest.mark.slow
def test_all_compile_as_one_graph():
    def everything(x):
        return [call(ops, x, *weights) for call, *weights in CALLS.values()]

    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    assert_all_same({"eager": everything(X), "compiled": compiled(X)})


@pytest.mark.parametrize(
    "call",
    [
        lambda x: attnpin.attention(*[x[..., None, None].expand(-1, 0, 1, 8)] * 3, policy="native"),
        lambda x: ops.rms_norm(x, (0,), torch.ones(0, requires_grad=True)),
        lambda x: ops.layer_norm(x, (0,), None, torch.ones(0, requires_grad=True)),
        lambda x: ops.linear(x, torch.ones(0, 0, requires_grad=True), x[0]),
        lambda x: ops.matmul(x[..., None], x[:, None]),
        lambda x: ops.grouped_matmul(x, torch.ones(1, 0, 0), offs=torch.tensor([10**12])),
        lambda x: ops.softmax(x, -1),
        lambda x: ops.log_softmax(x, -1),
        ops.silu,
    ],
)
def test_countless_empty_rows_return_at_once(call):
    x = torch.empty(10**12, 0, requires_grad=True)
    out = call(x)
    assert out.shape[:2] == x.shape
    assert torch.autograd.grad(out, x, out)[0].shape == x.shape


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.silu([1.0]), TypeError, "is a list"),
        (lambda: ops.silu(X.double()), TypeError, "float64"),
        (lambda: ops.gelu(X, "fast"), ValueError, "'none' or 'tanh'"),
        (lambda: ops.matmul(X, torch.tensor(2.0)), ValueError, "other is a scalar"),
        (lambda: ops.rms_norm(X, X[0, 0]), TypeError, "normalized_shape is a Tensor"),
        (lambda: ops.rms_norm(X, (5,)), ValueError, "its last sizes"),
        (lambda: ops.layer_norm(X, (5, 40), X[0].t()), ValueError, r"weight is \(40, 5\)"),
        (lambda: ops.softmax(X, -1, torch.float64), TypeError, "float64"),
        (lambda: ops.grouped_matmul(X[0], X.mT, offs=X[:, 0, 0]), TypeError, "offs is"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
