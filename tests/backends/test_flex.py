"""FlexAttention. Each fused kernel costs a C++ compilation, so most cases use a mock."""

import warnings
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from support.cases import FEATURES, LAYOUTS, Case, cases, seeded
from support.conformance import PITFALLS, Subject, check_case
from support.oracle import assert_accurate
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention import flex_attention as torch_flex

import attnpin
from attnpin.backends import flex
from attnpin.backends.adapting import fused_flex
from attnpin.backends.adapting.blocks import BLOCK
from attnpin.backends.registry import BACKENDS
from attnpin.compat.dynamo import constant
from attnpin.dispatch.machines import KNOWN_DEVICES, installation
from attnpin.records.device import Device

H100 = KNOWN_DEVICES["h100"]
ON_CPU = Subject(BACKENDS["flex"])
AS_IF_ON_CPU = Subject(BACKENDS["flex"], pretend=Device("cpu"))
AS_IF_ON_GPU = Subject(BACKENDS["flex"], pretend=H100)

compiles_here = pytest.mark.skipif(
    bool(installation(BACKENDS["flex"]).problem), reason="flex can't be compiled here"
)


def _listed_blocks(tensors, kind, side="kv"):
    counts, indices = tensors[f"{kind}{side}_num_blocks"], tensors[f"{kind}{side}_indices"]
    listed = torch.arange(indices.shape[-1]) < counts[..., None]
    return torch.zeros_like(listed).scatter(-1, indices.long(), listed)


def _like_a_fused_kernel(tensors, settings, deterministic):
    """Our mask and score functions over whole grids, obeying the block lists as a kernel does."""
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    assert min(q.shape[-1], v.shape[-1]) >= 16
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    grid = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij")
    blocks = grid[0], 0, grid[2] // BLOCK, grid[3] // BLOCK
    visible = _listed_blocks(tensors, "")[blocks] & fused_flex._mask_mod(tensors)(*grid)
    for kind in ("", "full_"):
        if f"{kind}q_indices" in tensors:
            assert torch.equal(_listed_blocks(tensors, kind, "q"), _listed_blocks(tensors, kind).mT)
    if "full_kv_indices" in tensors:
        assert not (_listed_blocks(tensors, "") & _listed_blocks(tensors, "full_")).any()
        visible = visible | _listed_blocks(tensors, "full_")[blocks]
    scores = q.double() @ k.mT * settings.scale
    scores = fused_flex._score_mod(tensors, settings.softcap)(scores, *grid)
    visible = visible & ~scores.isneginf()
    blind = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible, -torch.inf).masked_fill(blind, 0)
    out = scores.softmax(-1).masked_fill(blind, 0) @ v
    lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)
    return out.to(q.dtype), lse.float() if settings.lse else None


@pytest.fixture
def handed_over(monkeypatch):
    """Puts a mock in the kernel's place, and collects what it is given."""
    calls = []

    def mock(*arguments):
        calls.append(arguments)
        return _like_a_fused_kernel(*arguments)

    monkeypatch.setattr(flex, "run_fused", mock)
    return calls


@pytest.mark.parametrize("check", PITFALLS)
def test_pitfall(handed_over, check):
    check(AS_IF_ON_GPU)


def test_no_row_of_a_huge_bias_reaches_the_kernel(handed_over):
    q, k, v = (torch.randn(1, n, 1, 16, requires_grad=True) for n in (1, 6, 6))
    AS_IF_ON_GPU(q, k, v, bias=torch.full((1, 1, 1, 6), -1e9)).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 1 / 6))
    assert not handed_over[0][0]["bias"].any()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "subject", [AS_IF_ON_CPU, AS_IF_ON_GPU, replace(AS_IF_ON_GPU, invariant=True)]
)
def test_feature_combinations(handed_over, subject):
    @seeded(40)
    @given(cases(longest=20, features=(*FEATURES, "bias gradient", "alibi_slopes gradient")))
    def check(case):
        check_case(subject, case)

    check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [(-1, -1), (260, 0), (5, 140)])
