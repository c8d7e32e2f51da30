"""The delta rule and Mamba-2 in chunks, as a pinned model runs them on a GPU."""

from itertools import pairwise

import pytest
import torch
from support import recurrences
from support.bits import assert_all_same
from support.interpreter import DeviceAssertion
from torch.nn.functional import pad

from attnpin import ops
from attnpin.kernels.recurrent import CHUNK, record_width
from attnpin.kernels.triton import chunked
from attnpin.kernels.triton.chunked import plan

ON_GPU = torch.cuda.is_available()
FLOAT, BFLOAT, HALF = torch.float32, torch.bfloat16, torch.float16
SMALL = {"heads": 2, "groups": 1, "rows": 20, "columns": 9}
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
DELTA, MAMBA = "delta rule", "mamba2"


def each_form(*in_ci, dtypes=(FLOAT, BFLOAT)):
    forms = [(kind, dtype) for kind in (DELTA, MAMBA) for dtype in dtypes]
    return pytest.mark.parametrize(
        ("kind", "dtype"),
        [pytest.param(*x, marks=SLOW if x in in_ci else EXHAUSTIVE, id=str(x)) for x in forms],
    )


@pytest.fixture
def case(device, capability, triton_operators):
    def build(kind, dtype=FLOAT, **sizes):
        return recurrences.as_pinned(recurrences.case(kind, dtype, **(SMALL | sizes)).to(device))

    return build


def record_of(state, kind):
    """That of a sequence that has this state at the end of a chunk."""
    flat = (state if kind == MAMBA else state.mT).flatten(2)
    return pad(flat, (0, record_width(*state.shape[2:]) - flat.shape[2]))


def midway(given, kind, held=5):
    """Starts from a record with an open chunk."""
    start = [x.flip(1)[:, :held] for x in given.tokens]
    _, record = given.run(start, state=record_of(given.state, kind), return_state=True)
    return given._replace(state=record)


def assert_accurate(given, kind, cuts=(), well_conditioned=True):
    """The documented rule, and mostly far better: one rounding and a little more."""
    count, dtype = len(given.tokens), given.tokens[0].dtype

    def ours(*inputs, state):
        record, outputs = record_of(state, kind), []
        for begin, end in pairwise((0, *cuts, None)):
            tokens = (x[:, begin:end] for x in inputs[:count])
            out, record = given.ours(*tokens, *inputs[count:], state=record, return_state=True)
            outputs.append(out)
        return [torch.cat(outputs, 1)]

    def plain(*inputs, state):
        return given.plain(*inputs, state=state)[:1]

    inputs = (*given.tokens, *given.weights, given.state)
    found = recurrences.results(ours, *inputs)
    truths, peers = (
        recurrences.results(plain, *(x.to(kept) for x in inputs)) for kept in (torch.float64, dtype)
    )
    for index, (result, truth, peer) in enumerate(zip(found, truths, peers, strict=True)):
        error, largest = (result.double() - truth).abs(), max(1.0, float(truth.abs().max()))
        rounding = torch.finfo(result.dtype).eps / 2 * truth.abs()
        beyond = float((error - rounding).max()) / largest
        if well_conditioned:
            assert beyond <= (3e-6 if dtype == FLOAT else 3e-5), f"result {index}: {beyond}"
        if dtype == FLOAT:
            assert error.max() <= (1e-4 if index else 2e-5) * largest, index
        else:
            assert error.max() <= (3 if index else 2) * (peer.double() - truth).abs().max(), index


@each_form((DELTA, BFLOAT), (MAMBA, FLOAT), dtypes=(FLOAT, BFLOAT, HALF))
def test_results_and_gradients_are_near_float64(case, kind, dtype):
    assert_accurate(case(kind, dtype, batch=1), kind)


@each_form((DELTA, FLOAT), dtypes=[FLOAT])
def test_gradients_flow_through_records(case, kind, dtype):
    """One record is open, one stays open, and one ends a chunk."""
    assert_accurate(case(kind, dtype, batch=1, length=CHUNK + 4), kind, (3, 9, CHUNK))


