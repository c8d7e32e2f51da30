"""Runs each step in a process of its own, so that no crash or hang stops the others."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

Status = Literal["passed", "failed", "timed out", "skipped", "unfinished"]

# How long an interrupted step gets to write down what it has found.
GRACE_SECONDS = 10


class Result(NamedTuple):
    name: str
    status: Status
    seconds: float
    summary: str
    details: dict[str, Any]


class Runner:
    def __init__(self, root: Path, output: Path, deadline: float) -> None:
        self.root, self.output, self.deadline = root, output, deadline
        self.environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_WAIT_POLICY": "passive"}
        self.environment["ATTNPIN_VLLM"] = "0"  # as a peer, vLLM runs as it comes
        self.cancelled = threading.Event()

    def prepend_path(self, folder: Path) -> None:
        paths = filter(None, [str(folder), self.environment.get("PYTHONPATH")])
        self.environment["PYTHONPATH"] = os.pathsep.join(paths)

    def cancel(self) -> None:
        self.cancelled.set()

    def fresh_file(self, name: str, suffix: str) -> Path:
        path = self.output / (name.replace(" ", "-") + suffix)
        path.unlink(missing_ok=True)
        return path

    def python(
        self, name: str, arguments: list[str], limit: float, printed: Path | None = None
    ) -> Result:
        started, log = time.monotonic(), self.fresh_file(name, ".log")
        if started >= self.deadline:
            return Result(name, "timed out", 0.0, "no time was left to start it", {})
        print(f"Starting: {name}\n", end="", flush=True)  # one write, as threads share it
        with log.open("w") as stream, printed.open("w") if printed else nullcontext(stream) as out:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.root,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=stream,
                start_new_session=True,
            )
        try:
            status = self._wait(process, min(started + limit, self.deadline))
        finally:
            _stop(process)
        lines = log.read_text(errors="replace").strip().splitlines()
        summary = "" if status == "passed" or not lines else lines[-1]
        return Result(name, status, round(time.monotonic() - started, 1), summary, {})

    def _wait(self, process: subprocess.Popen[bytes], until: float) -> Status:
        while process.poll() is None:
            if self.cancelled.wait(0.05) or time.monotonic() > until:
                return "timed out"
        return "failed" if process.returncode else "passed"

    def script(self, name: str, script: list[str], limit: float) -> Result:
        """Python runs `script`, which is given a path, and writes its details there as JSON."""
        path = self.fresh_file(name, ".json")
        result = self.python(name, [*script, str(path)], limit)
        with suppress(OSError, ValueError):
            return result._replace(details=json.loads(path.read_text()))
        return result

    def printer(self, name: str, arguments: list[str], limit: float) -> Result:
        """For a command that prints JSON."""
        path = self.fresh_file(name, ".json")
        result = self.python(name, arguments, limit, printed=path)
        try:
            return result._replace(details={"printed": json.loads(path.read_text())})
        except (OSError, ValueError):
            silent = result._replace(status="failed", summary="it printed no JSON")
            return silent if result.status == "passed" else result

    def pytest(self, name: str, arguments: list[str], limit: float) -> Result:
        path = self.fresh_file(name, ".xml")
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={path}"]
        result = self.python(name, ["-m", "pytest", *options, *arguments], limit)
        try:
            counts = _outcomes(path)
        except (OSError, ElementTree.ParseError):
            return result._replace(status="failed") if result.status == "passed" else result
        summary = f"{counts['passed']} passed, {len(counts['failed'])} failed, "
        summary += f"{counts['skipped']} skipped"
        # A suite that skipped everything has shown nothing.
        status = "failed" if result.status == "passed" and not counts["passed"] else result.status
        return result._replace(status=status, summary=summary, details=counts)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the step's own process group, workers and compilers included."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _outcomes(junit: Path) -> dict[str, Any]:
    counts: dict[str, Any] = {"passed": 0, "skipped": 0, "failed": {}}
    for case in ElementTree.parse(junit).iter("testcase"):
        problem = next((child for child in case if child.tag in ("failure", "error")), None)
        if problem is not None:
            name = f"{case.get('classname')}::{case.get('name')}"
            counts["failed"][name] = problem.get("message", "")[:300]
        elif case.find("skipped") is not None:
            counts["skipped"] += 1
        elif case.get("name"):  # the test that was interrupted has none
            counts["passed"] += 1
    return counts
