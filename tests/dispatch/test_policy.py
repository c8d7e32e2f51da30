"""Policies, the names in them, and what the environment adds."""

import dataclasses
import os
import pickle
import warnings

import pytest

import attnpin
from attnpin import BackendError, Policy
from attnpin.dispatch.environment import resolve


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("FA2", "flash2"),
        ("fa3", "flash3"),
        ("Flash_Attention_4", "flash4"),
        ("FUSED", "cudnn"),
        ("unfused", "reference"),
        ("local", "reference"),
        ("eager", "reference"),
        ("flex_attention", "flex"),
        (" Flash ", "flash"),
        (["fa3", "SDPA", "flash3"], ("flash3", "sdpa")),
        ("fa3, sdpa", ("flash3", "sdpa")),
    ],
)
def test_names_that_people_type(typed, ours):
    assert Policy(typed).backend == ours


def test_a_policy_is_frozen_hashable_and_picklable():
    policy = Policy(["fa3", "sdpa"], exclude=["flex", "fused"], invariant=True)
    assert {policy} == {Policy(("flash3", "sdpa"), exclude=("cudnn", "flex"), invariant=True)}
    assert pickle.loads(pickle.dumps(policy)) == policy
    assert pickle.loads(pickle.dumps(resolve(policy))) == resolve(policy)
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.backend = "flex"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"backend": "refrence"}, ValueError, "'refrence'. Did you mean 'reference'"),
        ({"exclude": ["cudn"]}, ValueError, "exclude names an unknown.*'cudnn'"),
        ({"backend": []}, ValueError, "backend is empty"),
        ({"backend": 3}, TypeError, "backend is 3"),
        ({"backend": [None]}, TypeError, "backend holds None"),
        ({"backend": {"flex", "cudnn"}}, TypeError, "no order"),
        ({"backend": "fa2", "exclude": "flash"}, ValueError, "flash2.*rules out flash"),
        ({"exclude": "auto"}, ValueError, "leave nothing"),
        ({"deterministic": "no"}, TypeError, "deterministic is 'no'"),
        ({"invariant": True, "deterministic": False}, ValueError, "implies determinism"),
    ],
)
def test_a_bad_policy_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        Policy(**arguments)


def test_unset_means_auto_and_off():
    assert resolve().policy == Policy("auto", deterministic=False, invariant=False)


def test_code_beats_the_environment_and_exclusions_add_up(monkeypatch, qkv):
    monkeypatch.setenv("ATTNPIN_BACKEND", "Eager")
    monkeypatch.setenv("ATTNPIN_EXCLUDE", "sdpa, flex")
    monkeypatch.setenv("ATTNPIN_DETERMINISTIC", "1")
    assert attnpin.explain(*qkv).backend == "reference"
    assert attnpin.explain(*qkv, policy="auto").backend == "native"
    assert attnpin.explain(*qkv, policy=Policy("auto", exclude="native")).backend == "reference"
    assert resolve().deterministic
    assert not resolve(Policy(deterministic=False)).deterministic


@pytest.mark.parametrize(
    ("value", "on"),
    [
        *((value, True) for value in ("1", "true", "YES", " On ", '"True"', "' 1'")),
        *((value, False) for value in ("0", "False", "no", "OFF\r\n", "", '""')),
    ],
)
def test_switches_take_the_usual_spellings(monkeypatch, value, on):
    monkeypatch.setenv("ATTNPIN_INVARIANT", value)
    with warnings.catch_warnings(action="error"):
        assert resolve().invariant is resolve().deterministic is on


def test_any_other_value_warns_once_and_is_ignored(monkeypatch, qkv):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "maybe")
    with pytest.warns(UserWarning, match="NVTE_FUSED_ATTN=maybe") as caught:
        resolved = [resolve(policy) for policy in (None, None, "reference")]
    assert len(caught) == 1
    assert resolved[0].switched_off == ()


@pytest.mark.parametrize("variable", ["ATTNPIN_BACKEND", "ATTNPIN_EXCLUDE"])
def test_an_unknown_name_in_a_variable_is_an_error_with_a_suggestion(monkeypatch, qkv, variable):
    monkeypatch.setenv(variable, "nativ")
    with pytest.raises(ValueError, match=f"{variable} .*Did you mean 'native'"):
        attnpin.attention(*qkv)


def test_a_pin_that_a_variable_excludes_names_both(monkeypatch, qkv):
    monkeypatch.setenv("ATTNPIN_EXCLUDE", "reference")
    with pytest.raises(BackendError, match=r"(?s)backend='reference'.*ATTNPIN_EXCLUDE=reference"):
        attnpin.attention(*qkv, policy="reference")
    monkeypatch.setenv("ATTNPIN_BACKEND", "reference")
    with pytest.raises(BackendError, match=r"(?s)ATTNPIN_BACKEND=reference.*ATTNPIN_EXCLUDE"):
        attnpin.attention(*qkv)


def test_invariance_from_the_environment_against_determinism_switched_off(monkeypatch):
    monkeypatch.setenv("ATTNPIN_INVARIANT", "1")
    with pytest.warns(UserWarning, match="deterministic=False, which wins"):
        assert not resolve(Policy(deterministic=False)).invariant
    monkeypatch.setenv("ATTNPIN_DETERMINISTIC", "0")
    assert resolve(Policy(invariant=True)).deterministic
    with pytest.raises(ValueError, match=r"ATTNPIN_INVARIANT.*ATTNPIN_DETERMINISTIC"):
        resolve()


def test_other_libraries_switches(monkeypatch, qkv):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    monkeypatch.setenv("DISABLE_TORCHTITAN_FLEX_MAX_AUTOTUNE", "true")
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    before = dict(os.environ)
    decision = attnpin.explain(*qkv, policy="reference")
    assert decision.backend == "reference"  # the backend switches apply on CUDA only
    assert decision.request.deterministic
    assert not decision.request.autotune
    assert dict(os.environ) == before


def test_a_module_reads_the_environment_once_and_a_bare_call_every_time(monkeypatch, qkv):
    monkeypatch.setenv("ATTNPIN_BACKEND", "reference")
    module = attnpin.Attention()
    monkeypatch.setenv("ATTNPIN_BACKEND", "native")
    with attnpin.record() as calls:
        module(*qkv)
        attnpin.attention(*qkv)
    assert [call.backend for call in calls] == ["reference", "native"]


@pytest.mark.parametrize("names", ["'fa2', 'sdpa'", "fa2 sdpa", '"FA2,sdpa,"'])
def test_a_variable_may_list_names_with_quotes_or_spaces(monkeypatch, names):
    monkeypatch.setenv("ATTNPIN_BACKEND", names)
    assert attnpin.Attention().policy.backend == ("flash2", "sdpa")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("flash_attn", "flash"), ("flash-attn-3", "flash3"), ("FlexAttention", "flex")],
)
def test_a_suggestion_invents_no_generation(typed, meant):
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        attnpin.Policy(typed)
