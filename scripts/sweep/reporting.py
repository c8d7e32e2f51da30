"""Results as lines for a terminal, and as JSON."""

import collections
import dataclasses
import json
from collections.abc import Collection
from pathlib import Path

from sweep.outcomes import CRASHED, VERDICTS, Outcome, Result


def describe(result: Result, frames: bool) -> str:
    """A line for the type, then one for each different reason why a step didn't pass."""
    images = f", images {result.images}" if result.images else ""
    lines = [f"{result.verdict:<11} {result.model_type} ({result.kind}{images})"]
    alike = collections.defaultdict(list)
    for outcome in result.outcomes:
        alike[outcome.verdict, outcome.cause].append(outcome)
    for (verdict, cause), outcomes in alike.items():
        steps = ", ".join(outcome.step for outcome in outcomes)
        lines.append(f"    {steps}: {verdict}: {cause[:200]}")
        if frames or verdict == CRASHED:
            lines += [f"        {frame}" for frame in outcomes[0].frames]
    return "\n".join(lines)


def summary(results: Collection[Result]) -> str:
    lines = []
    for kind in sorted({result.kind for result in results}):
        counts = collections.Counter(result.verdict for result in results if result.kind == kind)
        lines.append(f"{kind}: " + ", ".join(f"{counts[v]} {v}" for v in VERDICTS))
    return "\n".join(lines)


def save(results: Collection[Result], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps([dataclasses.asdict(result) for result in results], indent=1))


def load(path: Path) -> list[Result]:
    return [
        Result(**record | {"outcomes": [Outcome(**own) for own in record["outcomes"]]})
        for record in json.loads(path.read_text())
    ]
