"""As much of `make gpu-check` as runs without a GPU."""

import importlib
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from attnpin.bench.gpu.__main__ import SUITES

SCRIPT = Path(__file__).parents[3] / "scripts" / "gpu_check"
VERSIONS = {"transformers": "5.27.1", "vllm": "0.35.0"}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT)
    yield importlib.import_module
    for path in SCRIPT.glob("[a-z]*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def program(load, monkeypatch, tmp_path):
    """The program, about to be run with `tmp_path` for its output."""
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--output", str(tmp_path)])
    spec = importlib.util.spec_from_file_location("gpu_check", SCRIPT / "__main__.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def runner(load, tmp_path):
    runner = load("running").Runner(tmp_path, tmp_path, time.monotonic() + 300)
    runner.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return runner


def test_without_a_gpu_it_says_so(program, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert program.main() == 2
    assert "No GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.fixture
def pretend(program, load, monkeypatch, tmp_path):
    """Runs the program with steps that only note the report as they found it."""
    found, given = {}, {}

    def step(runner, name, arguments, limit):
        found[name] = json.loads((tmp_path / "report.json").read_text())
        machine = {"backends": ["flex", "triton", "cudnn"], "versions": given["versions"]}
        details = machine if name == "machine" else {}
        return load("running").Result(name, given.get(name, "passed"), 1, "", details)

    def run(*arguments, statuses=(), versions=VERSIONS):
        given.update(statuses, versions=versions)
        monkeypatch.setattr(sys, "argv", [*sys.argv, *arguments])
        return program.main(), found, json.loads((tmp_path / "report.json").read_text())

    for kind in ("python", "script", "printer", "pytest"):
        monkeypatch.setattr(program.Runner, kind, step)
    monkeypatch.setattr(program, "missing_gpu", lambda: None)
    return run


def test_a_failed_step_stops_nothing_and_the_report_grows_as_it_goes(pretend, capsys):
    status, found, report = pretend(statuses={"parity": "failed"})
    assert (status, report["qualified"]) == (1, False)
    assert "NOT qualified" in capsys.readouterr().out
    order = ["parity", "triton kernels", "vllm", "flex conformance", "dense speed", "kernel speed"]
    assert [name for name in found if name in order] == order
    assert list(found)[-1] == "tune"
    midway = {step["name"]: step["status"] for step in found["vllm"]["steps"]}
    assert [midway[name] for name in order[:3]] == ["failed", "passed", "unfinished"]
    assert not any(report["qualified"] for report in found.values())


@pytest.mark.parametrize(
    ("name", "status", "qualified"),
    [
        ("experts speed", "timed out", True),
        ("experts speed", "failed", False),
        ("triton kernels", "timed out", False),
    ],
)
def test_only_a_speed_may_go_unmeasured(pretend, capsys, name, status, qualified):
    exit_status, _, report = pretend(statuses={name: status})
    assert (exit_status, report["qualified"]) == (int(not qualified), qualified)
    hint = f'ARGS="{name.replace(" ", "-")} --output'
    assert (hint in capsys.readouterr().out) == (status == "timed out")


def test_hybrids_are_skipped_where_they_cannot_be_pinned(pretend, capsys):
    status, found, _ = pretend(versions={"transformers": "5.17.0"})
    assert status == 0
    assert "experts speed" in found
    assert not any("hybrid" in name or "vllm" in name for name in found)
    assert "needs transformers 5.27" in capsys.readouterr().out


def test_a_step_runs_alone_and_qualifies_nothing(pretend):
    status, found, report = pretend("dense-speed")
    assert (status, list(found)) == (0, ["build", "machine", "dense speed"])
    assert not report["qualified"]


def test_a_phase_runs_alone(pretend):
    _, found, _ = pretend("speed")
    assert {"dense warm-up", "hybrid sampling", "tune"} <= set(found)
    assert "parity" not in found


def test_an_unknown_step_is_refused(pretend, capsys):
    assert pretend("sped")[0] == 2
    assert "dense-speed" in capsys.readouterr().err


def test_the_default_run_ends_within_ten_minutes(program, load):
    assert program.arguments().seconds + load("running").GRACE_SECONDS < 570


def all_steps(program):
    stages = program.stages(["triton"], VERSIONS, False)
    return {step.name: step for stage in stages for step in stage.steps}


def test_its_suites_exist(program):
    commands = [step.arguments for step in all_steps(program).values()]
    words = [word.removeprefix("--ignore=") for command in commands for word in command]
    paths = [word for word in words if word.startswith("tests/")]
    assert paths
    assert all((program.ROOT / path).exists() for path in paths)
    assert {command[-1] for command in commands if "attnpin.bench.gpu" in command} == set(SUITES)


@pytest.mark.exhaustive
def test_the_kernels_step_collects_whatever_in_its_folder_uses_the_gpu(program):
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "-p", "no:cacheprovider"]
    command += all_steps(program)["triton kernels"].arguments
    done = subprocess.run(command, cwd=program.ROOT, capture_output=True, text=True, check=True)
    files = {Path(line.partition("::")[0]).stem for line in done.stdout.split() if "::" in line}
    assert {"test_segments", "test_recurrent", "test_primitives", "test_safety"} <= files
    assert not {"test_compiled", "test_machine_code", "test_graphs", "test_gpu_check"} & files


@pytest.mark.slow
def test_a_file_may_say_that_all_its_tests_use_the_gpu(runner, tmp_path):
    runner.prepend_path(SCRIPT.parent)
    (tmp_path / "test_here.py").write_text("DEVICE = 'cuda'\ndef test_a(): pass")
    (tmp_path / "test_elsewhere.py").write_text("def test_b(): assert 0")
    result = runner.pytest("suite", [".", "-p", "gpu_check.on_gpu"], limit=60)
    assert result.summary == "1 passed, 0 failed, 0 skipped"


def test_what_a_step_wrote_before_it_hung_is_kept(runner, load, monkeypatch):
    monkeypatch.setattr(load("running"), "GRACE_SECONDS", 0.1)
    source = "import sys, pathlib, time; pathlib.Path(sys.argv[1]).write_text('{\"a\": 1}')"
    path = runner.output / "hang.json"

    def until_written(process, until):
        while not (path.exists() and path.read_text()):
            time.sleep(0.01)
        return "timed out"

    monkeypatch.setattr(runner, "_wait", until_written)
    result = runner.script("hang", ["-c", source + "; time.sleep(600)"], limit=60)
    assert (result.status, result.details) == ("timed out", {"a": 1})


@pytest.mark.parametrize(
    ("printed", "status", "details"), [("[1]", "passed", {"printed": [1]}), ("no", "failed", {})]
)
def test_a_commands_json_is_kept_apart_from_its_progress(runner, printed, status, details):
    source = f"import sys; print('50%', file=sys.stderr); print('{printed}')"
    result = runner.printer("tune", ["-c", source], limit=60)
    assert (result.status, result.details) == (status, details)


def test_a_step_that_hangs_is_ended(runner, load, monkeypatch):
    monkeypatch.setattr(load("running"), "GRACE_SECONDS", 0.1)
    result = runner.python("hang", ["-c", "import time; time.sleep(600)"], limit=0.1)
    assert result.status == "timed out"


def test_a_failed_step_gives_its_last_line(runner):
    result = runner.python("fail", ["-c", "raise SystemExit('out of order')"], limit=60)
    assert (result.status, result.summary) == ("failed", "out of order")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "status", "summary"),
    [
        ("pass", "passed", "1 passed, 0 failed, 1 skipped"),
        ("assert 0", "failed", "0 passed, 1 failed, 1 skipped"),
        ("pytest.skip()", "failed", "0 passed, 0 failed, 2 skipped"),
    ],
)
def test_a_suite_is_counted(runner, tmp_path, body, status, summary):
    source = f"import pytest\ndef test_a(): {body}\ndef test_b(): pytest.skip()"
    (tmp_path / "test_it.py").write_text(source)
    result = runner.pytest("suite", ["test_it.py"], limit=60)
    assert (result.status, result.summary) == (status, summary)


def test_the_survey_lists_the_backends_that_can_run(load, device):
    found = load("machine").survey(device)
    assert {"triton", "reference"} <= set(found["backends"])
    assert all(found["unavailable"].values())
