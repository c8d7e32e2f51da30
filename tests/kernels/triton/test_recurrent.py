"""The recurrent kernels, held to the checks of the CPU's."""

import pytest
import torch
from support import recurrences
from support.bits import assert_all_same
from support.interpreter import DeviceAssertion

from attnpin import ops
from attnpin.kernels.triton import recurrent, scan

ON_GPU = torch.cuda.is_available()
# The interpreter takes milliseconds for each token of each program.
SMALL = {} if ON_GPU else {"length": 7, "heads": 2, "groups": 1, "rows": 3, "columns": 2}
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


def each_kind(*in_ci):
    kinds = [pytest.param(k, marks=SLOW if k in in_ci else EXHAUSTIVE) for k in recurrences.KINDS]
    return pytest.mark.parametrize("kind", kinds)


@pytest.fixture
def case(device, triton_operators, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(scan.CHECKPOINT, "value", 4)

    def build(kind, dtype=torch.float32, **sizes):
        return recurrences.case(kind, dtype, **(SMALL | sizes)).to(device)

    return build


@each_kind(*recurrences.KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=EXHAUSTIVE)])
def test_results_and_gradients_are_near_float64(case, kind, dtype):
    recurrences.assert_accurate(case(kind, dtype, batch=1))


@EXHAUSTIVE
@pytest.mark.parametrize("kind", ["delta rule", "convolution"])
def test_a_state_that_takes_several_programs(case, kind):
    recurrences.assert_accurate(
        case(kind, batch=1, length=5, heads=1, groups=1, rows=70, columns=70)
    )


@each_kind("delta rule", "convolution")
def test_decoding_and_chunked_prefill_have_the_bits_of_one_pass(case, kind):
    recurrences.assert_chunks_change_nothing(case(kind, batch=1), (1, 5))


@each_kind("delta rule", "convolution")
def test_padding_acts_as_if_removed(case, kind):
    recurrences.assert_padding_acts_as_if_removed(case(kind))


@each_kind("convolution")
def test_packed_documents_stay_apart(case, kind):
    recurrences.assert_documents_stay_apart(case(kind), 2)


@each_kind("delta rule", "convolution")
def test_a_pool_of_states_is_updated_in_place(case, kind):
    given = case(kind, torch.bfloat16)
    by_rows = "delta" in kind or "decay" in kind
    recurrences.assert_a_pool_is_served(
        given, 3, torch.clone if by_rows else lambda x: x.mT.contiguous().mT
    )


@SLOW
def test_the_share_of_a_state_that_a_program_takes_changes_no_bits(case, monkeypatch):
    given = case("delta rule", batch=1, length=3, heads=1, groups=1, rows=3, columns=3)
    whole = recurrences.our_results(given)
    monkeypatch.setattr(recurrent, "_STATE_TILE", 8)
    assert_all_same({"whole": whole, "split": recurrences.our_results(given)})


@pytest.mark.skipif(ON_GPU, reason="an assertion would end the process's CUDA context")
def test_bad_indices_trip_an_assertion(case):
    given = case("delta rule", batch=1)
    with pytest.raises(DeviceAssertion, match="cu_seqlens"):
        given.run(cu_seqlens=torch.tensor([0, 8]))
    with pytest.raises(DeviceAssertion, match="outside the pool"):
        given.run(state=ops.StatePool(given.state, torch.tensor([1])))
