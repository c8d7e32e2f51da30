import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.engines import saved
from support.isolation import VARIABLES

HERE = Path(__file__).parent


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "scenarios",
    [("fsdp", "fsdp, lora, mixed precision", "fsdp, vllm"), ("ddp, vllm split in two",)],
    ids=lambda names: names[0],
)
def test_two_ranks_are_on_policy(tmp_path, scenarios):
    saved(tmp_path, dtype=torch.bfloat16)
    command = [sys.executable, str(HERE / "ranks_worker.py"), str(tmp_path), *scenarios]
    shared = os.environ | VARIABLES | {"PYTHONPATH": str(HERE.parents[1]), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
