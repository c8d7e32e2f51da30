"""Judge every causal and image-text model type of the installed transformers under a pin.

A run over every type rewrites docs/model-types.md. Exit status: 1 if any is wrong or crashed.
"""

import argparse
import gc
import logging
import os
import sys
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "model-types.md"
# Python puts this folder on the path, and its modules are imported as the package `sweep`.
sys.path[0] = str(ROOT / "scripts")
os.environ["HF_HUB_OFFLINE"] = "1"

import torch  # noqa: E402

from sweep import page, reporting  # noqa: E402
from sweep.building import CAUSAL, TYPES  # noqa: E402
from sweep.judging import judge_type  # noqa: E402
from sweep.outcomes import FAULTS, VERDICTS  # noqa: E402
from sweep.running import run_all  # noqa: E402


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sweep", description=__doc__)
    add = parser.add_argument
    add("types", nargs="*", metavar="TYPE", help="model types, such as qwen3_vl (default: all)")
    add(
        "--again",
        action="append",
        default=[],
        choices=VERDICTS,
        help="the types with this verdict in the JSON file, on text or images; may be repeated",
    )
    add(
        "--json",
        type=Path,
        default=ROOT / "build" / "sweep.json",
        help="where results are kept; a partial run merges into it (default: build/sweep.json)",
    )
    add("--jobs", type=int, default=1, help="types to judge at once (default: 1)")
    add("--seconds", type=int, default=120, help="time limit for each type (default: 120)")
    add("--frames", action="store_true", help="also show where the stock model failed")
    options = parser.parse_args()
    if unknown := [n for n in options.types if not any(n in names for names in TYPES.values())]:
        parser.error(f"transformers has no causal or image-text type {', '.join(unknown)}")
    if options.again and not options.json.is_file():
        parser.error(f"--again needs the results of an earlier run, and {options.json} is missing")
    if min(options.jobs, options.seconds) < 1:
        parser.error("--jobs and --seconds must be at least 1")
    return options


def main() -> int:
    options = arguments()
    everything = [(name, kind) for kind, names in TYPES.items() for name in names]
    whole = not (options.types or options.again)
    earlier = [] if whole or not options.json.is_file() else reporting.load(options.json)
    results = {(result.model_type, result.kind): result for result in earlier}
    again = {
        key for key, result in results.items() if {result.verdict, result.images} & {*options.again}
    }
    chosen = [key for key in everything if whole or key[0] in options.types or key in again]

    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a pool of threads doesn't survive a fork
    judge_type("llama", CAUSAL)  # so that children inherit all that is imported on first use
    gc.freeze()

    try:
        for result in run_all(judge_type, chosen, options.jobs, options.seconds):
            results[result.model_type, result.kind] = result
            print(reporting.describe(result, options.frames), flush=True)
    finally:
        reporting.save([results[key] for key in everything if key in results], options.json)
    if whole:
        PAGE.write_text(page.markdown([results[key] for key in everything]))
    print(f"\n{options.json} now holds:\n{reporting.summary(results.values())}")
    return int(any(results[key].verdict in FAULTS for key in chosen))


if __name__ == "__main__":
    sys.exit(main())
