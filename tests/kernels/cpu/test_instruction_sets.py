import pytest
import torch
from hypothesis import given
from support.bits import assert_all_same, normal, with_gradients
from support.cases import cases, seeded
from support.oracle import results

import attnpin
from attnpin.kernels.cpu import core
from attnpin.ops.norms import rms_norm
from attnpin.ops.products import linear


def native(*tensors, **keywords):
    return attnpin.attention(*tensors, policy="native", **keywords)


@seeded(120)
@given(case=cases(longest=130, head_dims=(16, 1, 23, 64, 80)))
def test_attention_and_its_gradients_have_the_same_bits_on_each(on_each_instruction_set, case):
    q, k, v, keywords = case.build()
    assert_all_same(
        on_each_instruction_set(lambda: list(results(native, q, k, v, **keywords).values()))
    )


@pytest.mark.parametrize(("left", "right"), [(-60, -60), (-64, -64), (-130, 120), (-56, -56)])
def test_bfloat16_near_the_subnormals_has_the_same_bits_on_each(
    on_each_instruction_set, left, right
):
    """The two-products instruction flushes subnormals, so it must stand aside here."""
    x = (normal(40, 70).double() * 2.0**left).bfloat16()
    weight = (normal(50, 70).double() * 2.0**right).bfloat16()
    found = on_each_instruction_set(lambda: [linear(x, weight)])
    assert found["portable"][0].count_nonzero() > 1000
    assert_all_same(found | {"alone": [torch.stack([linear(row, weight) for row in x])]})


@pytest.mark.parametrize(("left", "right"), [(-64, -64), (-130, 10), (10, -130)])
def test_decoding_bfloat16_near_the_subnormals_equals_prefill(on_each_instruction_set, left, right):
    q, k, v = (normal(1, 40, 2, 33, seed=seed).double() for seed in range(3))
    q, k, v = (q * 2.0**left).bfloat16(), (k * 2.0**right).bfloat16(), v.bfloat16()
    scale = 2.0 ** (-left - right - 2)
    found = on_each_instruction_set(lambda: [native(q[:, -3:], k, v, scale=scale)])
    assert not torch.equal(found["portable"][0], native(q[:, -3:] * 0, k, v))
    assert_all_same(found | {"prefill": [native(q, k, v, scale=scale)[:, -3:]]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kv_heads", "head_dim"), [(2, 16), (3, 64), (5, 128), (8, 128), (16, 200), (34, 8)]
)
def test_decoding_neighbouring_heads_together_equals_prefill(
    on_each_instruction_set, dtype, kv_heads, head_dim
):
    """The bytes of a token's heads decide how many keys are taken at a step."""
    q = normal(4, 53, 2 * kv_heads, head_dim, dtype=dtype)
    k, v = (normal(4, 53, kv_heads, head_dim, dtype=dtype, seed=seed) for seed in (1, 2))
    found = on_each_instruction_set(lambda: [native(q[:, -1:], k, v)])
    assert_all_same(found | {"prefill": [native(q, k, v)[:, -1:]]})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_exactly(on_each_instruction_set, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ones = torch.ones(len(values))
    found = on_each_instruction_set(lambda: [rms_norm(ones, values, 0.0)])
    assert_all_same(found | {"torch": [values.float() + 0]})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_results_are_rounded_as_torch_rounds(on_each_instruction_set, dtype):
    upper = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12  # includes every tie
    values = torch.cat([upper, upper + 1, upper - 1]).view(torch.float32)
    ones = torch.ones(len(values))
    found = on_each_instruction_set(lambda: [rms_norm(ones, values, 0.0, dtype=dtype)])
    assert_all_same(found | {"torch": [(values + 0).to(dtype)]})


@pytest.mark.parametrize("head_dim", [129, 512])
def test_wide_heads_have_the_same_bits_on_each(on_each_instruction_set, head_dim):
    q, k, v = (normal(1, 70, 1, head_dim, dtype=torch.bfloat16, seed=seed) for seed in range(3))
    assert_all_same(
        on_each_instruction_set(lambda: with_gradients(lambda *x: native(*x, causal=True), q, k, v))
    )


@pytest.mark.parametrize("given_as", ["portable", " 'Portable' "])
def test_the_variable_picks_the_instruction_set(monkeypatch, given_as):
    monkeypatch.setenv("ATTNPIN_CPU_ISA", given_as)
    assert core._chosen.__wrapped__().name == "portable"


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("ATTNPIN_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match=r"ATTNPIN_CPU_ISA is 'sse9'.*Use one of .*portable"):
        core._chosen.__wrapped__()
