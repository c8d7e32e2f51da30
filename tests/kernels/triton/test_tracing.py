"""The custom operators, under opcheck, Dynamo and export."""

import subprocess
import sys

import pytest
import torch
from support.cases import Case
from support.oracle import results
from torch._dynamo.testing import CompileCounterWithBackend

from attnpin.dispatch.arguments import checked_call
from attnpin.kernels.triton import operators

FEATURES = frozenset({"window", "softcap", "sinks", "lse", "grouped", "value_dim"})


def small(layout, device):
    return Case(layout, head_dim=8, features=FEATURES, training=True).build(device)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["padded", "paged+packed"])
def test_the_forward_operator_passes_opcheck(device, layout):
    q, k, v, keywords = small(layout, device)
    arguments = operators._flatten(checked_call(q, k, v, **keywords))
    torch.library.opcheck(torch.ops.attnpin.triton_attention, (*arguments, False))


@pytest.mark.slow
def test_the_backward_operator_passes_opcheck(device):
    q, k, v, keywords = small("packed", device)
    arguments = operators._flatten(checked_call(q, k, v, **keywords))
    arguments = [x.detach() if torch.is_tensor(x) else x for x in arguments]
    out, lse = torch.ops.attnpin.triton_attention(*arguments, False)
    gradients = torch.ones_like(out), torch.ones_like(lse)
    torch.library.opcheck(
        torch.ops.attnpin.triton_attention_backward, (out, lse, *gradients, *arguments)
    )


@pytest.mark.slow
def test_it_compiles_whole_and_once_for_all_lengths(invariant):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")

    def attend(q, k, v, **keywords):
        return invariant(q, k, v, window_size=(3, 0), **keywords)

    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    compilations = []
    for tokens in (11, 13):
        qkv = [x.requires_grad_() for x in invariant.normal(tokens, 2)]
        keywords = {"cu_seqlens_q": invariant.tensor([0, 4, tokens]), "max_seqlen_q": tokens - 4}
        found, expected = (results(f, *qkv, **keywords) for f in (compiled, attend))
        assert all(torch.equal(found[name], expected[name]) for name in expected)
        compilations.append(counter.frame_count)
    assert compilations[0] == compilations[1] > 0


def test_it_survives_export(subject):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return subject(q, k, v, causal=True)

    qkv = tuple(subject.normal(1, 5, 2))
    program = torch.export.export(Layer(), qkv)
    assert "attnpin.triton_attention" in program.graph_module.code
    assert torch.equal(program.module()(*qkv), Layer()(*qkv))


@pytest.mark.slow
def test_importing_the_backend_does_not_import_triton():
    program = "import sys, attnpin.backends.triton; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
