"""The results as JSON, and as Markdown, which also reads well in a terminal."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from running import Result
from steps import Phase

Row = dict[str, Any]
Line = tuple[str, ...]

_TARGET_HEADER = ("Benchmark", "Peer", "Our speed", "Our memory", "H100 target")
_TIME_HEADER = ("Benchmark", "Contender", "ms", "Peak GiB", "Launches", "Failure")
_KERNEL_HEADER = ("Contender", "Kernel", "Launches", "ms", "Share")
_MET = {True: " (met)", False: " (missed)", None: " (undecided)"}


class Report:
    """Written anew at each change, so that a run that is cut short still leaves one."""

    def __init__(self, folder: Path, started: float, partial: bool) -> None:
        self.folder, self.started, self.partial = folder, started, partial
        self.results: dict[str, Result] = {}
        self.phases: dict[str, Phase] = {}

    def expect(self, phases: dict[str, Phase]) -> None:
        self.phases |= phases
        self.results |= {name: Result(name, "unfinished", 0.0, "", {}) for name in phases}
        self._write()

    def add(self, result: Result) -> None:
        print(f"{result.name}: {result.status}\n", end="", flush=True)
        self.results[result.name] = result
        self._write()

    def passed(self) -> bool:
        """A speed that is missed, or not reached in time, fails no GPU. A wrong result does."""
        return all(
            result.status != "failed"
            if self.phases.get(name) == "speed"
            else result.status == "passed"
            for name, result in self.results.items()
        )

    def table(self) -> str:
        results = self.results.values()
        versions = [pair for r in results for pair in r.details.get("versions", {}).items()]
        steps = [(r.name, r.status, f"{r.seconds:.0f}", r.summary[:100]) for r in results]
        verdict = "This GPU is qualified." if self.passed() else "This GPU is NOT qualified."
        left = [
            r.name.replace(" ", "-") for r in results if r.status in ("timed out", "unfinished")
        ]
        rest = " ".join([*left, "--output", str(self.folder / "rest")])
        parts = [
            ", ".join(f"{name} {version}" for name, version in versions),
            _markdown(("Step", "Status", "Seconds", "Summary"), steps),
            _markdown(_TIME_HEADER, [line for row in self._rows() for line in _times(row)]),
            _markdown(_TARGET_HEADER, [line for row in self._rows() for line in _targets(row)]),
            "Only these steps were asked for." if self.partial else verdict,
            f'For the rest, run: make gpu-check ARGS="{rest}"' if left else "",
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _rows(self) -> list[Row]:
        return [row for r in self.results.values() for row in r.details.get("benchmarks", [])]

    def _by_kernel(self) -> str:
        tables = [
            (row["name"], _markdown(_KERNEL_HEADER, [*_kernels(row)])) for row in self._rows()
        ]
        return "".join(f"\n## Time by kernel: {name}\n\n{text}\n" for name, text in tables if text)

    def _write(self) -> None:
        report = {
            "qualified": self.passed() and not self.partial,
            "seconds": round(time.monotonic() - self.started, 1),
            "steps": [result._asdict() for result in self.results.values()],
        }
        texts = {
            "json": json.dumps(report, indent=2) + "\n",
            "md": self.table() + self._by_kernel(),
        }
        for suffix, text in texts.items():
            draft = self.folder / "report.draft"  # so that a reader never finds half of one
            draft.write_text(text)
            draft.replace(self.folder / f"report.{suffix}")


def _shown(number: float | None, form: str, unit: float = 1) -> str:
    return "" if number is None else format(number / unit, form)


def _times(row: Row) -> Iterator[Line]:
    if not row["contenders"]:
        yield row["name"], "", "", "", "", row.get("error", "cut short")[:80]
    for number, (name, found) in enumerate(row["contenders"].items()):
        yield (
            "" if number else row["name"],
            name,
            _shown(found.get("milliseconds"), ".3f"),
            _shown(found.get("peak_bytes"), ".2f", 2**30),
            _shown(found.get("launches"), ".0f"),
            found.get("failure", "")[:80],
        )


def _targets(row: Row) -> Iterator[Line]:
    for verdict in row["verdicts"]:
        target = f"{verdict['target']}{', in no more memory' * row['lean']}{_MET[verdict['met']]}"
        shares = _shown(verdict["speed"], ".2f"), _shown(verdict["memory"], ".2f")
        yield row["name"], verdict["peer"], *shares, target if verdict["target"] else ""


def _kernels(row: Row) -> Iterator[Line]:
    for name, found in row["contenders"].items():
        for number, kernel in enumerate(found.get("kernels", [])):
            yield (
                "" if number else name,
                kernel["name"][:70].replace("|", "/"),
                str(kernel["launches"]),
                _shown(kernel["milliseconds"], ".3f"),
                _shown(kernel["milliseconds"], ".0%", found["busy_ms"] or 1),
            )


def _markdown(header: Line, rows: list[Line]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, tuple("-" * width for width in widths), *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
