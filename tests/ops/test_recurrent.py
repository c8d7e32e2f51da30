"""The gated delta rule, Mamba-2's scan and the causal convolution on the CPU."""

from functools import partial

import pytest
import torch
from support import recurrences
from support.bits import assert_all_same, at_thread_counts, normal
from support.recurrences import KINDS, case, our_results

from attnpin import ops
from attnpin.bench.memory import peak_bytes
from attnpin.kernels.cpu import primitives, recurrent

each_kind = pytest.mark.parametrize("kind", KINDS)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@each_kind
@each_dtype
def test_results_and_gradients_are_near_float64(kind, dtype):
    recurrences.assert_accurate(case(kind, dtype))


@pytest.mark.parametrize("kind", ["delta rule", "mamba2", "convolution"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"length": 1, "heads": 1, "groups": 1, "rows": 1, "columns": 1},
        {"length": 2, "heads": 36, "groups": 1, "rows": 8, "columns": 4},
        {"batch": 1, "length": 130, "heads": 2, "rows": 128, "columns": 128},
        pytest.param({"batch": 1, "length": 4096, "heads": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_other_sizes_are_as_accurate(kind, sizes):
    recurrences.assert_accurate(case(kind, **sizes))


def test_a_head_that_forgets_fast_gets_its_own_small_gradient():
    given = case("delta rule")
    given.tokens[3] = torch.full_like(given.tokens[3], -12.0)
    given.tokens[3][:, 9] = -torch.inf
    inputs = [x.double() for x in (*given.tokens, given.state)]
    found, truth = our_results(given)[5], recurrences.results(given.plain, *inputs)[5]
    assert (found - truth).abs().max() < 1e-5 * truth.abs().max() < 1e-8


def test_scale_and_unnormalised_keys():
    given = case("delta rule")
    given.tokens[1] /= 5
    ours = partial(ops.gated_delta_rule, scale=20**-0.5)
    plain = partial(recurrences.delta_rule, normalize_qk=False)
    recurrences.assert_accurate(given._replace(ours=ours, plain=plain))
    assert torch.equal(ours(*given.tokens, scale=2.0), ours(*given.tokens, scale=1.0) * 2)


@each_kind
@each_dtype
def test_decoding_and_chunked_prefill_have_the_bits_of_one_pass(kind, dtype):
    recurrences.assert_chunks_change_nothing(case(kind, dtype), (1, 2, 2, 67, 68))


@each_kind
def test_padding_acts_as_if_removed(kind):
    recurrences.assert_padding_acts_as_if_removed(case(kind, length=100))


@each_kind
@pytest.mark.parametrize("cut", [1, 40])
def test_packed_documents_stay_apart(kind, cut):
    recurrences.assert_documents_stay_apart(case(kind), cut)


@each_kind
@pytest.mark.parametrize(
    "lay_out", [torch.clone, lambda x: x.mT.contiguous().mT, lambda x: torch.stack([x, x], 1)[:, 0]]
)
def test_a_pool_of_states_is_updated_in_place(kind, lay_out):
    with torch.inference_mode():
        recurrences.assert_a_pool_is_served(case(kind, torch.bfloat16), 9, lay_out)


def test_a_pool_that_needs_gradients_goes_through_copies():
    given = case("delta rule", batch=1, length=5)

    def pooled(*tokens, state, slots=(-1, 0), ends=(0, 0, 5)):
        pool = ops.StatePool(state.clone(), torch.tensor(slots))
        return given.ours(*tokens, state=pool, cu_seqlens=torch.tensor(ends)), pool.states

    found = recurrences.results(pooled, *given.tokens, given.state)
    assert_all_same({"pooled": found, "plain": our_results(given)})
    state = given.state.requires_grad_()
    assert torch.equal(pooled(*given.tokens, state=state, ends=(0, 0, 0))[1], state)
    with pytest.raises(RuntimeError, match="a slot of its own"):
        pooled(*given.tokens, state=state, slots=(0, 0), ends=(0, 2, 5))


@each_kind
def test_threads_and_instruction_sets_change_no_bits(kind, on_each_instruction_set, monkeypatch):
    given = case(kind, batch=1, heads=2, groups=1, columns=70)
    monkeypatch.setattr(recurrent, "kernels", lambda: primitives.kernels())
    compute = partial(our_results, given)
    assert_all_same(at_thread_counts(compute, (1, 2, 5)) | on_each_instruction_set(compute))


@each_kind
def test_strides_change_no_bits(kind):
    given = case(kind)
    scattered = [torch.stack([x, x], -1)[..., 0] for x in (*given.tokens, given.state)]
    other = given._replace(tokens=scattered[:-1], state=scattered[-1])
    assert_all_same({"contiguous": our_results(given), "scattered": our_results(other)})


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("aot_eager", marks=pytest.mark.slow),
        pytest.param("inductor", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("kind", ["delta rule", "mamba2", "convolution"])
def test_compiling_changes_no_bits(kind, backend):
    torch.compiler.reset()
    given = case(kind, length=12)
    compiled = given._replace(ours=torch.compile(given.ours, fullgraph=True, backend=backend))
    mask = normal(2, 12) > -1
    found = {"eager": our_results(given, mask=mask), "compiled": our_results(compiled, mask=mask)}
    assert_all_same({label: tensors[:2] for label, tensors in found.items()})
    torch.testing.assert_close(*found.values())
    recurrences.assert_a_pool_is_served(given, 5, run=lambda _, *a, **k: compiled.run(*a, **k))


@pytest.mark.slow
def test_the_backward_pass_keeps_no_state_for_each_token():
    torch.set_num_threads(1)
    length, rows = 32768, 64
    given = case("delta rule", batch=1, length=length, heads=1, groups=1, rows=rows, columns=rows)
    peak = peak_bytes(partial(our_results, given))
    if peak is None:
        pytest.skip("needs Linux and glibc")
    assert peak < length * rows * rows * 4 / 4


@each_kind
def test_empty_inputs_return_at_once(kind):
    given = case(kind)
    tokens = [x.new_empty(10**12, 0, *x.shape[2:]).requires_grad_() for x in given.tokens]
    out = given.run(tokens)
    out.sum().backward()
    assert out.shape[:2] == (10**12, 0)
    assert given.run(given.part(slice(0)), state=given.state[:0]).shape[0] == 0


def pool_of(*slots):
    return {"state": ops.StatePool(torch.zeros(3, 4, 20, 37), torch.tensor(slots))}


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"mask": torch.ones(2, 70)}, TypeError, "mask is torch.float32"),
        ({"mask": torch.ones(2, 69, dtype=torch.bool)}, ValueError, r"must be \(2, 70\)"),
        ({"seq_idx": [0, 1]}, TypeError, "seq_idx is a list"),
        ({"cu_seqlens": torch.tensor([0, 70])}, ValueError, "divides one row"),
        ({"state": torch.zeros(2, 4, 37, 20)}, ValueError, "sequences, heads, K, V"),
        ({"state": torch.zeros(2, 4, 20, 37).bfloat16()}, TypeError, "Keep it in float32"),
        (pool_of(0, 3), ValueError, r"slots\[1\] is 3"),
        (pool_of(-1, 0), ValueError, r"slots\[0\] is -1"),
        (pool_of(1, 1), ValueError, "a slot of its own"),
        (pool_of(1), ValueError, "one for each sequence"),
        (pool_of(0, 1) | {"return_state": True}, ValueError, "updated in place"),
    ],
)
def test_mistakes_are_named_and_change_no_state(keywords, error, message):
    with pytest.raises(error, match=message):
        case("delta rule").run(**keywords)
    if isinstance(keywords.get("state"), ops.StatePool):
        assert not keywords["state"].states.any()


@pytest.mark.parametrize("boundaries", [[1, 70], [0, 40, 30], [0, 71], [0, -1]])
@pytest.mark.parametrize("kind", ["delta rule", "convolution"])
def test_bad_boundaries_are_refused(kind, boundaries):
    with pytest.raises(ValueError, match="cu_seqlens goes from"):
        case(kind, batch=1).run(cu_seqlens=torch.tensor(boundaries))


def test_inputs_in_another_layout_are_refused():
    q, k, v, g, beta = case("delta rule").tokens
    with pytest.raises(ValueError, match="batch and tokens"):
        ops.gated_delta_rule(q.transpose(1, 2), k.transpose(1, 2), v, g, beta)
    with pytest.raises(ValueError, match="grouped evenly"):
        ops.gated_delta_rule(q, k, v[:, :, :3], g, beta)
    with pytest.raises(ValueError, match=r"x is \[batch, tokens, channels\]"):
        ops.causal_conv1d(normal(2, 8, 5), normal(8, 4))
    with pytest.raises(TypeError, match="would round"):
        ops.causal_conv1d(normal(2, 5, 8), normal(8, 4), state=normal(2, 8, 3).half())
