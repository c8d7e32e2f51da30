"""Qualify this machine's GPU: build attnpin, test every GPU backend, and measure the speed.

Needs no network. Exit status: 0 if every check of correctness passed and no speed step failed, 1 if
not, 2 if there is no GPU or no such step.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from reporting import Report
from running import Result, Runner
from steps import Stage, Step, stages

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PYTHON = sys.executable


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("steps", nargs="*", help="run only these: correctness, speed, or steps")
    parser.add_argument("--all", action="store_true", help="every test, not a sample")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--seconds", type=float, default=540, help="time limit (default: 540)")
    return parser.parse_args()


def missing_gpu() -> str | None:
    try:
        import torch
    except Exception as error:
        return f"{PYTHON} can't import torch ({error})"
    if torch.cuda.is_available():
        return None
    return f"torch {torch.__version__}, in {PYTHON}, sees no CUDA device"


def build(runner: Runner) -> Result:
    """The build folder is kept, so that a later run compiles only what has changed."""
    folder = ROOT / "build" / "gpu-check-install"
    pip = ["-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--upgrade"]
    places = ["--target", str(folder / "site"), f"--config-settings=build-dir={folder / 'core'}"]
    result = runner.python("build", [*pip, *places, str(ROOT)], limit=150)
    # The GPU kernels need no build, so the source tree may still have something to tell.
    runner.prepend_path(folder / "site" if result.status == "passed" else ROOT / "src")
    return result


def only(names: list[str], plan: list[Stage]) -> list[Stage]:
    """A step that is named may take all the time. A phase keeps its stages and their shares."""
    known: dict[str, list[Stage]] = {}
    for stage in plan:
        known.setdefault(stage.phase, []).append(stage)
        known |= {x.name.replace(" ", "-"): [Stage(stage.phase, 1, [x])] for x in stage.steps}
    for name in names:
        if name not in known:
            raise LookupError(f"There is no step {name!r} here. Choose from {', '.join(known)}.")
    return [stage for name in dict.fromkeys(names) for stage in known[name]]


def run(stage: Stage, runner: Runner, report: Report, seconds: float) -> None:
    def take(step: Step) -> Result:
        if step.lacks:
            return Result(step.name, "skipped", 0.0, step.lacks, {})
        return getattr(runner, step.kind)(step.name, step.arguments, stage.most * seconds)

    with ThreadPoolExecutor(len(stage.steps)) as pool:
        running = [pool.submit(take, step) for step in stage.steps]
        try:
            for finished in as_completed(running):
                report.add(finished.result())
        except BaseException:
            runner.cancel()  # Ctrl-C reaches no child: each has its own session
            raise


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
    runner = Runner(ROOT, output, started + options.seconds)
    report = Report(output, started, partial=bool(options.steps))
    report.expect(dict.fromkeys(["build", "machine"], "correctness"))
    report.add(build(runner))
    machine = runner.script("machine", [str(HERE / "machine.py")], limit=60)
    found = machine.details
    plan = stages(found.get("backends", ["triton"]), found.get("versions", {}), options.all)
    try:
        plan = only(options.steps, plan) if options.steps else plan
    except LookupError as error:
        print(error, file=sys.stderr)
        return 2
    report.expect({step.name: stage.phase for stage in plan for step in stage.steps})
    report.add(machine)
    for stage in plan:
        run(stage, runner, report, options.seconds)
    print(f"\n{report.table()}\nThe report and each step's log are in {output}")
    return 0 if report.passed() else 1


if __name__ == "__main__":
    sys.exit(main())
