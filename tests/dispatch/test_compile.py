"""Graph breaks and compilations, counted. `aot_eager` traces backward too, and needs no C++."""

import numpy as np
import pytest
import torch
from support.cases import FEATURES, LAYOUTS, Case
from support.conformance import subjects
from support.oracle import results
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode

import attnpin
from attnpin import BackendError, Policy
from attnpin.integrations.flash_attn import flash_attn_varlen_func

pytestmark = pytest.mark.slow

# flex has its own tests of tracing, since it compiles a kernel even to give the eager result.
SUBJECTS = [subject for subject in subjects() if subject.backend.name != "flex"]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    counters.clear()


def counted(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, **options), counter


def richest(subject, layout, lengths=((5, 7), (3, 3)), seed=0):
    features = frozenset(FEATURES)
    case = Case(layout, lengths, subject.dtypes[0], 16, True, features, training=True, seed=seed)
    return case.fitted(subject.accepts) or Case(layout, lengths, case.dtype, page_size=256)


def each_layout():
    for subject in SUBJECTS:
        for layout in LAYOUTS:
            if subject.accepts(richest(subject, layout)):
                yield pytest.param(subject, layout, id=f"{subject}-{layout}")


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        torch.testing.assert_close(found[name], expected[name], msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.parametrize(("subject", "layout"), list(each_layout()))
def test_one_graph_under_default_settings_serves_any_mask_or_boundaries(subject, layout):
    q, k, v, keywords = richest(subject, layout).build(subject.device)
    keywords = {n: x for n, x in keywords.items() if not n.startswith("max_seqlen")}
    keywords["policy"] = subject.backend.name
    compiled, counter = counted(attnpin.attention)
    changed = {
        name: x // 2 if name.startswith(("cu_", "kv_")) else x.flip(-1)
        for name, x in keywords.items()
        if name in ("cu_seqlens_q", "cu_seqlens_k", "kv_lens", "key_mask", "mask")
    }
    for given in (keywords, keywords | changed):
        assert_same(
            results(compiled, q, k, v, **given), results(attnpin.attention, q, k, v, **given)
        )
    assert not counters["graph_break"]
    assert counter.frame_count == 1


def three_layouts(attend, q, k, v, real, lengths, ends, longest):
    table = torch.arange(2, device=q.device).view(2, 1)
    packed = (x.flatten(0, 1) for x in (q, k, v))
    return (
        attend(q, k, v, key_mask=real, kv_lens=lengths),
        attend(*packed, cu_seqlens_q=ends, max_seqlen_q=longest),
        attend(
            q,
            *(x.repeat(1, 256, 1, 1)[:, :256] for x in (k, v)),
            block_table=table,
            kv_lens=lengths,
        ),
    )


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_twenty_lengths_compile_whole_at_most_three_times(subject):
    module = attnpin.Attention(subject.backend.name, causal=True)
    compiled, counter = counted(three_layouts, "eager", fullgraph=True)
    for length in range(2, 62, 3):
        real = torch.rand(2, length, device=subject.device) < 0.7
        lengths, ends = subject.tensor([length, 1]), subject.tensor([0, length - 1, length + 1])
        inputs = (module, *subject.normal(2, length, 2), real, lengths, ends, length)
        torch.testing.assert_close(compiled(*inputs), three_layouts(*inputs))
    assert counter.frame_count <= 3


def test_every_size_and_number_may_be_symbolic_from_the_start():
    q, k, v, keywords = richest(SUBJECTS[0], "padded").build(SUBJECTS[0].device)
    module = attnpin.Attention(scale=0.3)
    compiled, _ = counted(module, fullgraph=True, dynamic=True)
    assert_same(results(compiled, q, k, v, **keywords), results(module, q, k, v, **keywords))


def test_causal_may_depend_on_a_symbolic_length_and_dropout_is_traced(qkv):
    def attend(q, k, v):
        return attnpin.attention(q, k, v, causal=q.shape[1] > 1, dropout_p=0.5)

    found = []
    for function in (attend, counted(attend, fullgraph=True, dynamic=True)[0]):
        torch.manual_seed(0)
        found.append(results(function, *(x.requires_grad_() for x in qkv)))
    assert_same(*found)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_fake_tensors_need_no_compiler(backend):
    with FakeTensorMode():
        q, ends = torch.ones(5, 2, 16), torch.tensor([0, 2, 5])
        assert attnpin.attention(q, q, q, cu_seqlens_q=ends, policy=backend).shape == q.shape


def operators(counter):
    graph = counter.graphs[-1]
    nodes = (node for part in graph.modules() for node in part.graph.nodes)
    return " ".join(str(node.target) for node in nodes)


def test_a_changed_policy_or_flag_traces_again_and_an_equal_one_does_not(qkv, torch_determinism):
    module = attnpin.Attention("native")
    compiled, counter = counted(module, "eager", fullgraph=True)
    compiled(*qkv)
    module.policy = Policy("NATIVE")
    compiled(*qkv)
    assert counter.frame_count == 1
    assert "attnpin.reference" not in operators(counter)
    module.policy = "reference"
    compiled(*qkv)
    assert "attnpin.reference" in operators(counter)
    torch_determinism(True)
    compiled(*qkv)
    assert counter.frame_count == 3


def test_policies_may_be_passed_in_or_made_inside_and_differ_within_one_graph(qkv):
    def twice(q, k, v, policy):
        made_here = Policy(["flash", "Eager"], exclude="flex", deterministic=True)
        return attnpin.attention(q, k, v, policy=policy), attnpin.attention(
            q, k, v, policy=made_here
        )

    compiled, counter = counted(twice, "eager", fullgraph=True)
    for policy in (
        Policy(invariant=True),
        Policy(invariant=True),
        Policy("sdpa"),
        ["native"],
        None,
    ):
        assert all(map(torch.equal, compiled(*qkv, policy), twice(*qkv, policy)))
    assert counter.frame_count == 4


def test_compiled_code_keeps_the_environment_that_it_traced(monkeypatch, qkv):
    monkeypatch.setenv("ATTNPIN_BACKEND", "reference")
    compiled, counter = counted(attnpin.attention, "eager", fullgraph=True)
    with attnpin.record() as calls:
        first = compiled(*qkv)
    monkeypatch.setenv("ATTNPIN_BACKEND", "flash2")
    assert torch.equal(compiled(*qkv), first)
    assert "attnpin.reference" in operators(counter)
    assert (counter.frame_count, calls) == (1, [])


def test_warnings_are_given_without_breaking_the_graph(monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "maybe")
    monkeypatch.setattr(attnpin.dispatch.routing, "LARGE", 4)
    q = torch.ones(1, 3, 1, 2, dtype=torch.float64)
    compiled, _ = counted(attnpin.attention, "eager", fullgraph=True)
    with pytest.warns(UserWarning, match="NVTE_FUSED_ATTN|slow 'reference'") as caught:
        compiled(q, q, q, softcap=1.0)
    assert len(caught) == 2


def test_errors_keep_their_types_under_default_settings(qkv):
    for keywords, error in [({"policy": "flash2"}, BackendError), ({"policy": "flsh"}, ValueError)]:
        with pytest.raises(error, match="flash"):
            counted(attnpin.attention, "eager")[0](*qkv, **keywords)
    with pytest.raises(Exception, match="device.type is cpu, needs cuda"):  # noqa: RUF043
        counted(attnpin.Attention("flash2"), "eager", fullgraph=True)[0](*qkv)


@pytest.mark.parametrize("subject", [s for s in SUBJECTS if s.device == "cpu"], ids=str)
def test_bad_index_values_raise_from_a_compiled_graph(subject, qkv):
    compiled, counter = counted(attnpin.Attention(subject.backend.name), fullgraph=True)
    compiled(*qkv, kv_lens=torch.tensor([6, 2]))
    with pytest.raises(ValueError, match="kv_lens"):
        compiled(*qkv, kv_lens=torch.tensor([7, 2]))
    assert counter.frame_count == 1


def test_autocast_is_traced(qkv):
    compiled, _ = counted(attnpin.attention, fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(compiled(*qkv), attnpin.attention(*qkv))


class Unpadded(torch.nn.Module):
    def __init__(self, policy=None):
        super().__init__()
        self.attend = attnpin.Attention(policy, causal=True)

    def forward(self, x, mask):
        tokens, indices, cu_seqlens, longest = attnpin.unpad(x, mask)
        out = self.attend(tokens, tokens, tokens, cu_seqlens_q=cu_seqlens, max_seqlen_q=longest)
        return attnpin.pad(out, indices, *mask.shape)


def padded_batch(length):
    generator = torch.Generator().manual_seed(length)
    x = torch.randn(3, length, 2, 16, generator=generator)
    return x, torch.rand(3, length, generator=generator) < 0.6


def test_unpad_attend_and_pad_make_one_graph_for_all_masks_and_lengths():
    compiled, counter = counted(Unpadded())
    for length in range(2, 22):
        x, mask = padded_batch(length)
        found = compiled(x.requires_grad_(), mask)
        expected = attnpin.attention(x, x, x, key_mask=mask, causal=True)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
    assert not counters["graph_break"]
    assert counter.frame_count <= 3


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_export_keeps_the_length_free(backend, strict):
    module, length = Unpadded(backend), torch.export.Dim("length", min=2, max=512)
    shapes = ({1: length}, {1: length})
    program = torch.export.export(module, padded_batch(7), dynamic_shapes=shapes, strict=strict)
    assert torch.equal(program.module()(*padded_batch(12)), module(*padded_batch(12)))


def test_the_operators_pass_opcheck():
    q, k, v, given = Case("padded+cached", features={"sinks", "bias"}, training=True).build()
    lengths = given["kv_lens"]
    tensors = (given["sinks"], None, given["bias"], None, given["key_mask"].bool(), lengths)
    scalars = (0.3, 2.0, 0.0, 3, 0)
    torch.library.opcheck(torch.ops.attnpin.reference, (q, k, v, *tensors, *[None] * 3, *scalars))
    torch.library.opcheck(
        torch.ops.attnpin.check_indices, (None, None, lengths, None, None, None, 2, 2, 12)
    )


def test_numpys_numbers_break_no_graph(qkv):
    module = attnpin.Attention(softcap=np.float32(3), causal=np.True_)

    def attend(q, k, v):
        return module(q, k, v, scale=1 / np.sqrt(q.shape[-1] + 1))

    assert torch.equal(torch.compile(attend, backend="eager", fullgraph=True)(*qkv), attend(*qkv))


def test_a_tight_unpadding_can_be_attended_to_in_one_graph(qkv):
    def attend(q, real):
        x, _, ends, longest = attnpin.unpad(q, real, tight=True)
        return attnpin.attention(x, x, x, cu_seqlens_q=ends, max_seqlen_q=longest)

    given = qkv[0], torch.arange(6) < torch.tensor([[2], [5]])
    compiled = torch.compile(attend, backend="eager", fullgraph=True)
    assert torch.equal(compiled(*given), attend(*given))


def test_flash_attention_code_compiles_once_for_every_length():
    def attend(q, ends):
        rows = q.shape[0]
        return flash_attn_varlen_func(q, q, q, ends, ends, rows, rows, window_size=(rows // 2, 0))

    compiled, counter = counted(attend, "eager", fullgraph=True)
    for rows in range(5, 10):
        given = torch.randn(rows, 2, 8), torch.tensor([0, 2, rows])
        assert torch.equal(compiled(*given), attend(*given))
    assert counter.frame_count == 2  # the first has fixed sizes
