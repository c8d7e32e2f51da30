"""python -m attnpin.bench.gpu SUITE [FILE]

Writes a suite's results to FILE as JSON, anew after each one. With no file it only fills the
compilers' caches, by running every contender once, on a model of a few layers.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from attnpin.bench.gpu import kernels, models, sampling
from attnpin.bench.gpu.measuring import Benchmark, measure, warm_up

_FAMILY_SUITES = {"steps": models.benchmarks, "sampling": sampling.benchmarks}
SUITES = ["kernels", *(f"{family}-{kind}" for kind in _FAMILY_SUITES for family in models.SHAPES)]


def benchmarks(suite: str, shallow: bool) -> list[Benchmark]:
    if suite == "kernels":
        return list(kernels.BENCHMARKS)
    family, kind = suite.split("-")
    return _FAMILY_SUITES[kind](models.Model(family, shallow))


def _save(file: Path, rows: list[dict[str, Any]]) -> None:
    draft = file.with_suffix(".draft")  # the process may be ended at any moment
    draft.write_text(json.dumps({"benchmarks": rows}))
    draft.replace(file)


def main(arguments: list[str], device: str = "cuda") -> int:
    if len(arguments) not in (1, 2) or arguments[0] not in SUITES:
        print(f"{__doc__}\nThe suites are {', '.join(SUITES)}.", file=sys.stderr)
        return 2
    suite, *file = arguments
    rows: list[dict[str, Any]] = []
    for benchmark in benchmarks(suite, shallow=not file):
        if file:
            rows.append({})
            measure(benchmark, device, rows[-1], partial(_save, Path(file[0]), rows))
        else:
            warm_up(benchmark, device)
    errors = [row["error"] for row in rows if "error" in row]
    # The sizes are for an H100, and a smaller GPU is none the worse for not holding them.
    return int(any(not error.startswith("OutOfMemoryError") for error in errors))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
