"""The example and the benchmark, started as their docstrings say."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.models import tiny
from support.training import tokenizer

pytestmark = pytest.mark.exhaustive

EXAMPLE = Path(__file__).parents[2] / "examples" / "same_run.py"
ON_THIS_MACHINE = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def output_of(*arguments):
    variables = os.environ | ON_THIS_MACHINE | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize(("options", "digests"), [((), 1), (("--without",), 3)])
def test_the_example(tmp_path, options, digests):
    tokenizer().save_pretrained(tmp_path)
    tiny().save_pretrained(tmp_path)
    assert len(output_of(EXAMPLE, "--model", tmp_path, *options).splitlines()) == digests


def test_the_benchmark_reports_every_case():
    small = ["--layers", 1, "--tokens", 16, "--rounds", 2, "--json"]
    results = json.loads(output_of("-m", "attnpin.bench.accumulating", *small))
    assert len(results) == 4
    assert all(entry["ratio"] > 0 for entry in results.values())