@each_form()
def test_wide_heads_in_several_groups(case, kind, dtype):
    assert_accurate(case(kind, dtype, length=40, heads=4, groups=2, rows=70, columns=70), kind)


@EXHAUSTIVE
@pytest.mark.parametrize("dtype", [FLOAT, BFLOAT, HALF])
def test_strong_decays(case, dtype):
    """Each is followed by weak ones, whose sum a difference of running sums would lose."""
    given = case(DELTA, dtype, batch=1)
    g = given.tokens[3].div_(100)
    g[:, 3::16], g[:, 9::32], g[:, 45] = -59.0, -3e4, -torch.inf
    assert_accurate(given, DELTA)


@EXHAUSTIVE
@pytest.mark.parametrize("dtype", [FLOAT, BFLOAT, HALF])
def test_one_key_and_no_decay(case, dtype):
    """The triangular system at its worst: each update overshoots, and the next takes it back."""
    given = case(DELTA, dtype, batch=1)
    q, k, v, g, beta = given.tokens
    tokens = [q, k[:, :1] + k / 64, v, g * 0, beta * 0 + 1.9]
    assert_accurate(given._replace(tokens=tokens), DELTA, well_conditioned=False)


@EXHAUSTIVE
def test_a_long_memory(case):
    given = case(MAMBA, BFLOAT, batch=1, length=2048, heads=1)
    assert_accurate(given._replace(weights=[given.weights[0] / 64, *given.weights[1:]]), MAMBA)


@each_form((DELTA, BFLOAT))
def test_chunked_prefill_has_the_bits_of_one_pass(case, kind, dtype):
    given = midway(case(kind, dtype, batch=1, heads=1), kind)
    recurrences.assert_chunks_change_nothing(given, (CHUNK - 6, CHUNK - 5, CHUNK - 4))


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@each_form()
def test_every_decoded_token_has_them_before_its_rounding_too(case, kind, dtype, monkeypatch):
    """bfloat16 outputs would hide most differences, so the kernels are given float32 ones."""
    monkeypatch.setattr(
        chunked.Division, "result_like", lambda _, x: torch.zeros_like(x, dtype=FLOAT).contiguous()
    )
    given = case(kind, dtype, batch=1, heads=1, length=CHUNK + 4)
    pool = ops.StatePool(record_of(given.state, kind) * 0)
    steps = [given.run(given.part(slice(None), [i]), state=pool) for i in range(CHUNK + 4)]
    whole, record = given.run(return_state=True)
    assert whole.dtype == FLOAT
    assert_all_same({"decoded": [torch.cat(steps, 1), pool.states], "whole": [whole, record]})
    # The control: the same tokens, with the chunks' ends elsewhere.
    ignored = [pad(x, (0, 0) * (x.ndim - 2) + (3, 0)) for x in given.tokens]
    moved = given.run(ignored)[:, 3:]
    assert not torch.equal(moved, whole)
    torch.testing.assert_close(moved, whole, rtol=1e-3, atol=1e-3)


@each_form((MAMBA, FLOAT), dtypes=[FLOAT])
def test_padding_acts_as_if_removed(case, kind, dtype):
    recurrences.assert_padding_acts_as_if_removed(midway(case(kind, heads=1, length=40), kind))


@pytest.mark.parametrize("cut", [2, CHUNK - 5, CHUNK + 1])
@each_form(dtypes=[FLOAT])
def test_packed_documents_stay_apart(case, kind, dtype, cut):
    given = midway(case(kind, heads=1), kind)

    def after_nothing(record):  # its values stay, but what it doesn't use gets no gradient
        return given.run(given.part(slice(1), slice(0)), state=record, return_state=True)[1]

    recurrences.assert_documents_stay_apart(given, cut, after_nothing)