def test_block_lists_over_several_blocks(handed_over, layout, window):
    lengths = ((270, 400), (130, 129))
    case = Case(layout, lengths, features={"window"}, window=window, padding="left")
    q, k, v, keywords = case.build()
    assert_accurate(AS_IF_ON_GPU, q[..., :1, :], k[..., :1, :], v[..., :1, :], **keywords)


def test_blocks_that_nothing_sees_are_skipped(handed_over):
    q = torch.zeros(1, 4 * BLOCK, 1, 16)
    AS_IF_ON_GPU(q, q, q, window_size=(2 * BLOCK, 0))
    tensors = handed_over[0][0]
    assert tensors["kv_num_blocks"].flatten().tolist()[:4] == [1, 1, 2, 2]
    assert tensors["full_kv_num_blocks"].flatten().tolist()[:4] == [0, 1, 1, 1]


@pytest.mark.parametrize("layout", ["padded", "packed", "paged+packed"])
def test_an_invariant_call_starts_each_sequence_on_a_tile(handed_over, layout):
    q, k, v, keywords = Case(layout, ((5, 21), (3, 18)), causal=True).build()
    replace(AS_IF_ON_GPU, invariant=True)(q, k, v, **keywords)
    tensors, settings, _ = handed_over[0]
    position, first = tensors["key_position"], tensors["first"]
    for b in range(len(position)):
        slots = (position[b] >= 0).nonzero().flatten()
        starts = first[b].unique()
        start = starts[torch.searchsorted(starts, position[b, slots], right=True) - 1]
        assert not ((slots - (position[b, slots] - start)) % fused_flex.INVARIANT_TILE).any()
    assert "full_kv_indices" not in tensors
    assert not settings.autotune
    options = fused_flex.kernel_options(torch.bfloat16, settings.invariant)
    assert options == {"BACKEND": "TRITON", "fwd_BLOCK_M": 16, "fwd_BLOCK_N": 16}


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.exhaustive
@compiles_here
def test_one_fused_kernel_serves_every_length_layout_and_window():
    before = graphs_compiled()
    for step in range(20):
        lengths = ((2 + 15 * step, 2 + 17 * step), (2, 5), *[(3, 2)] * (step % 2))
        layout = ("dense", "padded", "cached", "paged", "padded+cached")[step % 5]
        features = {"window"} if step % 3 else set()
        q, k, v, keywords = Case(layout, lengths, features=features, causal=step % 4 > 0).build()
        keywords.pop("scale", None)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "flex_attention called without torch.compile")
            assert_accurate(ON_CPU, q, k, v, **keywords)
    assert graphs_compiled() - before <= 1


@compiles_here
def test_narrow_heads_with_every_remainder_of_keys():
    """On AVX2, torch's kernel for heads of 16 is wrong when a tile ends in eight keys."""
    for keys in (*range(2, 34), BLOCK + 8):
        q, k, v, _ = Case(lengths=((5, keys), (5, keys)), head_dim=16).build()
        assert_accurate(ON_CPU, q, k, v)


@pytest.mark.parametrize("head_dim", [1, 8, 16, 23])
def test_a_cpu_kernel_never_gets_narrow_heads(handed_over, head_dim):
    """The fault above, for machines whose vectors are too wide to show it."""
    q, k, v, _ = Case(head_dim=head_dim).build()
    assert_accurate(AS_IF_ON_CPU, q, k, v)
    assert handed_over[0][0]["q"].shape[-1] >= 24


@pytest.mark.exhaustive
@compiles_here
def test_the_fused_kernel_with_every_feature():
    features = {"window", "softcap", "sinks", "alibi", "mask", "bias", "grouped", "value_dim"}
    case = Case(
        "padded", ((140, 256), (3, 3)), torch.bfloat16, 23, features=features, window=(90, 9)
    )
    q, k, v, keywords = case.build()
    assert_accurate(ON_CPU, q, k, v, **keywords)


