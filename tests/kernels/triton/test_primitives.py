"""The primitives against float64, and each row's bits against those that it has alone."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from support.guarantee import same_bits
from torch.nn import functional

from attnpin.kernels.triton import primitives

each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)
ACTIVATIONS = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "softplus": functional.softplus,
}


@pytest.fixture
def normal(device):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(device, dtype)

    return draw


def assert_rounded(found, exact, dtype):
    """One rounding to `dtype`, after float32 arithmetic at the results' scale."""
    assert found.dtype == dtype
    assert found.is_contiguous()
    scale = float(exact.abs().max()) if exact.numel() else 0.0
    relative = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(found.double(), exact, rtol=relative, atol=2e-6 * max(scale, 1.0))


def misaligned(x):
    return torch.stack([x, x], -1)[..., 1]


@each_dtype
@pytest.mark.parametrize("shape", [(70, 37, 150), (1, 1, 1), (2, 32, 128), (0, 4, 4), (3, 4, 0)])
def test_linear(normal, dtype, shape):
    M, N, K = shape
    x, weight, bias = (normal(*size, dtype=dtype) for size in ((1, M, K), (N, K), (N,)))
    exact = functional.linear(x.double(), weight.double(), bias.double())
    assert_rounded(primitives.linear(x, weight, bias), exact, dtype)


def test_float32_products_are_not_tf32(device):
    one, odd = torch.ones(1, 1, device=device), torch.full((1, 1), 2049.0, device=device)
    assert primitives.linear(one, odd, None).item() == 2049.0


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_every_form_of_product_gives_the_same_bits(normal, dtype, capability):
    x, weight = normal(70, 150, dtype=dtype), normal(40, 150, dtype=dtype)
    expected = primitives.linear(x, weight, None)
    assert same_bits(primitives.linear(x[66], weight, None), expected[66])
    assert same_bits(primitives.linear(misaligned(x), misaligned(weight), None), expected)
    both = torch.stack([weight.T, weight.T])
    assert same_bits(primitives.batched_matmul(x.view(2, 35, 150), both).flatten(0, 1), expected)
    ends = torch.tensor([3, 70], device=x.device)
    assert same_bits(primitives.grouped_matmul(x, both, ends), expected)


def test_more_row_tiles_than_one_band(normal):
    a, b = normal(2, 150, 5), normal(2, 5, 40)
    assert_rounded(primitives.batched_matmul(a, b), a.double() @ b.double(), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_grouped_products(normal, dtype):
    bounds = [0, 0, 70, 71, 71, 140]
    a, b, other = (normal(*size, dtype=dtype) for size in ((145, 20), (5, 20, 35), (145, 35)))
    a[140:] = torch.nan
    ends = torch.tensor(bounds[1:], dtype=torch.int32, device=a.device)
    groups = [slice(*pair) for pair in pairwise(bounds)]
    exact = [a[rows].double() @ b[x].double() for x, rows in enumerate(groups)]
    exact = functional.pad(torch.cat(exact), (0, 0, 0, 5))
    assert_rounded(primitives.grouped_matmul(a, b, ends), exact, dtype)
    exact = torch.stack([a[rows].double().T @ other[rows].double() for rows in groups])
    assert_rounded(primitives.grouped_outer(a, other, ends), exact, dtype)


@pytest.mark.parametrize("width", [0, 1, 77, 9000])
def test_row_sum(normal, width):
    x = normal(3, width, dtype=torch.bfloat16)
    found = primitives.row_sum(x)
    assert_rounded(found, x.double().sum(1), torch.float32)
    assert same_bits(primitives.row_sum(misaligned(x[2:])), found[2:])


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(
    ("width", "dtype"), [(1, torch.float32), (77, torch.bfloat16), (5000, torch.float32)], ids=str
)
def test_norm(normal, width, dtype, center):
    x, weight, bias = normal(2, 2, width, dtype=torch.float16) + 3, normal(width), normal(width)
    exact = (functional.layer_norm if center else functional.rms_norm)(
        x.double(), [width], eps=1e-3
    )
    assert_rounded(primitives.norm(x, None, None, 1e-3, center, 0.0, dtype), exact, dtype)
    found = primitives.norm(x, weight, bias, 1e-3, center, 1.0, dtype)
    assert_rounded(found, exact * (weight.double() + 1) + bias, dtype)
    alone = primitives.norm(misaligned(x[1, 1]), weight, bias, 1e-3, center, 1.0, dtype)
    assert same_bits(alone, found[1, 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activation(normal, kind, dtype):
    x, grad = 3 * normal(2, 600, dtype=dtype), normal(2, 600, dtype=dtype)
    wide = x.double().requires_grad_()
    exact = ACTIVATIONS[kind](wide)
    found = primitives.activation(x, kind)
    assert_rounded(found, exact.detach(), dtype)
    assert same_bits(primitives.activation(x.T[-3:], kind), found.T[-3:])
    (exact_gradient,) = torch.autograd.grad(exact, wide, grad.double())
    assert_rounded(primitives.activation_gradient(x, grad, kind), exact_gradient, dtype)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_do_not_overflow(device, kind):
    x = torch.tensor([-1e30, -200.0, 200.0, 1e30], device=device)
    ones = torch.ones_like(x)
    expected = (x > 0).float() if kind == "sigmoid" else x.relu()
    slope = torch.zeros_like(x) if kind == "sigmoid" else (x > 0).float()
    torch.testing.assert_close(primitives.activation(x, kind), expected)
    torch.testing.assert_close(primitives.activation_gradient(x, ones, kind), slope)


@pytest.mark.parametrize(
    ("width", "dtype"), [(101, torch.bfloat16), (9000, torch.float32)], ids=str
)
def test_logprobs(normal, width, dtype):
    logits, grad = 4 * normal(3, width, dtype=dtype), normal(3)
    logits[2] += 5000  # which would swallow the digits of a log-sum-exp
    logits[1, : width // 2] = -torch.inf
    tokens = torch.tensor([0, width - 1, 7], device=logits.device)
    wide = logits.double().requires_grad_()
    exact = (wide / 0.7).log_softmax(1).gather(1, tokens[:, None])[:, 0]
    found, statistics = primitives.logprobs(logits, tokens, 0.7)
    assert_rounded(found, exact.detach(), torch.float32)
    assert same_bits(primitives.logprobs(misaligned(logits[2:]), tokens[2:], 0.7)[0], found[2:])
    (exact_gradient,) = torch.autograd.grad(exact, wide, grad.double())
    gradient = primitives.logprobs_gradient(logits, tokens, 0.7, statistics, grad)
    assert_rounded(gradient, exact_gradient, dtype)


def test_a_temperature_for_each_row_gives_the_bits_of_that_number(normal):
    logits, grad = normal(2, 50, dtype=torch.bfloat16), normal(2, dtype=torch.float32)
    tokens = torch.tensor([3, 40], device=logits.device)

    def run(temperature):
        found, statistics = primitives.logprobs(logits, tokens, temperature)
        return found, primitives.logprobs_gradient(logits, tokens, temperature, statistics, grad)

    together = run(grad.new_tensor([0.7, 1.3]))
    for row, temperature in enumerate((0.7, 1.3)):
        for mixed, alone in zip(together, run(temperature), strict=True):
            assert same_bits(mixed[row], alone[row])
            assert not same_bits(mixed[1 - row], alone[1 - row])
