"""The example and the benchmark, started as their docstrings say."""

import json
import re
from pathlib import Path

import pytest
import torch
from support.meshes import torchrun
from support.models import tiny
from support.serving import server
from support.training import tokenizer

pytestmark = pytest.mark.exhaustive

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_meshes.py"


def test_training_on_one_mesh_while_vllm_samples_on_another(tmp_path):
    words = tokenizer()
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    words.save_pretrained(tmp_path)
    tiny(dtype=torch.bfloat16).save_pretrained(tmp_path)
    settings = "--dtype bfloat16 --max-model-len 64 --generation-config vllm"
    with server(tmp_path, f"{settings} --tensor-parallel-size 2") as url:
        options = ["--model", tmp_path, "--server", url, "--steps", 3, "--tokens", 6]
        done = torchrun(4, EXAMPLE, *options, "--mesh", "dp=2,cp=2")
    assert done.returncode == 0, done.stderr[-4000:]
    assert re.findall(r"step (\d) .* all [1-9]\d+ logprobs equal", done.stdout) == ["1", "2", "3"]


def test_the_benchmark_reports_every_case():
    small = ["--head-dim", 4, "--layers", 2, "--tokens", 16, "--rounds", 2]
    done = torchrun(2, "-m", "attnpin.bench.parallel", *small, "--json")
    assert done.returncode == 0, done.stderr[-4000:]
    results = json.loads(done.stdout)
    assert list(results) == ["forward", "training step", "sampling 16 tokens"]
    for entries in results.values():
        assert 0 < entries["attnpin"]["bytes_sent"] <= 1.6 * entries["stock"]["bytes_sent"]
