"""The fused operators on the CPU core."""

import pytest
import torch
from support import fused
from support.bits import assert_all_same, at_thread_counts, normal
from support.fused import CASES, EPS, inputs_of, results_and_gradients, same_bits

from attnpin.ops import norms, routing

OPS = torch.ops.attnpin
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)


@each_dtype
@pytest.mark.parametrize("name", CASES)
def test_the_bits_of_the_separate_operators_and_the_values_of_float64(name, dtype):
    fused.check(name, dtype)


@pytest.mark.parametrize("name", ["added norm", "gated silu", "rotation"])
def test_rounding_only_at_the_end_would_give_other_bits(name):
    case = CASES[name]
    inputs = inputs_of(case, torch.bfloat16)
    once = [y.bfloat16() for y in case.fused(*(x.float() for x in inputs))]
    assert not same_bits(once, case.fused(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_no_instruction_set_changes_a_bit(name, dtype, on_each_instruction_set):
    def compute():
        results, gradients = results_and_gradients(CASES[name].fused, inputs_of(CASES[name], dtype))
        return [x.float() for x in results + gradients]

    assert_all_same(on_each_instruction_set(compute))


@each_dtype
def test_a_norms_gradients_are_float64s(dtype):
    fused.check_norm_gradients(dtype, 530, 300)


@each_dtype
def test_they_are_the_same_on_any_threads_and_when_they_are_differentiable(dtype):
    x, weight = (normal(*shape, dtype=dtype).requires_grad_() for shape in ((530, 300), (300,)))
    bias = normal(300, seed=1).requires_grad_()

    def compute(**keywords):
        out = norms.layer_norm(x, weight, bias, EPS)
        return torch.autograd.grad(out, (x, weight, bias), x.detach().flip(0), **keywords)

    assert_all_same({**at_thread_counts(compute, (1, 3)), "graph": compute(create_graph=True)})


def test_a_norm_has_a_second_derivative():
    def second(norm, x):
        x = x.detach().requires_grad_()
        (first,) = torch.autograd.grad(norm(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0].double()

    x = normal(3, 20)
    found = second(lambda x: norms.rms_norm(x, None, EPS), x)
    exact = second(lambda x: torch.rms_norm(x, (20,), eps=EPS), x.double())
    torch.testing.assert_close(found, exact, atol=1e-5, rtol=1e-4)


def test_ties_and_nans_are_routed_as_a_stable_sort_has_them():
    fused.check_ties_and_nans()


@pytest.mark.parametrize("tokens", [0, 700])
def test_choices_are_sorted_stably(tokens):
    fused.check_sorting(tokens)


@pytest.mark.parametrize("name", ["added norm", "gated silu", "routing"])
def test_no_rows(name):
    inputs = [x[:0] if x.ndim > 1 else x for x in inputs_of(CASES[name], torch.float32)]
    results, gradients = results_and_gradients(CASES[name].fused, inputs)
    assert not any(len(y) for y in results)
    assert [x.shape for x in gradients] == [x.shape for x in inputs]
    assert not any(x.any() for x in gradients)


def leaf(*shape):
    return normal(*shape).requires_grad_()


PLACES, WIDE, TABLE = torch.tensor([[3, 0], [1, 2]]), torch.float32, normal(1, 3, 8)
ARGUMENTS = {
    "added_norm": (leaf(3, 8), leaf(3, 8), leaf(8), EPS, 0.0, WIDE),
    "gated": (leaf(3, 8), leaf(3, 8), "silu"),
    "rotate": (leaf(2, 4, 3, 8), leaf(2, 2, 3, 8), TABLE, TABLE, 8, False, WIDE),
    "softmax": (leaf(3, 8),),
    "route": (leaf(3, 8), 2, True, WIDE),
    "sort_choices": (PLACES, 3),
    "spread_choices": (leaf(2, 8), PLACES, None, None, WIDE),
    "combine_choices": (leaf(4, 8), PLACES, leaf(2, 2), WIDE),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ARGUMENTS)
def test_opcheck(name):
    report = torch.library.opcheck(getattr(OPS, name).default, ARGUMENTS[name])
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "position", "value"),
    [
        ("added_norm", 1, normal(2, 8)),
        ("added_norm", 2, normal(7)),
        ("gated", 1, normal(3, 7)),
        ("rotate", 1, normal(2, 2, 4, 8)),
        ("rotate", 3, normal(1, 2, 8)),
        ("rotate", 4, 16),
        ("route", 1, 9),
        ("sort_choices", 0, PLACES.float()),
        ("spread_choices", 1, PLACES + 1),
        ("combine_choices", 0, normal(3, 8)),
        ("combine_choices", 1, PLACES - 1),
        ("combine_choices", 2, normal(2, 1)),
    ],
)
def test_tensors_that_do_not_fit_are_refused(name, position, value):
    arguments = list(ARGUMENTS[name])
    arguments[position] = value
    with pytest.raises(ValueError, match=r"\w"):
        getattr(OPS, name)(*arguments)


def test_more_choices_than_experts_are_refused():
    with pytest.raises(ValueError, match="can't choose 9 of 8 experts"):
        routing.route(normal(3, 8), 9, False, WIDE)
