"""The adapters of the CUDA kernels, run on a CPU against mocks of those kernels."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from support import aten_mocks
from support.cases import FEATURES, LAYOUTS, Case, cases, seeded
from support.conformance import PITFALLS, Subject, check_case
from support.flash_mocks import CALLS
from support.oracle import assert_accurate, results
from torch.utils._python_dispatch import TorchDispatchMode

from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.arguments import checked_call
from attnpin.dispatch.machines import KNOWN_DEVICES
from attnpin.dispatch.self_test import self_test
from attnpin.records.request import Request, describe

pytestmark = pytest.mark.usefixtures("mocks")

H100 = KNOWN_DEVICES["h100"]
FLASH = ("flash2", "flash3", "flash4")
VARLEN = (*FLASH, "sdpa_flash")
NAMES = (*VARLEN, "cudnn", "sdpa_efficient")


def on_h100(name, **settings):
    return Subject(BACKENDS[name], pretend=H100, **settings)


def deterministically(name):
    def attend(q, k, v, **keywords):
        call = checked_call(q, k, v, **keywords)
        return BACKENDS[name].run(call, describe(call, H100, True, False))[0]

    return attend


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("check", PITFALLS)
def test_pitfall(name, check):
    check(on_h100(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=pytest.mark.exhaustive if name in ("flash3", "flash4", "cudnn") else ()
        )
        for name in NAMES
    ],
)
def test_feature_combinations(name):
    features = (*FEATURES, "bias gradient", "alibi_slopes gradient")

    @seeded(40)
    @given(cases(longest=20, features=features))
    def check(case):
        check_case(on_h100(name), case)

    check()


@pytest.mark.parametrize("name", VARLEN)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [(1, -1), (-1, 3), (-1, 0)])
def test_a_window_reaches_from_before_the_first_key(name, layout, window):
    case = Case(layout, ((12, 3), (9, 2)), torch.float16, features={"window"}, window=window)
    q, k, v, keywords = case.build()
    assert_accurate(on_h100(name), q, k, v, **keywords)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lengths", [((1, 9), (0, 4), (1, 1)), ((1, 1),)], ids=["some", "one key"])
def test_decoding_with_grouped_heads(name, layout, lengths):
    for seed in range(3):
        features = {"grouped", "lse"}
        case = Case(layout, lengths, torch.float16, causal=True, features=features, seed=seed)
        q, k, v, keywords = case.build()
        assert_accurate(on_h100(name), q, k, v, **keywords)


@pytest.mark.parametrize("name", NAMES)
def test_latent_attention_keeps_its_narrow_values(name):
    q, k, v, _ = Case(dtype=torch.bfloat16, head_dim=192, training=True).build()
    assert not on_h100(name).objections(q, k, v[..., :128])
    assert_accurate(on_h100(name), q, k, v[..., :128], causal=True)


@pytest.mark.parametrize("name", FLASH)
@pytest.mark.parametrize("layout", ["cached", "paged"])
def test_a_cache_is_read_where_it_lies(name, layout):
    q, k, v, keywords = Case(layout, dtype=torch.float16, causal=True, page_size=256).build()
    assert_accurate(on_h100(name), q, k, v, **keywords)
    arguments = CALLS[-1][1]
    assert arguments.get("k_cache", arguments["k"]).data_ptr() == k.data_ptr()


@pytest.mark.parametrize("name", FLASH)
@pytest.mark.parametrize("layout", ["dense", "padded", "packed"])
def test_determinism_reaches_the_kernel(name, layout):
    q, k, v, keywords = Case(layout, dtype=torch.float16, training=True).build()
    on_h100(name)(q, k, v, **keywords)
    assert CALLS[-1][1]["deterministic"] is False
    deterministically(name)(q, k, v, **keywords)
    assert CALLS[-1][1]["deterministic"] is True


def test_the_efficient_backward_has_one_split_only_when_deterministic():
    features = {"bias", "bias gradient", "grouped", "value_dim"}
    for case in (Case("padded", features=features), Case(lengths=((6, 6),), causal=True)):
        q, k, v, keywords = replace(case, training=True).build()
        assert_accurate(on_h100("sdpa_efficient"), q, k, v, **keywords)
        assert_accurate(deterministically("sdpa_efficient"), q, k, v, **keywords)
        assert aten_mocks.SPLITS[-2:] == [None, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", FLASH)
def test_the_invariant_settings_pass_the_self_test(name):
    CALLS.clear()
    assert (
        self_test(BACKENDS[name], Request(H100, torch.bfloat16, 8, 8), torch.device("cpu")) is None
    )
    assert {function for function, _ in CALLS} == {"flash_attn_varlen_func"}
    for _, arguments in CALLS:
        assert arguments.get("num_splits", 1) == 1
        assert arguments.get("pack_gqa", False) is False
        assert arguments["max_seqlen_q"] > 1


def test_the_ordinary_settings_of_flash2_are_not_invariant():
    """The control for the test above: the mock does change its bits when it may split."""
    q, k, v, _ = Case(lengths=((40, 40),), dtype=torch.bfloat16).build()
    whole = torch.tensor([0, 40])
    for invariant in (False, True):
        attend = on_h100("flash2", invariant=invariant)
        packed = attend(q[0], k[0], v[0], cu_seqlens_q=whole)
        assert torch.equal(attend(q, k, v)[0], packed) == invariant


class Waits(TorchDispatchMode):
    """Notes the operators that would make the host wait for a GPU, outside the mocks."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        by_integers = operator is torch.ops.aten.index.Tensor and not any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if tags and not by_integers:
            self.found.append(operator)
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize("name", ["flash2", "sdpa_flash", "cudnn", "sdpa_efficient"])
@pytest.mark.parametrize("layout", ["padded+cached", "packed", "paged+packed"])
def test_nothing_waits_for_the_device(name, layout):
    case = Case(layout, dtype=torch.float16, causal=True, features={"window"}, training=True)
    q, k, v, keywords = case.build()
    with Waits() as waits:
        results(on_h100(name), q, k, v, **keywords)
    assert waits.found == []
