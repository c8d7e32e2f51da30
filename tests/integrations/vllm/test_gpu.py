"""vLLM with a GPU's defaults, which compile the model and capture CUDA graphs."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support.engines import saved
from support.isolation import VARIABLES

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=ON_GPU), pytest.param("cpu", marks=pytest.mark.exhaustive)],
)
def test_the_engines_logprobs_have_the_trainers_bits(device, tmp_path):
    saved(tmp_path, "qwen3", torch.bfloat16, head_dim=64)
    (tmp_path / "prompts.txt").write_text("w5 w6 w7\nw8\n")
    command = [sys.executable, "-m", "attnpin", "parity", tmp_path, "--sampler", "vllm", "--json"]
    command += ["--dtype", "bfloat16", "--device", device, "--prompts", tmp_path / "prompts.txt"]
    command += ["--backend", "triton" if device == "cuda" else "native"]
    variables = os.environ | VARIABLES
    if device == "cuda":
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True)
    pinned = json.loads(done.stdout)["pinned"]
    assert pinned["identical"] == pinned["tokens"] > 0
