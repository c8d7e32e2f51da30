"""Run a part of the tests on the oldest versions that attnpin supports, vLLM's, and the newest.

Each set has a venv of its own under build/versions, of about 6 GB, which later runs reuse.
Arguments that this script doesn't know go to pytest.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VERSIONS = {
    "oldest": ["torch==2.11.*", "triton==3.6.*", "transformers==5.6.*", "peft==0.18.*"],
    "vllm": ["torch==2.14.*", "triton==3.8.*", "transformers==5.25.*", "peft"],
    "newest": ["torch", "transformers", "peft"],  # as a plain `pip install` brings them
}
TOOLS = ["pytest", "pytest-xdist", "hypothesis", "pillow"]
# Whatever relies on torch's or transformers' internals.
QUICK = [
    f"tests/{name}"
    for name in ("test_pinning.py", "compat", "invariance", "hf", "engine", "rl", "parity")
]
# With their slow tests: whatever relies on a compiler, and each axis of a mesh.
LONG = [
    "tests/distributed/test_two_ranks.py",
    "tests/hf/test_compiled.py::test_a_packed_batch_is_one_graph_whatever_its_boundaries",
    "tests/invariance/test_recomputation.py",
    "tests/invariance/test_replacements.py",
    "tests/invariance/test_traced_calls.py",
    "tests/kernels/triton/test_decoding.py",
    "tests/kernels/triton/test_launching.py",
    "tests/kernels/triton/test_machine_code.py",
]


def installed(name: str) -> Path:
    """The Python of a venv that has these versions, and the checkout as it now is."""
    folder = ROOT / "build" / "versions" / name
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [python, "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, "--upgrade", *VERSIONS[name], *TOOLS], check=True)
    subprocess.run([*install, ROOT], check=True)
    return python


def passes(python: Path, extra: list[str]) -> bool:
    pytest = [
        python,
        "-m",
        "pytest",
        "-p",
        "support.versions",
        "-n",
        "2",
        "--dist",
        "loadfile",
        *extra,
    ]
    runs = [[*QUICK, "-m", "not slow and not exhaustive and not hub"], LONG]
    variables = os.environ | {"OMP_WAIT_POLICY": "passive"}
    statuses = [subprocess.call([*pytest, *run], cwd=ROOT, env=variables) for run in runs]
    return not any(statuses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(VERSIONS))
    options, extra = parser.parse_known_args()
    failed = []
    for name in [options.only] if options.only else VERSIONS:
        print(f"== {name}: {' '.join(VERSIONS[name])}", flush=True)
        if not passes(installed(name), extra):
            failed.append(name)
    print(f"Failed on: {', '.join(failed)}" if failed else "Passed on every set of versions.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
