"""As much of `make gpu-check` as runs without a GPU."""

import importlib
import json
import sys
import time
from pathlib import Path

import pytest
import torch

from attnpin.bench import gpu as speed
from attnpin.bench import gpu_model, timing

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


@pytest.fixture
def pretend(program, load, monkeypatch, tmp_path):
    """Runs the program with steps that only note the report as they found it. One fails."""
    found = {}

    def step(runner, name, arguments, limit):
        found[name] = json.loads((tmp_path / "report.json").read_text())
        details = {"backends": ["flex", "triton", "cudnn"]} if name == "machine" else {}
        return load("running").Result(
            name, "failed" if name == "parity" else "passed", 1, "", details
        )

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [*sys.argv, *arguments])
        return program.main(), found, json.loads((tmp_path / "report.json").read_text())

    for kind in ("python", "script", "pytest"):
        monkeypatch.setattr(program.Runner, kind, step)
    monkeypatch.setattr(program, "missing_gpu", lambda: None)
    return run


def test_a_failed_step_stops_nothing_and_the_report_grows_as_it_goes(pretend, capsys):
    status, found, report = pretend()
    assert (status, report["qualified"]) == (1, False)
    assert "NOT qualified" in capsys.readouterr().out
    order = ["parity", "model speed", "kernel speed", "recurrent kernels", "cudnn conformance"]
    assert [name for name in found if name in order] == order
    assert list(found)[-1] == "flex conformance"
    midway = {step["name"]: step["status"] for step in found["kernel speed"]["steps"]}
    assert [midway[name] for name in order[:3]] == ["failed", "passed", "unfinished"]
    assert not any(report["qualified"] for report in found.values())


def test_a_step_runs_alone_and_qualifies_nothing(pretend):
    status, found, report = pretend("model-speed")
    assert (status, list(found)) == (0, ["build", "machine", "model speed"])
    assert not report["qualified"]


def test_an_unknown_step_is_refused(pretend, capsys):
    assert pretend("sped")[0] == 2
    assert "model-speed" in capsys.readouterr().err


def test_its_suites_exist(program):
    steps = [step for stage in program.stages(["triton"], False) for step in stage.steps]
    paths = [word for step in steps for word in step.arguments if word.startswith("tests/")]
    assert paths
    assert all((program.ROOT / path).exists() for path in paths)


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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # SDPA's, on a kernel that isn't there
def test_every_benchmark_runs_and_agrees_with_its_peers(load, device, monkeypatch, tmp_path):
    """The operators are the CPU's here, which are quicker than the interpreter."""
    monkeypatch.setattr(timing, "_FEWEST_ROUNDS", 2)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "head_dim": 16}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    monkeypatch.setattr(gpu_model, "SHAPE", sizes | layers)
    rows = []
    for benchmark in (*speed.BENCHMARKS, *gpu_model.BENCHMARKS):
        sizes = tuple(min(size, 2) if size < 1000 else 9 for size in benchmark.sizes)
        rows.append(speed.measure(benchmark._replace(sizes=sizes, calls=1), device, budget_s=0))
    gpu_model.pinned_and_stock.cache_clear()
    assert [row.get("error") for row in rows] == [None] * len(rows)
    report = load("reporting").Report(tmp_path, 0.0, partial=True)
    report.add(load("running").Result("speed", "passed", 1.0, "", {"benchmarks": rows}))
    assert all(row["name"] in report.table() for row in rows)


def test_a_wrong_result_gets_no_speed():
    wrong = {speed.OURS: lambda: torch.zeros(3), "peer": lambda: torch.ones(3)}
    row = speed.measure(speed.Benchmark("wrong", 0.5, lambda normal: wrong, ()), "cpu")
    assert "away from peer" in row["error"]
    assert "speed" not in row
