"""Megatron-style flags in, and TransformerEngine's settings out."""

import argparse
import enum
import pickle
import subprocess
import sys

import pytest
import torch

from attnpin import Policy
from attnpin.dispatch.environment import resolve
from attnpin.dispatch.machines import KNOWN_DEVICES, AssumedMachine
from attnpin.dispatch.selection import choose
from attnpin.integrations.megatron import add_arguments, launch_settings, policy_from_args
from attnpin.records.request import Request

AttnBackend = enum.Enum("AttnBackend", ["flash", "fused", "unfused", "local", "auto"])
# What Megatron asserts of NVTE_FLASH_ATTN, NVTE_FUSED_ATTN and NVTE_UNFUSED_ATTN.
MEGATRON_CHECK = {"flash": "100", "fused": "010", "unfused": "001", "local": "000", "auto": "111"}


def megatrons_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--attention-backend", type=AttnBackend.__getitem__, default=AttnBackend.auto
    )
    parser.add_argument("--flash-attention-version", type=int)
    parser.add_argument("--attention-dropout", type=float, default=0.1)
    parser.add_argument("--spec")
    for flag in ("--deterministic-mode", "--batch-invariant-mode", "--use-flash-attn", "--bf16"):
        parser.add_argument(flag, action="store_true")
    return parser


def parsed(parser, line):
    return policy_from_args(add_arguments(parser).parse_args(line.split()))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", Policy()),
        ("--attention-backend FA3,fused", Policy(["flash3", "cudnn"])),
        ("--attention-exclude flex --attention-invariant", Policy(exclude="flex", invariant=True)),
        ("--no-attention-deterministic", Policy(deterministic=False)),
    ],
)
def test_our_flags(line, expected):
    assert parsed(argparse.ArgumentParser(), line) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", Policy()),
        ("--attention-backend fused --deterministic-mode", Policy("cudnn", deterministic=True)),
        ("--attention-backend flash --flash-attention-version 3", Policy("flash3")),
        ("--use-flash-attn --batch-invariant-mode", Policy("flash", invariant=True)),
    ],
)
def test_megatrons_own_flags(line, expected):
    assert parsed(megatrons_parser(), line) == expected


@pytest.mark.parametrize(
    "line",
    [
        "--attention-backend fused --use-flash-attn",
        "--attention-backend unfused --flash-attention-version 2",
        "--deterministic-mode --no-attention-deterministic",
    ],
)
def test_flags_that_contradict_each_other_are_refused(line):
    with pytest.raises(ValueError, match="Drop one of the two"):
        parsed(megatrons_parser(), line)


def test_a_misspelt_backend_stops_the_parser_with_a_suggestion(capsys):
    with pytest.raises(SystemExit):
        parsed(argparse.ArgumentParser(), "--attention-backend fusd")
    assert "Did you mean 'fused'" in capsys.readouterr().err


def test_a_policy_reaches_a_new_process_whole():
    line = "--attention-backend fa3,native --attention-exclude flex --attention-invariant"
    policy = parsed(argparse.ArgumentParser(), line)
    program = "import pickle, sys; print(repr(pickle.load(sys.stdin.buffer)))"
    worker = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(policy), capture_output=True, check=True
    )
    assert worker.stdout.decode().strip() == repr(policy)


@pytest.mark.parametrize("backend", [*MEGATRON_CHECK, "flash2", "FA3", "flash4"])
def test_the_settings_pass_megatrons_own_check(backend):
    variables, flags, _ = launch_settings(backend, deterministic=True)
    args = megatrons_parser().parse_args(flags)
    switches = "".join(variables[f"NVTE_{kind}_ATTN"] for kind in ("FLASH", "FUSED", "UNFUSED"))
    assert switches == MEGATRON_CHECK[args.attention_backend.name]
    assert args.deterministic_mode
    assert args.spec == ("local" if backend == "local" else None)
    assert variables["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] == "0"
    assert variables["NCCL_ALGO"] == "Ring"


@pytest.mark.parametrize("generation", ["flash2", "flash3", "flash4"])
def test_the_settings_leave_one_generation(monkeypatch, generation):
    settings = launch_settings(generation)
    for name, value in settings.variables.items():
        if name.startswith("NVTE_"):
            monkeypatch.setenv(name, value)
    request = Request(KNOWN_DEVICES["h100"], torch.bfloat16, 128, 128)
    assert choose(request, resolve("flash"), AssumedMachine()) == generation
    assert "Older TransformerEngine releases ignore" in settings.warnings[0]


def test_invariance_sets_what_megatrons_mode_asserts():
    args = megatrons_parser().parse_args(launch_settings("flash4", invariant=True).flags)
    assert (args.flash_attention_version, args.attention_dropout, args.bf16) == (4, 0, True)
    assert policy_from_args(args) == Policy("flash4", deterministic=True, invariant=True)
    assert "FlashAttention 3 or 4" in launch_settings("flash2", invariant=True).warnings[-1]
    with pytest.raises(ValueError, match="Choose flash3 or flash4"):
        launch_settings("fused", invariant=True)


def test_settings_may_come_as_a_dictionary():
    settings = {"attention_backend": "flash", "flash_attention_version": 3}
    assert policy_from_args(settings).backend == "flash3"
    with pytest.raises(ValueError, match="flash_attention_version is 7; it must be 2, 3 or 4"):
        policy_from_args(settings | {"flash_attention_version": 7})
