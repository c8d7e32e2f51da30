"""Selection from records, for GPUs that aren't here, and on this machine."""

import itertools
import logging
import warnings

import pytest
import torch

import attnpin
from attnpin import BackendError, Policy
from attnpin.backends.base import Installation
from attnpin.backends.registry import BACKENDS
from attnpin.dispatch import routing
from attnpin.dispatch.environment import resolve
from attnpin.dispatch.machines import KNOWN_DEVICES, AssumedMachine
from attnpin.dispatch.selection import choose, decide, refusal
from attnpin.records.names import FAMILIES
from attnpin.records.request import Request

FLASH = FAMILIES["flash"]


def decision(device="h100", policy=None, installed=FLASH, machine=None, **fields):
    resolved = resolve(policy)
    request = Request(KNOWN_DEVICES[device], torch.bfloat16, 128, 128, causal=True)._replace(
        deterministic=resolved.deterministic, invariant=resolved.invariant, **fields
    )
    return decide(request, resolved, machine or AssumedMachine(set(FLASH) - set(installed)))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "flash3"),
        ({"installed": ["flash2"]}, "flash2"),
        ({"device": "a100"}, "flash2"),
        ({"device": "l40s"}, "flash2"),
        ({"device": "b200"}, "flash4"),
        ({"device": "t4", "dtype": torch.float16}, "sdpa_efficient"),
        ({"alibi": True}, "flash2"),
        ({"sinks": True, "training": True}, "flash4"),
        ({"dtype": torch.float64}, "reference"),
        ({"policy": "flash", "device": "a100"}, "flash2"),
        ({"policy": "fused"}, "cudnn"),
        ({"policy": "sdpa", "dtype": torch.float32}, "sdpa_efficient"),
        ({"policy": ["fa2", "fa3"]}, "flash2"),
        ({"policy": ["fa2", "auto"], "installed": ["flash3"]}, "flash3"),
        ({"policy": Policy("flash", exclude=["flash3", "flash4"])}, "flash2"),
        ({"policy": Policy(invariant=True)}, "triton"),
        ({"policy": Policy("flash", invariant=True)}, "flash3"),
        ({"policy": "flash3", "installed": ["flash2"]}, None),
        ({"policy": Policy("fused", deterministic=True), "training": True}, None),
        ({"policy": Policy(invariant=True), "dropout": True}, None),
    ],
    ids=str,
)
def test_the_choice_on_a_gpu(arguments, expected):
    assert decision(**arguments).backend == expected


def test_until_it_has_run_on_a_gpu_triton_comes_after_torchs_own_kernels():
    if "cuda" not in BACKENDS["triton"].run_on:
        for device in ("a100", "l40s", "h100", "b200"):
            assert decision(device, installed=[], training=True).backend in FAMILIES["sdpa"]


def test_learnable_sinks_pinned_to_fused_are_refused_with_what_would_work():
    refused = decision(policy="fused", installed=["flash3"], sinks=True, training=True)
    automatic = decision(installed=["flash3"], sinks=True, training=True)
    assert refused.backend is None
    message = refusal(refused, resolve("fused"))
    assert "cudnn: no sinks" in message
    assert automatic.backend in message.splitlines()[-1]
    assert automatic.backend != "reference"


@pytest.mark.parametrize(
    ("variable", "ruled_out"),
    [
        ("NVTE_FLASH_ATTN", {"flash2", "flash3", "flash4"}),
        ("NVTE_FLASH_ATTN_V2", {"flash2"}),
        ("NVTE_FLASH_ATTN_V3", {"flash3"}),
        ("NVTE_FLASH_ATTN_V4", {"flash4"}),
        ("NVTE_FUSED_ATTN", {"cudnn"}),
        ("NVTE_UNFUSED_ATTN", {"reference"}),
    ],
)
def test_transformer_engines_switches_exclude_and_never_force(monkeypatch, variable, ruled_out):
    before = decision()
    monkeypatch.setenv(variable, "true")
    assert decision() == before
    monkeypatch.setenv(variable, "0")
    rejected = decision().rejected
    assert {name for name in rejected if f"excluded by {variable}=0" in rejected[name]} == ruled_out


