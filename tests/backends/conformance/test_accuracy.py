"""Outputs, lse and gradients of every backend that runs here, against float64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from support.cases import FEATURES, LAYOUTS, Case, cases, seeded
from support.conformance import PITFALLS, check_case, subjects
from support.oracle import assert_accurate, oracle

# On a CPU, flex compiles C++ for each dtype, head shape and set of features, so it gets one kernel.
ONE_KERNEL = [subject for subject in subjects() if str(subject) == "flex-cpu"]
SUBJECTS = [subject for subject in subjects() if subject not in ONE_KERNEL]
GRADIENTS = ("bias gradient", "alibi_slopes gradient")


def examples(subject):
    """Few for a backend that compiles a kernel for each case."""
    return {"flex": 1, "triton": 4, "flash4": 2, "native": 40}.get(subject.backend.name, 12)


def layouts_accepted():
    for subject in SUBJECTS:
        for layout in LAYOUTS:
            if subject.accepts(Case(layout, dtype=subject.dtypes[0], page_size=256)):
                yield pytest.param(subject, layout, id=f"{subject}-{layout}")


@pytest.mark.slow
@pytest.mark.parametrize(("subject", "layout"), list(layouts_accepted()))
def test_feature_combinations_meet_the_accuracy_rule(subject, layout):
    wanted = cases(
        layouts=(layout,),
        dtypes=subject.dtypes,
        page_sizes=(4, 1, 16, 7)
        if subject.accepts(Case("paged", dtype=subject.dtypes[0]))
        else (256,),
        features=FEATURES + GRADIENTS,
    )

    @seeded(examples(subject))
    @given(wanted)
    def check(case):
        check_case(subject, case)

    check()


@pytest.mark.slow
@pytest.mark.parametrize(("subject", "layout"), list(layouts_accepted()))
def test_every_accepted_feature_at_once_over_several_tiles(subject, layout):
    lengths, features = ((131, 197), (150, 150), (1, 66)), frozenset(FEATURES)
    case = Case(
        layout, lengths, subject.dtypes[0], 64, True, features, (90, 0), True, page_size=256
    )
    q, k, v, keywords = case.fitted(subject.accepts).build(subject.device)
    assert_accurate(subject, q, k, v, **keywords)


@pytest.mark.exhaustive
@pytest.mark.parametrize("subject", ONE_KERNEL, ids=str)
def test_all_that_one_compiled_kernel_serves(subject):
    @seeded(30)
    @given(cases(dtypes=(torch.float32,), head_dims=(16,), features=("window",)))
    def check(case):
        lengths = (*case.lengths, (5, 9))  # a size of 1 would be another kernel
        check_case(subject, replace(case, lengths=lengths, default_scale=True))

    check()


@pytest.mark.parametrize("pitfall", PITFALLS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_pitfall(subject, pitfall):
    pitfall(subject)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_accuracy_rule_fails_a_window_that_is_one_key_too_wide(dtype):
    q, k, v, _ = Case(lengths=((40, 40),), dtype=dtype).build()

    def too_wide(q, k, v, window_size):
        return oracle(q, k, v, window_size=(window_size[0] + 1, 0)).to(q.dtype)

    with pytest.raises(AssertionError, match="out is off"):
        assert_accurate(too_wide, q, k, v, window_size=(30, 0))


def test_the_oracle_agrees_with_torch_where_their_meanings_meet():
    q, k, v, _ = Case(lengths=((9, 9),), dtype=torch.float64, features={"grouped"}).build()
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(oracle(q, k, v, causal=True), expected.transpose(1, 2))
