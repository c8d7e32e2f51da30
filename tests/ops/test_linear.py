import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.bits import assert_all_same, at_thread_counts, normal, with_gradients
from support.cases import DTYPES, seeded
from support.operators import assert_near_float64

from attnpin.ops.products import grouped_matmul, linear, matmul

problems = st.tuples(
    st.sampled_from((1, 2, 4, 5, 8, 9, 17, 64, 130, 257, 400)),
    st.sampled_from((1, 7, 32, 255, 256, 257, 600, 1100)),
    st.sampled_from((1, 8, 31, 64, 100, 270)),
    st.sampled_from(DTYPES),
)


def layer(rows, depth, width, dtype):
    weight = (normal(width, depth, seed=1) * depth**-0.5).to(dtype)
    return normal(rows, depth, dtype=dtype), weight, normal(width, dtype=dtype, seed=2)


def by_columns(x):
    return x.t().contiguous().t()


@seeded(60)
@given(problems)
def test_linear_and_its_gradients_are_accurate(problem):
    assert_near_float64(linear, torch.nn.functional.linear, *layer(*problem))


@seeded(80)
@given(problems)
def test_a_row_has_the_same_bits_in_any_company_and_layout(problem):
    x, weight, bias = layer(*problem)
    unaligned = torch.cat([weight[:, :1], weight], dim=1)[:, 1:]
    assert_all_same(
        {
            "alone": [linear(x[-1], weight, bias)],
            "alone, weight by columns": [linear(x[-1], by_columns(weight), bias)],
            "in three": [linear(x[-3:], weight, bias)[-1]],
            "in all": [linear(x, weight, bias)[-1]],
            "input by columns": [linear(by_columns(x), weight, bias)[-1]],
            "weight by columns": [linear(x, by_columns(weight), bias)[-1]],
            "unaligned": [linear(x, unaligned, bias)[-1]],
            "every other": [linear(x.repeat_interleave(2, 1)[None, :, ::2], weight, bias)[0, -1]],
        }
    )


@seeded(25)
@given(problem=problems)
def test_threads_and_instruction_sets_change_no_bits(on_each_instruction_set, problem):
    def compute():
        return with_gradients(linear, *layer(*problem))

    assert_all_same(on_each_instruction_set(compute) | at_thread_counts(compute))


def test_a_very_long_sum_is_accurate_and_the_same_alone():
    x, weight, bias = layer(20, 20000, 40, torch.float32)
    assert_near_float64(linear, torch.nn.functional.linear, x, weight, bias)
    assert torch.equal(linear(x, weight)[3], linear(x[3], weight))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((3, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 1, 12, 5), (3, 5, 40)),
        ((4, 1), (1, 3)),
    ],
)
def test_matmul_broadcasts_as_torch_does(left, right):
    assert_near_float64(matmul, torch.matmul, normal(*left), normal(*right, seed=1))


@pytest.mark.parametrize(("rows", "depth", "width"), [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_empty_sizes_give_what_torch_gives(rows, depth, width):
    tensors = normal(rows, depth), normal(width, depth), normal(width)
    found, expected = (with_gradients(f, *tensors) for f in (linear, torch.nn.functional.linear))
    torch.testing.assert_close(found, expected)


def test_groups_have_the_bits_of_their_own_linear_layers():
    x, weights, ends = (
        normal(30, 40),
        normal(3, 40, 20),
        torch.tensor([3, 3, 25], dtype=torch.int32),
    )

    def one_by_one(x, weights):
        return torch.cat(
            [matmul(x[:3], weights[0]), matmul(x[3:25], weights[2]), torch.zeros(5, 20)]
        )

    assert_all_same(
        {
            "grouped": with_gradients(lambda *each: grouped_matmul(*each, ends), x, weights),
            "one by one": with_gradients(one_by_one, x, weights),
        }
    )


def test_autocast_rounds_both_factors():
    x, weight, bias = layer(3, 16, 5, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = linear(x, weight, bias)
    assert torch.equal(found, linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16()))


def test_float32_keeps_all_its_digits():
    assert matmul(torch.tensor([[1.0]]), torch.tensor([[2049.0]])).item() == 2049.0


@pytest.mark.parametrize(
    ("x", "weight", "error", "words"),
    [
        (normal(2, 4), normal(3, 5), ValueError, "4 terms"),
        (normal(2, 4), normal(3, 4).half(), TypeError, "one dtype"),
        (normal(2, 4).double(), normal(3, 4).double(), TypeError, "float64"),
        (normal(2, 4), normal(3, 4).to("meta"), ValueError, "meta"),
    ],
)
def test_bad_factors_are_explained(x, weight, error, words):
    with pytest.raises(error, match=words):
        linear(x, weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", range(1, 10))
def test_each_small_count_of_rows_has_the_bits_of_many(on_each_instruction_set, rows, dtype):
    """Each count up to eight has a loop of its own."""
    x, weight, bias = layer(40, 301, 75, dtype)
    found = on_each_instruction_set(
        lambda: [linear(x[:rows], each, bias) for each in (weight, by_columns(weight))]
    )
    assert_all_same(found | {"many": [linear(x, weight, bias)[:rows]] * 2})