@pytest.mark.parametrize("backend", ["auto", "flash", ["flash2", "triton"], ["flex", "triton"]])
@pytest.mark.parametrize("device", ["a100", "h100", "b200"])
def test_an_invariant_choice_is_one_backend_or_an_error(device, backend):
    policy = resolve(Policy(backend, invariant=True))
    uses = [{"layout": name} for name in ("dense", "padded", "cached", "packed")]
    uses += [{"layout": "paged", "page_size": 16}, {"lse": True}, {"mask": True}, {"causal": True}]
    for sinks in (False, True):
        base = Request(KNOWN_DEVICES[device], torch.bfloat16, 128, 128, sinks=sinks)
        base = base._replace(deterministic=True, invariant=True)
        chosen = {
            choose(base._replace(training=training, **use), policy, AssumedMachine())
            for use, training in itertools.product(uses, (False, True))
        }
        assert len(chosen - {None}) <= 1


def test_what_the_invariant_choice_cannot_do_is_an_error_though_another_could():
    policy = Policy(["flash2", "triton"], invariant=True)
    assert decision(policy=policy, training=True).backend == "flash2"
    refused = decision(policy=policy, training=True, lse=True)
    assert refused.backend is None
    assert "never changes backend" in refused.rejected["triton"][0]


def test_a_failed_self_test_rules_a_backend_out():
    class Flaky(AssumedMachine):
        def self_test(self, backend, request):
            return "decoding changed bits" if backend.name == "flash3" else None

    found = decision(policy=Policy(["flash3", "flash2"], invariant=True), machine=Flaky())
    assert found.backend == "flash2"
    assert found.rejected["flash3"] == ["failed the invariance self-test: decoding changed bits"]
    assert decision(policy="flash3", machine=Flaky()).backend == "flash3"


def test_a_pin_never_falls_back(qkv):
    with pytest.raises(BackendError, match=r"(?s)flash2: device.type is cpu.*would work.*native"):
        attnpin.attention(*qkv, policy="flash2")
    explained = attnpin.explain(*qkv, policy="flash2")
    assert explained.backend is None
    assert set(explained.rejected) == set(BACKENDS)


def test_a_decision_prints_as_a_table_of_every_backend(qkv):
    rows = {line.split()[0]: line for line in str(attnpin.explain(*qkv)).splitlines()[2:]}
    assert set(BACKENDS) <= set(rows)
    assert rows["native"].split() == ["native", "chosen"]
    assert rows["reference"].split() == ["reference", "fits"]
    assert "needs cuda" in rows["cudnn"]


def test_a_call_looks_for_no_package_that_it_cannot_use(monkeypatch, qkv):
    looked_for = []
    routing.forget()
    for backend in BACKENDS.values():
        monkeypatch.setattr(
            backend, "installation", lambda b=backend: looked_for.append(b.name) or Installation()
        )
    attnpin.attention(*(x.double() for x in qkv), softcap=2.0)
    assert looked_for == ["reference"]


def test_a_backend_that_breaks_while_being_looked_for_is_only_unavailable(monkeypatch, qkv):
    def explode():
        raise OSError("undefined symbol: _ZN3c10")

    routing.forget()
    monkeypatch.setattr(BACKENDS["native"], "installation", explode)
    found = attnpin.explain(*qkv)
    assert found.backend == "sdpa_flash"
    assert "undefined symbol" in found.rejected["native"][0]


@pytest.mark.parametrize("warn_only", [False, True])
def test_torchs_flag_turns_determinism_on_at_any_time(qkv, torch_determinism, warn_only):
    module = attnpin.Attention(Policy(deterministic=False))
    with attnpin.record() as calls:
        for on in (False, True, False):
            torch_determinism(on, warn_only=warn_only)
            module(*qkv)
    assert [call.request.deterministic for call in calls] == [False, True, False]


def test_auto_warns_once_of_a_large_input_on_reference(monkeypatch, qkv):
    q, k, v = (x.double() for x in qkv)
    with warnings.catch_warnings(action="error"):
        attnpin.attention(q, k, v, softcap=2.0)
        monkeypatch.setattr(routing, "LARGE", 2 * 4 * 6 * 6)
        attnpin.attention(q, k, v, softcap=2.0, policy="reference")
    with pytest.warns(UserWarning, match=r"(?s)slow 'reference'.*float64") as caught:
        [attnpin.attention(q, k, v, softcap=2.0, causal=causal) for causal in (False, True)]
    assert len(caught) == 1


def test_each_new_decision_is_logged(caplog, qkv):
    routing.forget()
    with caplog.at_level(logging.DEBUG, logger="attnpin"):
        attnpin.attention(*qkv, causal=True)
        attnpin.attention(*qkv, causal=True)
    choice, table = caplog.records
    assert choice.getMessage() == "native runs: cpu, float32, dense, head_dim 16, causal"
    assert "needs cuda" in table.getMessage()
