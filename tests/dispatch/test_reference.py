"""What only `reference` offers: float64, every gradient, bounded memory."""

from functools import partial

import pytest
import torch
from support.cases import FEATURES, LAYOUTS, Case
from support.oracle import assert_accurate
from torch.utils._python_dispatch import TorchDispatchMode

import attnpin
from attnpin.backends.reference import blocks

attend = partial(attnpin.attention, policy="reference")
EVERYTHING = frozenset({*FEATURES, "bias gradient", "alibi_slopes gradient"})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_float64_is_exact_across_blocks(monkeypatch, layout, seed):
    monkeypatch.setattr(blocks, "SCORES_PER_BLOCK", 200)
    lengths = ((9, 11), (7, 3), (0, 2))
    case = Case(layout, lengths, torch.float64, features=EVERYTHING, training=True, seed=seed)
    q, k, v, keywords = case.build()
    assert_accurate(attend, q, k, v, **keywords)


@pytest.mark.parametrize("layout", ["packed", "paged+packed"])
def test_packed_tokens_without_reading_their_boundaries(monkeypatch, layout):
    """The path that a GPU takes: one span, with documents kept apart by the mask alone."""

    def one_span(problem):
        yield 0, problem.q_BHQD.shape[2], slice(0, problem.k_BGKD.shape[2])

    monkeypatch.setattr(blocks.Problem, "spans", one_span)
    for seed in range(3):
        case = Case(layout, ((5, 7), (0, 2), (4, 3)), features=EVERYTHING, training=True, seed=seed)
        q, k, v, keywords = case.build()
        assert_accurate(attend, q, k, v, **keywords)


def test_results_may_be_changed_in_place():
    q = torch.ones(1, 1, 4, requires_grad=True)
    out, lse = attend(q, q, q, cu_seqlens_q=torch.tensor([0, 1]), return_lse=True)
    (out.mul_(2).sum() + lse.mul_(3).sum()).backward()
    assert q.grad.flatten().tolist() == [2 + 3 * 2 * 4**-0.5] * 4


def test_first_and_second_derivatives_with_dropout(monkeypatch):
    monkeypatch.setattr(blocks, "SCORES_PER_BLOCK", 8)
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 3, 2, 2), (1, 4, 1, 2), (1, 4, 1, 2), (2,), (3, 4)]
    inputs = [torch.randn(s, dtype=torch.float64, generator=generator) for s in shapes]

    def dropped(q, k, v, sinks, bias):
        torch.manual_seed(0)
        return attend(q, k, v, sinks=sinks, bias=bias, causal=True, softcap=2.0, dropout_p=0.3)

    inputs = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(dropped, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(dropped, inputs, fast_mode=True)


def test_neither_pass_holds_or_saves_all_the_scores(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **(keywords or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setattr(blocks, "SCORES_PER_BLOCK", 2**14)
    q = torch.randn(1, 512, 2, 4, requires_grad=True)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with Largest() as largest, hooks:
        attend(q, q, q, causal=True).sum().backward()
    assert largest.size == 2**14
    assert sum(x.numel() for x in saved) == 3 * q.numel()


def test_vmap_gives_each_samples_gradient():
    q = torch.randn(3, 1, 5, 2, 4)
    gradient = torch.func.grad(lambda x: attend(x, x, x, causal=True).square().sum())
    torch.testing.assert_close(torch.vmap(gradient)(q), torch.stack([gradient(x) for x in q]))
