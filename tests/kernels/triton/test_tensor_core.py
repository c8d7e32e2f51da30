"""The interpreter's `dot` against the rule that it models, and against a GPU where there is one."""

import math
import os
from fractions import Fraction

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import tensor_core
from support.tensor_core import AMPERE, HOPPER

from attnpin.kernels.triton import launch
from attnpin.kernels.triton.arithmetic import dot

RECORDED = os.environ.get("ATTNPIN_TEST_H100_PRODUCTS")


def one_sum(a, b, total, core):
    a_K, b_K = (np.pad(np.array(x, np.float32), (0, -len(x) % 16)) for x in (a, b))
    return tensor_core.dot(a_K[None], b_K[:, None], np.full((1, 1), total), "bf16", core).item()


@pytest.mark.parametrize(
    ("a", "b", "total", "on_hopper", "on_ampere"),
    [
        pytest.param([1.5], [2**-24], 1, 1, 1, id="the sum is cut"),
        pytest.param([-1.5], [2**-24], -1, -1, -1, id="toward zero"),
        pytest.param([1] * 4, [2**-25] * 4, 1, 1 + 2**-23, 1, id="Hopper keeps one more bit"),
        pytest.param([1] * 8, [2**-26] * 8, 1, 1, 1, id="each term is cut"),
        pytest.param([1.5, -1], [1.5, 2**-25], -1.75, 0.5 - 2**-25, 0.5, id="not normalised"),
        pytest.param([0, 1], [2**40, 2**-9], 0, 2**-9, 2**-9, id="zero has no exponent"),
        pytest.param([1] * 9, [2**-24, *[0] * 7, 2**-24], 1, 1 + 2**-23, 1, id="blocks of 8"),
        pytest.param([1] * 17, [2**-24, *[0] * 15, 2**-24], 1, 1, 1, id="blocks of 16"),
        pytest.param([2**100], [2**100], 0, math.inf, math.inf, id="overflow"),
    ],
)
def test_sums_worked_by_hand(a, b, total, on_hopper, on_ampere):
    assert one_sum(a, b, total, HOPPER) == on_hopper
    assert one_sum(a, b, total, AMPERE) == on_ampere


def test_nan_and_infinity_spread():
    assert math.isnan(one_sum([0, 1], [math.inf, 1], 0, HOPPER))
    assert math.isnan(one_sum([1, 1], [math.inf, -math.inf], 0, HOPPER))
    assert one_sum([1], [1], -math.inf, HOPPER) == -math.inf


def in_fractions(a_K, b_K, total, core, dtype):
    def exponent(x, dtype=dtype):
        return math.frexp(max(abs(x), torch.finfo(dtype).tiny))[1] - 1

    def cut(x, exponent):
        return math.trunc(Fraction(x) / Fraction(2) ** exponent) * Fraction(2) ** exponent

    for block in torch.stack([a_K, b_K], 1).split(core.block):
        terms = [(a * b, exponent(a) + exponent(b)) for a, b in block.tolist()]
        terms.append((total, exponent(total, torch.float32)))
        top = max((power for value, power in terms if value), default=0)
        exact = sum(cut(value, top - core.kept_bits) for value, _ in terms)
        total = float(cut(exact, exponent(exact, torch.float32) - 23))
    return total


@triton.jit
def dot_kernel(a, b, total, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(total + at, dot(tl.load(a + at), tl.load(b + at), tl.load(total + at)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=str)
def test_a_kernel_follows_the_rule(device, dtype, capability):
    generator = torch.Generator().manual_seed(0)
    scales = 2.0 ** torch.randint(-6, 3, (3, 64, 64), generator=generator)
    a, b, total = torch.randn(3, 64, 64, generator=generator) * scales
    a, b, found = a.to(dtype), b.to(dtype), total.to(device, copy=True)
    launch.launch(dot_kernel, 1, found.device, a.to(device), b.to(device), found, 64)
    core = tensor_core.of_capability(launch.capability(found.device))
    expected = [in_fractions(a[n], b[:, n], total[n, n].item(), core, dtype) for n in range(64)]
    assert found.diagonal().tolist() == expected
    nearest = (total + a.double() @ b.double()).float()
    assert nearest.diagonal().tolist() != expected
    torch.testing.assert_close(found.cpu(), nearest, rtol=0, atol=1e-4)


@pytest.mark.skipif(not RECORDED, reason="set ATTNPIN_TEST_H100_PRODUCTS to an .npz of a, b, c, d")
def test_bfloat16_sums_recorded_on_an_h100():
    with np.load(RECORDED) as recorded:
        a, b, c, d = (recorded[name] for name in "abcd")
    assert [one_sum(*terms, HOPPER) for terms in zip(a, b, c, strict=True)] == d.tolist()
