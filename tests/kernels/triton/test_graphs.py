"""CUDA graphs: a captured call replays with new values, lengths and pages, and eager's bits."""

from functools import partial

import pytest
import torch
from support.cases import LAYOUTS, Case
from support.guarantee import same_bits

import attnpin
from attnpin.kernels.triton.records import SEGMENT
from attnpin.ops.norms import rms_norm
from attnpin.ops.products import linear

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
POLICY = attnpin.Policy("triton", invariant=True)


def assert_replays(step, change_inputs):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        before = [x.detach().clone() for x in step()]  # which also compiles the kernels
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    with torch.no_grad():
        change_inputs()
    graph.replay()
    assert not same_bits(captured[0].detach(), before[0])
    for replayed, eager in zip(captured, step(), strict=True):
        assert same_bits(replayed.detach(), eager.detach())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention(layout):
    features = frozenset({"grouped", "window", "sinks"})
    case = Case(layout, ((90, 200), (3, 70)), torch.bfloat16, 64, True, features, (80, 0), True)
    q, k, v, keywords = case.build("cuda")

    def step():
        out = attnpin.attention(q, k, v, policy=POLICY, **keywords)
        return [out, *(torch.autograd.grad(out, (q, k, v), out) if out.requires_grad else ())]

    def change_inputs():
        q.normal_()
        if "kv_lens" in keywords:
            keywords["kv_lens"].sub_(9)
        if "key_mask" in keywords:
            keywords["key_mask"][:, :11] = 0
        if "block_table" in keywords:
            keywords["block_table"][:, 0] = 0
        if "cu_seqlens_q" in keywords:
            keywords["cu_seqlens_q"][-1:].sub_(1)

    assert_replays(step, change_inputs)


@pytest.mark.parametrize("window", [(-1, 0), (2 * SEGMENT, 0)], ids=str)
def test_a_split_step_replays_with_more_segments_than_it_was_captured_with(window):
    lengths = ((1, 5 * SEGMENT), (1, 3 * SEGMENT + 7))
    features = frozenset({"grouped", "window", "lse"})
    case = Case("paged+packed", lengths, torch.bfloat16, 128, True, features, window, page_size=16)
    q, k, v, keywords = case.build("cuda")
    full = keywords["kv_lens"].clone()
    keywords["kv_lens"].fill_(9)
    step = partial(attnpin.attention, q, k, v, policy=POLICY, **keywords)
    assert_replays(step, partial(keywords["kv_lens"].copy_, full))


def test_the_invariant_operators():
    x, weight = torch.randn(2, 256, 256, device="cuda", dtype=torch.bfloat16)
    tokens = torch.arange(256, device="cuda")

    def step():
        return [attnpin.logprobs(linear(rms_norm(x, None, 1e-6), weight), tokens)]

    assert_replays(step, x.normal_)