@pytest.mark.exhaustive
@compiles_here
def test_inductor_compiles_a_whole_call_with_symbolic_lengths():
    def attend(q, k, v, **keywords):
        return attnpin.attention(q, k, v, causal=True, policy="flex", **keywords)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for length in (9, 128, 300):
        q, k, v = torch.randn(3, length, 2, 16).clone().unbind()
        for x in (q, k, v):
            torch._dynamo.mark_dynamic(x, 0)
        boundaries = torch.tensor([0, length // 3, length - 2])
        found = compiled(q, k, v, cu_seqlens_q=boundaries)
        expected = attnpin.attention(
            q, k, v, causal=True, cu_seqlens_q=boundaries, policy="reference"
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)
    assert counter.frame_count == 1


def test_each_kind_of_call_has_its_own_allowance_of_compilations():
    settings = fused_flex.Settings(1.0, 0.0, False, False, False)
    functions = [fused_flex._compiled(settings, (kind,)) for kind in range(12)]
    assert len({id(function.__wrapped__.__code__) for function in functions}) == 12


@compiles_here
def test_flex_is_refused_rather_than_unfused_when_compilation_is_off():
    q = torch.zeros(1, 4, 1, 16)
    with torch.compiler.set_stance("force_eager"), pytest.raises(attnpin.BackendError, match="off"):
        ON_CPU(q, q, q)


@pytest.mark.slow
@compiles_here
def test_a_compiler_that_cannot_fuse_gets_a_warning():
    q = torch.zeros(1, 4, 1, 16)
    with pytest.warns(UserWarning, match="'eager' backend runs flex unfused"):
        torch.compile(lambda q: attnpin.attention(q, q, q, policy="flex"), backend="eager")(q)


@pytest.mark.slow
@compiles_here
def test_a_deterministic_policy_refuses_an_autotuning_compiler():
    def attend(q):
        return attnpin.attention(q, q, q, policy=attnpin.Policy("flex", deterministic=True))

    warned = pytest.warns(UserWarning, match="asked to autotune")
    with warned, pytest.raises(Exception, match="asked to autotune"):
        torch.compile(attend, mode="max-autotune", fullgraph=True)(torch.zeros(1, 4, 1, 16))


@pytest.mark.slow
def test_the_gpu_form_traces_and_is_marked_forward_and_backward(monkeypatch):
    """Through torch's own unfused operator, which has a backward on a CPU once let through."""
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    marked = []

    def note_marks(module, inputs):
        for node in module.graph.nodes:
            if "compile_with_inductor" in node.meta.get("custom", {}):
                marked.append(str(node.target))
        return make_boxed_func(module)

    def attend(*operands, **keywords):
        return AS_IF_ON_GPU(*operands, **keywords)

    compiled = torch.compile(attend, backend=aot_autograd(fw_compiler=note_marks), fullgraph=True)
    features = {"sinks", "lse", "softcap", "grouped", "alibi"}
    q, k, v, keywords = Case("padded", causal=True, features=features, training=True).build()
    assert_accurate(compiled, q, k, v, **keywords)
    assert marked.count("flex_attention") == marked.count("flex_attention_backward") == 1


def test_a_self_test_is_fused_even_while_its_caller_is_being_traced(monkeypatch):
    fused = []

    def compile_and_run(tensors, settings):
        fused.append(settings)
        return tensors["q"], None

    @constant
    def self_test():
        q = torch.zeros(1, 4, 1, 16)
        AS_IF_ON_GPU(q, q, q)
        return 1

    monkeypatch.setattr(fused_flex, "_compile_and_run", compile_and_run)
    torch.compile(lambda x: x + self_test(), backend="eager", fullgraph=True)(torch.zeros(1))
    assert len(fused) == 1
