"""The example and the benchmark, started as their docstrings say."""

import json
import re
from pathlib import Path

import pytest
import torch
from support import without_cuda
from support.meshes import torchrun
from support.models import tiny
from support.serving import server
from support.training import tokenizer

pytestmark = pytest.mark.exhaustive

EXAMPLE = Path(__file__).parents[3] / "examples" / "megatron_vllm.py"


def test_training_in_megatron_while_vllm_samples(tmp_path):
    words = tokenizer()
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    words.save_pretrained(tmp_path)
    tiny("qwen3_moe", torch.bfloat16).save_pretrained(tmp_path)
    with server(tmp_path, "--dtype bfloat16 --max-model-len 64 --generation-config vllm") as url:
        for mesh in ("--pp=2", "--tp=2"):
            options = ["--model", tmp_path, "--server", url, "--steps", 3, "--tokens", 6, mesh]
            done = torchrun(2, without_cuda.__file__, EXAMPLE, *options)
            assert done.returncode == 0, done.stderr[-4000:]
            line = r"gradient (\S+)  [1-9]\d+ ratios from 1.0 to 1.0\n"
            assert [float(x) > 0 for x in re.findall(line, done.stdout)] == [True] * 3


def test_weights_and_optimizer_state_shrink_with_the_mesh():
    small = ["--width", 64, "--tokens", 16, "--rounds", 2, "--json"]
    done = torchrun(2, without_cuda.__file__, "-m", "attnpin.bench.megatron", *small)
    assert done.returncode == 0, done.stderr[-4000:]
    results = json.loads(done.stdout[done.stdout.index("{") :])
    most = {"data": 1, "tensor": 0.51, "sequence": 0.51, "pipeline": 0.51, "context": 1}
    assert list(results) == [*most, "expert"]
    for case, found in results.items():
        ours, stock, whole = found["attnpin"], found["stock"], found["whole_weight_bytes"]
        assert stock["weight_bytes"] == ours["weight_bytes"] <= most.get(case, 0.65) * whole
        assert 0.9 * whole < stock["optimizer_bytes"] == ours["optimizer_bytes"] < 1.1 * whole
