"""The fused kernels: their bits and values, and what ptxas makes of them."""

import re

import pytest
import torch
from support import fused
from support.ahead_of_time import launches, ptxas_complaints, registers_and_spills
from support.bits import normal

from attnpin.kernels.triton import primitives
from attnpin.kernels.triton.launch import launch
from attnpin.kernels.triton.norms import column_sum_kernel
from attnpin.ops import devices, norms, probabilities

EXHAUSTIVE = pytest.mark.exhaustive
SAMPLE = ("added norm", "gated silu", "rotation of a part", "normalised routing", "mixing")
DTYPES = [torch.bfloat16, *(pytest.param(x, marks=EXHAUSTIVE) for x in (torch.float32, torch.half))]


@pytest.fixture(autouse=True)
def triton_primitives(monkeypatch):
    monkeypatch.setattr(devices, "primitives", lambda x: primitives)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "name",
    [name if name in SAMPLE else pytest.param(name, marks=EXHAUSTIVE) for name in fused.CASES],
)
def test_the_bits_of_the_separate_operators_and_the_values_of_float64(device, name, dtype):
    fused.check(name, dtype, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_norms_gradients_are_float64s(device, dtype):
    fused.check_norm_gradients(dtype, 19, 270, device)


def test_the_shares_of_many_programs_are_all_added(device):
    shares, out = normal(70, 20).to(device), torch.empty(20, device=device)
    launch(column_sum_kernel, 2, out.device, shares, out, 70, 20, 32, 16)
    fused.assert_near([out], [shares.cpu().double().sum(0)], torch.float32)


def test_a_rows_gradient_is_the_one_that_it_has_alone(device):
    def gradient(x, grad):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(norms.rms_norm(x, None, fused.EPS), x, grad)[0]

    x, grad = (normal(19, 70, seed=seed).to(device) for seed in range(2))
    assert torch.equal(gradient(x, grad)[17:18], gradient(x[17:18], grad[17:18]))


@pytest.mark.parametrize("width", [37, 4100])
def test_softmax_is_float64s(device, width):
    x = normal(2, width) * 5
    found = fused.results_and_gradients(lambda x: (probabilities.softmax(x),), [x.to(device)])
    exact = fused.results_and_gradients(lambda x: (x.softmax(-1),), [x.double()])
    fused.assert_near(found[0] + found[1], exact[0] + exact[1], torch.float32)


def test_ties_and_nans_are_routed_as_a_stable_sort_has_them(device):
    fused.check_ties_and_nans(device)


@pytest.mark.parametrize("tokens", [0, 700])
def test_choices_are_sorted_stably(device, tokens):
    fused.check_sorting(tokens, device)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


NARROW, ROWS, WEIGHT, HEADS = torch.bfloat16, empty(64, 2048), empty(2048), empty(2, 32, 16, 128)
Q, TABLE = HEADS.transpose(1, 2), empty(1, 32, 128)
PLACES, WEIGHTS, CHANCES = empty(8, 8, dtype=torch.long), empty(8, 8), empty(8, 128).float()
# At the sizes of a Qwen3.
CALLS = {
    "rotate": lambda: [
        primitives.rotate(Q, Q, TABLE, TABLE, 128, x, NARROW) for x in (False, True)
    ],
    "rotate a part": lambda: primitives.rotate(
        Q, Q, TABLE[..., :32], TABLE[..., :32], 32, False, NARROW
    ),
    "added_norm": lambda: primitives.added_norm(ROWS, ROWS, WEIGHT, 1e-6, 0.0, NARROW),
    "norm_gradients": lambda: [
        primitives.norm_gradients(x, x, carried, x[0], 1e-6, center, 0.0, NARROW, bias)
        for x, carried, center, bias in (
            (ROWS, ROWS, False, None),
            (HEADS.view(-1, 128), None, False, None),
            (ROWS, None, True, NARROW),
        )
    ],
    "gated": lambda: primitives.gated(ROWS, ROWS, "silu"),
    "gated_gradients": lambda: primitives.gated_gradients(ROWS, ROWS, ROWS, "silu"),
    "softmax": lambda: primitives.softmax(CHANCES),
    "route": lambda: [primitives.route(CHANCES, choices, True, NARROW) for choices in (1, 8)],
    "route_gradient": lambda: primitives.route_gradient(CHANCES, PLACES, WEIGHTS, True, NARROW),
    "sort_choices": lambda: [primitives.sort_choices(x, 128) for x in (PLACES, PLACES[:1, :1])],
    "combine_choices": lambda: [
        primitives.combine_choices(ROWS, PLACES, WEIGHTS, NARROW),
        primitives.combine_choices(ROWS[:8], PLACES[:, :1], None, NARROW),
    ],
    "spread_choices": lambda: [
        primitives.spread_choices(ROWS[:8], PLACES, WEIGHTS, ROWS, NARROW),
        primitives.spread_choices(ROWS[:8], PLACES[:, :1], None, None, NARROW),
    ],
}
# A fused multiply-add in these would skip a rounding that the separate operators make.
WITHOUT_FMA = ("rotary_kernel", "combine_kernel")


@pytest.mark.parametrize("arch", [90, *(pytest.param(x, marks=EXHAUSTIVE) for x in (80, 100))])
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.slow if x == "rotate" else EXHAUSTIVE) for x in CALLS],
)
def test_machine_code(name, arch):
    with launches(arch) as seen:
        CALLS[name]()
    assert seen
    for kernel in (each.compile() for each in seen):
        assert (ptxas_complaints(kernel), registers_and_spills(kernel)[1]) == ([], 0), kernel.name
        assert not re.search(r"\b(atom|red)\.global", kernel.asm["ptx"])
        if kernel.name in WITHOUT_FMA:
            # Ampere spells a bfloat16 product or sum as one, with -0 or 1 for the third operand.
            assert not re.search(r"\bfma\.rn\.f32" if arch < 90 else r"\bfma\.", kernel.asm["ptx"])
