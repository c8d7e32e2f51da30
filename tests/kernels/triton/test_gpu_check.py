"""As much of `make gpu-check` as runs without a GPU."""

import importlib
import json
import sys
import time
from pathlib import Path

import pytest
import torch

from attnpin.bench import gpu as speed
from attnpin.bench import timing
from attnpin.kernels.triton import primitives
from attnpin.ops import devices

SCRIPT = Path(__file__).parents[3] / "scripts" / "gpu_check"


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


def test_failed_steps_stop_nothing_and_are_reported(program, load, monkeypatch, capsys, tmp_path):
    run = load("running").Runner.run
    failing = [sys.executable, "-c", "raise SystemExit('out of order')"]
    monkeypatch.setattr(
        program.Runner, "run", lambda self, name, *_, **__: run(self, name, failing)
    )
    monkeypatch.setattr(program, "missing_gpu", lambda: None)
    assert program.main() == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["qualified"]
    assert {step["summary"] for step in report["steps"]} == {"out of order"}
    assert {"build", "speed", "cuda graphs"} < {step["name"] for step in report["steps"]}
    assert "NOT qualified" in capsys.readouterr().out


def test_its_suites_exist(program):
    arguments = [word for suite in program.suites(["triton"]).values() for word in suite]
    paths = [program.ROOT / word for word in arguments if word.startswith("tests/")]
    assert paths
    assert all(path.exists() for path in paths)


def test_a_step_that_hangs_is_ended(runner):
    result = runner.run("hang", [sys.executable, "-c", "import time; time.sleep(600)"], limit=0.1)
    assert result.status == "timed out"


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
    result = runner.pytest("suite", ["test_it.py"])
    assert (result.status, result.summary) == (status, summary)


def test_the_survey_lists_the_backends_that_can_run(load, device):
    found = load("machine").survey(device)
    assert {"triton", "reference"} <= set(found["backends"])
    assert all(found["unavailable"].values())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # SDPA's, on a kernel that isn't there
def test_every_benchmark_runs_and_agrees_with_its_peers(load, device, monkeypatch):
    monkeypatch.setattr(devices, "primitives", lambda x: primitives)
    monkeypatch.setattr(timing, "_FEWEST_ROUNDS", 2)
    rows = []
    for benchmark in speed.BENCHMARKS:
        sizes = tuple(min(size, 2) if size < 1000 else 9 for size in benchmark.sizes)
        rows.append(speed.measure(benchmark._replace(sizes=sizes), device, budget_s=0, calls=1))
    assert [row.get("error") for row in rows] == [None] * len(rows)
    result = load("running").Result("speed", "passed", 1.0, "", {"benchmarks": rows})
    assert all(row["name"] in load("reporting").table([result]) for row in rows)


def test_a_wrong_result_gets_no_speed():
    wrong = {speed.OURS: lambda: torch.zeros(3), "peer": lambda: torch.ones(3)}
    row = speed.measure(speed.Benchmark("wrong", 0.5, lambda normal: wrong, ()), "cpu")
    assert "away from peer" in row["error"]
    assert "speed" not in row
