"""The results as JSON, and as Markdown, which also reads well in a terminal."""

import json
import time
from pathlib import Path
from typing import Any

from running import Result

_SPEED_HEADER = ("Benchmark", "Ours, ms", "Fastest peer, ms", "Speed", "H100 target")


class Report:
    """Written anew at each change, so that a run that is cut short still leaves one."""

    def __init__(self, folder: Path, started: float, partial: bool) -> None:
        self.folder, self.started, self.partial = folder, started, partial
        self.results: dict[str, Result] = {}

    def expect(self, names: list[str]) -> None:
        self.results |= {name: Result(name, "unfinished", 0.0, "", {}) for name in names}
        self._write()

    def add(self, result: Result) -> None:
        print(f"{result.name}: {result.status}\n", end="", flush=True)
        self.results[result.name] = result
        self._write()

    def passed(self) -> bool:
        """Speed targets are an H100's, so missing one is reported but fails no GPU."""
        return all(result.status == "passed" for result in self.results.values())

    def table(self) -> str:
        results = self.results.values()
        versions = [pair for r in results for pair in r.details.get("versions", {}).items()]
        steps = [(r.name, r.status, f"{r.seconds:.0f}", r.summary[:100]) for r in results]
        speeds = [_speed(row) for r in results for row in r.details.get("benchmarks", [])]
        verdict = "This GPU is qualified." if self.passed() else "This GPU is NOT qualified."
        parts = [
            ", ".join(f"{name} {version}" for name, version in versions),
            _markdown(("Step", "Status", "Seconds", "Summary"), steps),
            _markdown(_SPEED_HEADER, speeds),
            "Only these steps were asked for." if self.partial else verdict,
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _write(self) -> None:
        report = {
            "qualified": self.passed() and not self.partial,
            "seconds": round(time.monotonic() - self.started, 1),
            "steps": [result._asdict() for result in self.results.values()],
        }
        for suffix, text in (("json", json.dumps(report, indent=2) + "\n"), ("md", self.table())):
            draft = self.folder / "report.draft"  # so that a reader never finds half of one
            draft.write_text(text)
            draft.replace(self.folder / f"report.{suffix}")


def _speed(row: dict[str, Any]) -> tuple[str, ...]:
    if "error" in row:
        return row["name"], "", "", row["error"][:60], ""
    ours, peer = row["milliseconds"]["attnpin"], row["milliseconds"][row["peer"]]
    target = f"{row['target']} ({'met' if row['met'] else 'missed'})" if row["target"] else ""
    return row["name"], f"{ours:.3f}", f"{peer:.3f} ({row['peer']})", f"{row['speed']:.2f}", target


def _markdown(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, tuple("-" * width for width in widths), *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
