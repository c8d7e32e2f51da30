"""Norms, sums, activations and logprobs."""

from functools import partial

import pytest
import torch
from support.bits import assert_all_same, at_thread_counts, normal, with_gradients
from support.cases import DTYPES
from support.operators import assert_near_float64
from torch.nn import functional

import attnpin
from attnpin.ops.activations import activation
from attnpin.ops.norms import layer_norm, rms_norm
from attnpin.ops.reductions import row_sum

ACTIVATIONS = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "softplus": functional.softplus,
}


def fives(x):
    return torch.full(x.shape[:-1], min(5, x.shape[-1] - 1))


# name: (ours, torch's, how many parameters of a row's length follow x)
OPERATORS = {
    **{kind: (partial(activation, kind=kind), twin, 0) for kind, twin in ACTIVATIONS.items()},
    "row_sum": (row_sum, partial(torch.sum, dim=-1), 0),
    "rms_norm": (
        lambda x, w: rms_norm(x, w, 1e-6, weight_offset=1.0),
        lambda x, w: functional.rms_norm(x, w.shape, w + 1, 1e-6),
        1,
    ),
    "layer_norm": (
        lambda x, w, b: layer_norm(x, w, b, 1e-5),
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b, 1e-5),
        2,
    ),
    "logprobs": (
        lambda x: attnpin.logprobs(x, fives(x), temperature=0.7),
        lambda x: (x / 0.7).log_softmax(-1).gather(-1, fives(x)[..., None])[..., 0],
        0,
    ),
}
each_operator = pytest.mark.parametrize("name", OPERATORS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def operands(name, rows, length, dtype):
    parameters = [normal(length, dtype=dtype, seed=i) for i in range(OPERATORS[name][2])]
    return (3 * normal(2, rows, length)).to(dtype), *parameters


@each_operator
@each_dtype
@pytest.mark.parametrize("length", [5, 77, 4099])
def test_results_and_gradients_are_accurate(name, dtype, length):
    assert_near_float64(*OPERATORS[name][:2], *operands(name, 3, length, dtype))


@each_operator
@each_dtype
def test_a_row_has_the_same_bits_alone_and_strided(name, dtype):
    ours = OPERATORS[name][0]
    x, *parameters = operands(name, 9, 77, dtype)
    assert_all_same(
        {
            "together": [ours(x, *parameters)[1, 4]],
            "alone": [ours(x[1, 4], *parameters)],
            "sliced": [ours(x[:, 3:], *parameters)[1, 1]],
            "by columns": [ours(x.mT.contiguous().mT, *parameters)[1, 4]],
        }
    )


@each_operator
@each_dtype
def test_threads_and_instruction_sets_change_no_bits(on_each_instruction_set, name, dtype):
    compute = partial(with_gradients, OPERATORS[name][0], *operands(name, 101, 331, dtype))
    assert_all_same(on_each_instruction_set(compute) | at_thread_counts(compute))


@each_operator
def test_no_rows_give_no_results(name):
    ours, theirs, _ = OPERATORS[name]
    inputs = operands(name, 0, 8, torch.float32)
    torch.testing.assert_close(with_gradients(ours, *inputs), with_gradients(theirs, *inputs))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_are_right_far_from_zero(kind):
    x = torch.tensor([0.0, 1e-30, 1e-6, 0.5, 5, 12, 30, 80, 200, 1e10, 1e30, torch.nan])
    x = torch.cat([x, -x])
    found = with_gradients(partial(activation, kind=kind), x)
    exact = with_gradients(ACTIVATIONS[kind], x.double())
    torch.testing.assert_close(
        found, exact, rtol=1e-5, atol=1e-12, equal_nan=True, check_dtype=False
    )


def test_logprobs_of_a_filtered_vocabulary():
    logits = torch.tensor([[-torch.inf, 3.0, -torch.inf], [0.0, -torch.inf, 0.0]])
    found, gradient = with_gradients(lambda x: attnpin.logprobs(x, torch.tensor([1, 1])), logits)
    assert found.tolist() == [0.0, -torch.inf]
    assert gradient.isfinite().all()


def test_logprobs_gradients_are_accurate_for_large_logits():
    assert_near_float64(
        lambda x: attnpin.logprobs(x, fives(x)),
        lambda x: x.log_softmax(-1)[..., 5],
        normal(4, 9) + 5000,
    )


def test_logprobs_over_a_real_vocabulary_are_accurate():
    assert_near_float64(*OPERATORS["logprobs"][:2], 3 * normal(2, 151936))


@pytest.mark.parametrize(
    ("tokens", "temperature", "error", "words"),
    [
        (torch.tensor([0, -100]), 1.0, ValueError, "tokens holds -100"),
        (torch.tensor([0, 8]), 1.0, ValueError, "vocabulary of 8"),
        (torch.tensor([0]), 1.0, ValueError, r"tokens is \(1,\)"),
        (torch.tensor([0.0, 1.0]), 1.0, TypeError, "int64"),
        ([0, 1], 1.0, TypeError, "tokens is a list"),
        (torch.tensor([0, 1]), 0.0, ValueError, "temperature is 0.0"),
        (torch.tensor([0, 1]), float("nan"), ValueError, "temperature is nan"),
    ],
)
def test_bad_logprobs_arguments_are_explained(tokens, temperature, error, words):
    with pytest.raises(error, match=words):
        attnpin.logprobs(normal(2, 8), tokens, temperature=temperature)
