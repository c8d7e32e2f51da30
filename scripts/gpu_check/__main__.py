"""Qualify this machine's GPU: build attnpin, test every GPU backend, and measure the speed.

Needs no network. Exit status: 0 if every step passed, 1 if any didn't, 2 if there is no GPU.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from reporting import qualified, table
from running import Result, Runner

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PYTHON = sys.executable
KERNEL_TESTS = ("invariance", "accuracy", "primitives", "safety", "tracing")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--seconds", type=float, default=450, help="time limit (default: 450)")
    return parser.parse_args()


def missing_gpu() -> str | None:
    try:
        import torch
    except Exception as error:
        return f"{PYTHON} can't import torch ({error})"
    if torch.cuda.is_available():
        return None
    return f"torch {torch.__version__}, in {PYTHON}, sees no CUDA device"


def build(runner: Runner, target: Path) -> Result:
    offline = ["--no-build-isolation", "--no-deps", "--no-index"]
    command = [PYTHON, "-m", "pip", "install", *offline, "--target", str(target), str(ROOT)]
    result = runner.run("build", command, limit=150)
    # The GPU kernels need no build, so the source tree may still have something to tell.
    runner.prepend_path(target if result.status == "passed" else ROOT / "src")
    return result


def suites(backends: list[str]) -> dict[str, list[str]]:
    """Pytest's arguments for each. A process each, since a device fault ends a CUDA context."""
    found = {
        "cuda graphs": ["tests/kernels/triton/test_graphs.py"],
        "pinned models": ["tests/kernels/triton/test_models.py", *workers(1 / 8)],
        "recurrent kernels": ["tests/kernels/triton/test_recurrent.py", *workers(1 / 8)],
        "triton kernels": [
            *(f"tests/kernels/triton/test_{part}.py" for part in KERNEL_TESTS),
            *workers(3 / 8),
        ],
    }
    for name in backends:
        share = 1 / 4 if name in ("triton", "flex") else 0
        found[f"conformance of {name}"] = [
            "tests/backends/conformance",
            "-k",
            f"{name}-cuda",
            *workers(share),
        ]
    return found


def workers(share: float) -> list[str]:
    """Most of a suite's time goes to compiling kernels, so it gets a share of the cores."""
    count = int(min(len(os.sched_getaffinity(0)), 16) * share)
    return ["-n", str(count)] if count > 1 and find_spec("xdist") else []


def check(runner: Runner, scratch: Path) -> list[Result]:
    results = [build(runner, scratch / "site")]
    results.append(machine := runner.script("machine", [str(HERE / "machine.py")], limit=60))
    # Alone, and before the suites, which may use all the time that is left.
    results.append(runner.script("speed", ["-m", "attnpin.bench.gpu"], limit=100))
    wanted = suites(machine.details.get("backends", ["triton"]))
    with ThreadPoolExecutor(len(wanted)) as pool:
        try:
            return results + list(pool.map(runner.pytest, wanted, wanted.values()))
        finally:
            runner.cancel()  # on Ctrl-C, which reaches no child: each has its own session


def main() -> int:
    started, options = time.monotonic(), arguments()
    if reason := missing_gpu():
        print(f"No GPU: {reason}. Nothing was checked.", file=sys.stderr)
        print(
            "Run this on a GPU machine; `make test` has the checks that need none.", file=sys.stderr
        )
        return 2
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    path = output / "report.json"
    path.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        results = check(Runner(ROOT, output, started + options.seconds), Path(scratch))
    report = {
        "qualified": qualified(results),
        "seconds": round(time.monotonic() - started, 1),
        "steps": [result._asdict() for result in results],
    }
    path.write_text(json.dumps(report, indent=2) + "\n")
    (output / "report.md").write_text(table(results))
    print(f"\n{table(results)}\nThe report and each step's log are in {output}")
    return 0 if report["qualified"] else 1


if __name__ == "__main__":
    sys.exit(main())
