"""`attnpin doctor`, `explain` and `env`, and what all commands share."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from attnpin.backends.base import Installation
from attnpin.backends.registry import BACKENDS
from attnpin.cli.main import COMMANDS, app
from attnpin.dispatch import routing
from attnpin.kernels.cpu import core

H100 = "explain --device h100 --assume-installed flash2,flash3 --dtype bfloat16 --head-dim 128"


def run(line, status=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def answer(line, status=0):
    return json.loads(run(f"{line} --json", status).stdout)


@pytest.mark.parametrize("command", [command.__name__ for command in COMMANDS])
def test_every_command_has_help_and_json(command):
    assert "--json" in run(f"{command} --help").stdout


def test_explain_answers_for_another_machine():
    assert answer(H100)["backend"] == "flash3"
    found = answer(f"{H100} --sinks --training --invariant")
    assert found["backend"] == "triton"
    assert "sinks" in found["rejected"]["flash3"][0]
    assert found["rejected"]["flash4"] == ["unavailable: not assumed to be installed"]


def test_explain_reads_the_environment_as_a_call_would(monkeypatch):
    monkeypatch.setenv("NVTE_FLASH_ATTN_V3", "False")
    monkeypatch.setenv("NVTE_FUSED_ATTN", "perhaps")
    monkeypatch.setenv("ATTNPIN_DETERMINISTIC", "1")
    result = run(f"{H100} --json")
    found = json.loads(result.stdout)
    assert (found["backend"], found["request"]["deterministic"]) == ("flash2", True)
    assert result.stderr.startswith("warning: NVTE_FUSED_ATTN=perhaps")
    assert not answer(f"{H100} --no-deterministic")["request"]["deterministic"]


def test_explain_fails_when_nothing_fits():
    assert answer(f"{H100} --backend fused --sinks", status=1)["backend"] is None


def test_explain_answers_for_this_machine():
    assert "native          chosen" in run("explain --device cpu --causal").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain --device h900", "choose from .*h100"),
        ("explain --dtype int8", "--dtype is 'int8'"),
        ("explain --layout ragged", "--layout is 'ragged'"),
        ("explain --page-size 16", "--layout paged"),
        ("explain --layout paged --training", "no gradients"),
        ("explain --assume-installed flsh3", "Did you mean 'flash3'"),
        ("explain --invariant --no-deterministic", "implies determinism"),
        ("env --backend native", "can't be told to run"),
        ("env --backend fused --invariant", "needs FlashAttention"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(line, message):
    result = run(line, status=2)
    assert not result.stdout
    pytest.LineMatcher(result.stderr.splitlines()).re_match_lines([f"error: .*{message}"])
    assert len(result.stderr.splitlines()) == 1


def test_env_prints_what_a_shell_can_evaluate():
    result = run("env --backend flash3 --deterministic")
    script = f"{result.stdout}\necho $NVTE_FLASH_ATTN_V2 $NVTE_FLASH_ATTN_V3 $ATTNPIN_BACKEND"
    assert subprocess.check_output(["sh", "-c", script], text=True) == "0 1 flash3\n"
    assert "--attention-backend flash --deterministic-mode" in result.stdout
    assert "Older TransformerEngine" in result.stderr
    assert answer("env --backend fused")["flags"] == ["--attention-backend", "fused"]


def test_doctor_says_why_a_backend_is_broken_and_how_to_fix_it(monkeypatch):
    broken = Installation("2.8.3", "ImportError: [undefined] symbol", "rebuild it")
    monkeypatch.setattr(BACKENDS["flash2"], "installation", lambda: broken)
    monkeypatch.setenv("ATTNPIN_EXCLUDE", "flex")
    routing.forget()
    report = answer("doctor")
    states = {name: backend["state"] for name, backend in report["backends"].items()}
    assert (states["native"], states["flash2"], states["flex"]) == (
        "ready",
        "unavailable",
        "excluded",
    )
    assert report["versions"]["torch"] == version("torch")
    text = run("doctor").stdout
    for expected in ("[undefined] symbol", "to fix: rebuild it", "ATTNPIN_EXCLUDE=flex"):
        assert expected in text


@pytest.mark.parametrize("run_on", [(), ("cuda",)])
def test_doctor_says_whether_a_backend_has_run_on_a_gpu(monkeypatch, run_on):
    monkeypatch.setattr(type(BACKENDS["triton"]), "run_on", run_on)
    expected = "tested on a GPU" if run_on else "has not been run on a GPU"
    assert answer("doctor")["backends"]["triton"]["hardware"] == expected


def test_doctor_reports_a_bad_variable_and_goes_on(monkeypatch):
    monkeypatch.setenv("ATTNPIN_BACKEND", "nativ")
    report = answer("doctor", status=1)
    assert "Did you mean 'native'" in report["problems"][0]
    assert set(report["backends"]) == set(BACKENDS)


@pytest.mark.slow
def test_the_package_runs_as_a_program():
    line = [sys.executable, "-m", "attnpin", "explain", "--backend", "flsh"]
    result = subprocess.run(line, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert result.stderr.startswith("error: backend names an unknown backend")


def test_explain_takes_a_device_as_nvidia_smi_names_it():
    for name, known in (("NVIDIA-A100-SXM4-80GB", "a100"), ("GeForce-RTX-4090", "rtx4090")):
        assert answer(f"explain --device {name}") == answer(f"explain --device {known}")


def test_explain_refuses_a_call_that_attention_would():
    assert "--mask" in run("explain --layout Packed --mask", status=2).stderr


def test_doctor_names_the_instruction_set_and_survives_a_bad_one(monkeypatch, request):
    name = core.kernels().name
    assert f"CPU instruction set: {name}" in run("doctor").stdout
    request.addfinalizer(core._chosen.cache_clear)
    core._chosen.cache_clear()
    monkeypatch.setenv("ATTNPIN_CPU_ISA", "mmx")
    monkeypatch.setenv("NVTE_FUSED_ATTN", "perhaps")
    report = answer("doctor", status=1)
    assert report["instruction_set"]["in_use"] is None
    assert name in report["instruction_set"]["available"]
    assert report["problems"][0].startswith("NVTE_FUSED_ATTN=perhaps")
    assert report["problems"][1].startswith("ATTNPIN_CPU_ISA is 'mmx'")


@pytest.mark.parametrize("command", ["doctor", "explain"])
def test_a_package_that_prints_on_import_spoils_no_json(monkeypatch, command):
    monkeypatch.setattr(BACKENDS["flash2"], "installation", lambda: print("hi") or Installation())
    routing.forget()
    assert answer(command)
