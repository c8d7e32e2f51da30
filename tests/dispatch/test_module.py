"""`Attention`, `record`, and importing the package."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnpin


def test_forward_overrides_the_defaults(qkv):
    module = attnpin.Attention("reference", causal=True, softcap=3.0)
    expected = attnpin.attention(*qkv, softcap=3.0, policy="reference")
    assert torch.equal(module(*qkv, causal=False), expected)
    with attnpin.record() as calls:
        module(*qkv, policy="native")
        module(*qkv, policy=None)
    assert [(call.backend, call.request.causal) for call in calls] == [
        ("native", True),
        ("reference", True),
    ]


@pytest.mark.parametrize(
    "default", [{"window_size": 4}, {"scale": "x"}, {"dropout_p": 2}, {"sinks": [0.0]}]
)
def test_a_bad_default_is_refused_when_the_module_is_built(default):
    with pytest.raises((TypeError, ValueError), match=next(iter(default))):
        attnpin.Attention(**default)


def test_a_warning_blames_the_callers_line(monkeypatch, qkv):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "perhaps")
    with pytest.warns(UserWarning, match="perhaps") as caught:
        attnpin.Attention("native")(*qkv)
    assert caught[0].filename == __file__


def test_tensor_defaults_belong_to_the_module(qkv):
    sinks = torch.nn.Parameter(torch.zeros(4))
    module = attnpin.Attention(sinks=sinks, alibi_slopes=torch.ones(4))
    module(*qkv).sum().backward()
    assert sinks.grad.count_nonzero() == 4
    assert list(module.state_dict()) == ["sinks"]
    assert module.to("meta")(*(x.to("meta") for x in qkv)).is_meta


def test_default_dropout_applies_in_training_mode_only(qkv):
    module = attnpin.Attention(dropout_p=0.5)
    plain = attnpin.attention(*qkv)
    assert not torch.allclose(module(*qkv), plain)
    assert torch.equal(module.eval()(*qkv), plain)
    assert not torch.allclose(module(*qkv, dropout_p=0.5), plain)


def test_a_copy_keeps_the_policy_that_was_resolved(monkeypatch, qkv):
    monkeypatch.setenv("ATTNPIN_BACKEND", "reference")
    module = attnpin.Attention(causal=True)
    monkeypatch.delenv("ATTNPIN_BACKEND")
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.policy.backend == "reference"
        assert repr(twin) == "Attention(backends=('reference',), causal=True)"


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_runs_on_the_backend_of_the_forward_pass(monkeypatch, qkv, reentrant):
    q, k, v = qkv
    module = attnpin.Attention("reference")
    with attnpin.record() as calls:
        out = checkpoint(
            lambda q: module(q, k, v).sin(), q.requires_grad_(), use_reentrant=reentrant
        )
        monkeypatch.setenv("ATTNPIN_BACKEND", "native")
        out.sum().backward()
    assert [call.backend for call in calls] == ["reference", "reference"]


def test_records_nest_and_hold_only_calls_that_ran(qkv):
    with attnpin.record() as outer:
        attnpin.explain(*qkv)
        with pytest.raises(ValueError, match="kv_lens"), attnpin.record() as inner:  # noqa: PT012
            attnpin.attention(*qkv, policy="reference")
            attnpin.attention(*qkv, kv_lens=torch.tensor([7, 7]))
        attnpin.attention(*qkv)
    attnpin.attention(*qkv)
    assert inner == [attnpin.explain(*qkv, policy="reference")]
    assert [call.backend for call in outer] == ["reference", "native"]


def test_a_record_sees_other_threads_unless_they_keep_their_own(qkv):
    def recorded(policy):
        with attnpin.record() as own:
            attnpin.attention(*qkv, policy=policy)
        return [call.backend for call in own]

    with attnpin.record() as calls, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(recorded, ["native", "reference"])) == [["native"], ["reference"]]
        pool.submit(attnpin.attention, *qkv, policy="sdpa").result()
    assert [call.backend for call in calls] == ["sdpa_flash"]


def test_importing_and_calling_load_no_optional_package():
    program = (
        "import sys, torch\n"
        "from attnpin import *\n"
        "q = torch.ones(1, 2, 1, 8, requires_grad=True)\n"
        "for policy in ('auto', 'reference'):\n"
        "    attention(q, q, q, kv_lens=torch.tensor([2]), policy=policy).sum().backward()\n"
        "heavy = {'transformers', 'trl', 'triton', 'matplotlib', 'typer', 'torch._dynamo'}\n"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_public_name_resolves():
    for name in (*attnpin.__all__, *attnpin._LAZY):
        assert name in dir(attnpin)
        assert getattr(attnpin, name) is not None
    assert not hasattr(attnpin, "flash_attn_func")
