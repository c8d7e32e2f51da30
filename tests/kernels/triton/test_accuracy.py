"""The conformance suite, and the cases that only these kernels' geometry makes special."""

import pytest
import torch
from hypothesis import given
from support.cases import FEATURES, LAYOUTS, Case, cases, seeded
from support.conformance import PITFALLS, check_case
from support.oracle import assert_accurate

import attnpin
from attnpin.kernels.triton import plans


def check(subject, case, **changes):
    q, k, v, keywords = case.build(subject.device)
    return assert_accurate(subject, q, k, v, **keywords | changes)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_feature_combinations_meet_the_accuracy_rule(subject, layout):
    @seeded(3)
    @given(cases(layouts=(layout,), head_dims=(16, 1, 23), longest=24))
    def run(case):
        check_case(subject, case)

    run()


@pytest.mark.parametrize("pitfall", PITFALLS, ids=lambda pitfall: pitfall.__name__)
def test_pitfall(subject, pitfall):
    pitfall(subject)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["padded+cached", "packed", "paged+packed"])
def test_clear_and_edge_tiles_on_both_sides_of_a_window(subject, layout):
    features = frozenset({"window", "grouped", "sinks", "lse"})
    case = Case(layout, ((200, 400), (3, 70)), torch.bfloat16, 16, False, features, (230, 40), True)
    check(subject, case)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(8, 0), (8, 9)], ids=str)
def test_other_cards_tiles(subject, capability):
    features = frozenset(FEATURES) - {"mask", "bias", "window"}
    check(subject, Case("cached", ((70, 140),), torch.float16, 80, True, features, training=True))


@pytest.mark.slow
@pytest.mark.parametrize(("head_dim", "value_dim"), [(256, 256), (192, 128), (16, 300)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_wide_heads(subject, dtype, head_dim, value_dim):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, 19, 1, width, generator=generator).to(subject.device, dtype).requires_grad_()
        for width in (head_dim, head_dim, value_dim)
    )
    sinks = torch.ones(1, device=subject.device, requires_grad=True)
    assert_accurate(subject, q, k, v, causal=True, sinks=sinks, return_lse=True)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.0, -0.25])
def test_a_scale_that_is_not_positive(subject, scale):
    check(subject, Case(causal=True, training=True), scale=scale)


@pytest.mark.slow
def test_a_huge_softcap_loses_no_digits(subject):
    check(subject, Case(training=True), softcap=1e5)


def test_the_lowest_finite_bias_acts_as_a_number_not_as_a_mask(subject):
    q, k, v = subject.normal(1, 5, 2)
    bias = torch.full((5, 5), torch.finfo(torch.float32).min, device=subject.device)
    torch.testing.assert_close(subject(q, k, v, bias=bias), v.mean(1, keepdim=True).expand_as(v))
    v = v.detach().requires_grad_()
    subject(q[:, :1], k, v, bias=bias[:1]).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 1 / 5))


def test_a_sink_of_minus_infinity_is_no_sink(subject):
    q, k, v = subject.normal(1, 5, 2)
    sinks = torch.tensor([-torch.inf, 0.5], device=subject.device, requires_grad=True)
    assert_accurate(subject, q, k[:, :3], v[:, :3], causal=True, sinks=sinks, return_lse=True)


@pytest.mark.slow
def test_a_group_of_more_heads_than_a_tile_has_rows(invariant):
    q = invariant.normal(1, 35, 33)[0]
    _, k, v = invariant.normal(1, 40, 1)
    assert_accurate(invariant, q, k, v, window_size=(3, 0))


@pytest.mark.exhaustive
def test_a_small_grid_serves_many_documents_and_many_empty_ones(invariant, monkeypatch):
    monkeypatch.setattr(plans, "_SPARE_PROGRAMS", 2)
    lengths = ((3, 3), (0, 2), (34, 36), (1, 1), (0, 0), (2, 5), (0, 3), *[(0, 0)] * 9)
    features = frozenset({"window", "lse"})
    check(invariant, Case("packed", lengths, features=features, window=(33, 0), training=True))


@pytest.mark.parametrize("argument", ["mask", "bias"])
def test_an_invariant_policy_refuses_what_would_move_key_tiles(invariant, argument):
    table = torch.ones(4, 4, dtype=torch.bool if argument == "mask" else torch.float32)
    with pytest.raises(attnpin.BackendError, match=f"no {argument} when invariant"):
        invariant(*invariant.normal(1, 4, 2), **{argument: table.to(invariant.device)})