@pytest.mark.parametrize(
    "block", [pytest.param(CHUNK, marks=SLOW), pytest.param(2 * CHUNK, marks=EXHAUSTIVE)]
)
def test_documents_with_holes_and_nans_between_them(case, device, block, monkeypatch):
    """With the plan's blocks so short that documents end within, at and past their ends."""
    if not ON_GPU:  # where a compiled kernel's constants can't change
        monkeypatch.setattr(plan.BLOCK, "value", block)
    lengths = [1, CHUNK, 2, 2 * CHUNK + 1, 3]
    real = torch.arange(sum(lengths) + 12, device=device) % 10 != 0
    ids = torch.full(real.shape, 4, device=device)
    ids[real] = torch.tensor([7, 4, 7, 1, 0]).repeat_interleave(torch.tensor(lengths)).to(device)
    given = case(DELTA, BFLOAT, batch=1, heads=1, length=len(real))
    documents = real.nonzero()[:, 0].split(lengths)
    for x in given.tokens:
        x[0, ~real] = x[0, documents[2]] = torch.nan
    out = given.run(mask=real[None], seq_idx=ids[None])
    for slots in (*documents[:2], *documents[3:]):
        assert torch.equal(out[:, slots], given.run(given.part(slice(1), slots)))


@each_form((MAMBA, BFLOAT))
def test_a_pool_of_records_is_updated_in_place(case, kind, dtype):
    def in_wider_pages(pool):
        return pad(pool.flatten(1), (0, 24))[:, :-24].view(pool.shape)

    given = midway(case(kind, dtype, length=CHUNK), kind)
    recurrences.assert_a_pool_is_served(given, CHUNK - 2, in_wider_pages)


@EXHAUSTIVE
@pytest.mark.parametrize("dtype", [FLOAT, BFLOAT])
def test_the_share_of_a_state_that_a_program_takes_changes_no_bits(case, dtype, monkeypatch):
    given = midway(case(DELTA, dtype, batch=1, heads=1, columns=32), DELTA)
    whole = given.run(state=given.state, return_state=True)
    monkeypatch.setattr(chunked, "_walking", lambda *_: (32 if dtype == FLOAT else 16, {}))
    assert_all_same({"whole": whole, "split": given.run(state=given.state, return_state=True)})


@EXHAUSTIVE
@pytest.mark.parametrize("kind", [DELTA, MAMBA])
def test_no_tokens_leave_a_record_as_it_was(case, kind):
    given = midway(case(kind, length=5), kind)
    empty = given._replace(tokens=given.part(slice(None), slice(0)))
    out, record, *gradients = recurrences.our_results(empty)
    assert out.shape[1] == 0
    assert torch.equal(record, given.state)
    assert gradients[-1].any()


@pytest.mark.parametrize("kind", [DELTA, MAMBA])
def test_a_plain_state_is_refused(case, kind):
    given = case(kind)
    for state in (given.state, ops.StatePool(given.state)):
        with pytest.raises(ValueError, match="open chunk"):
            given.run(state=state)


@SLOW
@pytest.mark.parametrize(("kind", "rows"), [("decay by channel", 3), (DELTA, 257)])
def test_what_has_no_chunked_form_is_the_recurrence(case, device, kind, rows):
    sizes = {"batch": 1, "length": 2, "heads": 1, "groups": 1, "rows": rows, "columns": 2}
    forms = {"pinned": case(kind, **sizes), "public": recurrences.case(kind, **sizes).to(device)}
    assert_all_same({name: x.run(state=x.state, return_state=True) for name, x in forms.items()})


@pytest.mark.skipif(ON_GPU, reason="an assertion would end the process's CUDA context")
def test_bad_indices_trip_an_assertion(case):
    given = case(DELTA, batch=1, length=3)
    record = record_of(given.state, DELTA)
    with pytest.raises(DeviceAssertion, match="cu_seqlens"):
        given.run(cu_seqlens=torch.tensor([0, 8]))
    with pytest.raises(DeviceAssertion, match="outside the pool"):
        given.run(state=ops.StatePool(record, torch.tensor([1])))


@EXHAUSTIVE
@pytest.mark.parametrize("junk", [torch.nan, -1e9, 1e9])
def test_a_record_that_was_never_written_leads_nowhere_else(case, junk):
    given = case(DELTA, length=3)
    records = record_of(given.state, DELTA)
    expected = given.run(state=records)[1]
    records[0] = junk
    assert torch.equal(given.run(state=ops.StatePool(records))[1], expected)
