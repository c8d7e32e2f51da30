"""Sizes at which the kernels divide their work differently from small ones."""

from functools import partial

import pytest
import torch
from support.bits import assert_all_same, at_thread_counts, normal, raw, with_gradients
from support.oracle import assert_accurate, results

import attnpin

native = partial(attnpin.attention, policy="native")


def inputs(queries, keys, heads=1, kv_heads=1, dim=16, dtype=torch.float32, batch=1):
    shapes = ((queries, heads), (keys, kv_heads), (keys, kv_heads))
    return [normal(batch, *shape, dim, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("queries", [1, 20])
def test_32768_keys_keep_the_accuracy_rule(dtype, queries):
    q, k, v = (x.requires_grad_() for x in inputs(queries, 32768, dim=64, dtype=dtype))
    assert_accurate(native, q, k, v, return_lse=True)


@pytest.mark.parametrize("head_dim", [1, 255, 512])
def test_the_extreme_head_dimensions_keep_the_accuracy_rule(head_dim):
    q, k, v = (x.requires_grad_() for x in inputs(70, 250, 2, 1, head_dim))
    assert_accurate(native, q, k, v, causal=True)


@pytest.mark.parametrize("keywords", [{}, {"causal": True}, {"window_size": (300, 40)}])
def test_one_long_head_shared_between_threads_keeps_its_bits(keywords):
    q, k, v = (x.requires_grad_() for x in inputs(900, 1700, heads=2))
    assert_accurate(native, q, k, v, **keywords)
    assert_all_same(at_thread_counts(lambda: list(results(native, q, k, v, **keywords).values())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("keys", [14000, 40000])
def test_rows_keep_their_bits_when_scratch_memory_runs_short(dtype, keys):
    """At 14,000 keys, not all of k and v stays packed. At 40,000, scores are computed twice."""
    q, k, v = inputs(130, keys, dtype=dtype)
    prefilled = at_thread_counts(lambda: [native(q, k, v, causal=True)[:, -1:]], (1, 2))
    assert_all_same(prefilled | {"decoded": [native(q[:, -1:], k, v)]})


@pytest.mark.parametrize(("heads", "kv_heads", "batch"), [(4, 1, 1), (6, 3, 1), (32, 8, 3)])
def test_decoding_shared_between_threads_equals_prefill(heads, kv_heads, batch):
    q, k, v = inputs(20, 3000, heads, kv_heads, dim=80, batch=batch)
    decoded = at_thread_counts(lambda: [native(q[:, -1:], k, v)])
    assert_all_same(decoded | {"prefilled": [native(q, k, v, causal=True)[:, -1:]]})


def test_offsets_past_32_bits():
    q, k, v = inputs(20, 3, dtype=torch.bfloat16)
    # Only the pages that are touched take up memory.
    far_apart = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided(k.shape, (0, 2**30, 16, 1))
    far_apart.copy_(k)
    for queries in (q, q[:, :1]):
        assert_all_same(
            {
                "near": with_gradients(native, queries, k, v),
                "far": with_gradients(native, queries, far_apart, v),
            }
        )


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_later_token_that_is_not_finite_changes_no_earlier_bits(poison):
    q, k, v = inputs(100, 100, heads=2)
    clean = native(q, k, v, causal=True)
    k[:, 90, :, 0], v[:, 70, :, 3] = poison, poison
    spoiled = native(q, k, v, causal=True)
    assert torch.equal(raw(spoiled[:, :70]), raw(clean[:, :70]))
    assert not spoiled[:, 70:, :, 3].isfinite().any()


def test_padding_as_a_mask_or_a_bias_has_the_bits_of_no_padding():
    q, k, v = inputs(70, 200, heads=2)
    real = normal(200) > 0
    bias = torch.zeros(200).masked_fill(~real, -torch.inf)
    spoiled = [x.masked_fill(~real[:, None, None], torch.nan) for x in (k, v)]
    assert_all_same(
        {
            "removed": with_gradients(native, q, k[:, real], v[:, real])[:2],
            "mask": with_gradients(partial(native, mask=real), q, *spoiled)[:2],
            "bias": with_gradients(partial(native, bias=bias), q, *spoiled)[:2],
        }
    )


def test_a_huge_bias_on_every_key_leaves_the_gradients_right():
    """The row's lse is then the bias to the last bit, and no longer tells the sum of weights."""
    q, k, v = inputs(12, 12)
    bias = torch.full((12, 12), -1e30)
    out, _, _, dv = with_gradients(partial(native, bias=bias), q, k, v)
    uniform, expected = with_gradients(lambda x: x.mean(1, keepdim=True).expand_as(x), v)
    torch.testing.assert_close([out, dv], [uniform, expected])
