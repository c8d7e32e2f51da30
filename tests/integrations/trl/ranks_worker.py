"""One rank of `test_ranks.py`: python ranks_worker.py FOLDER SCENARIO..."""

import contextlib
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from support.engines import loaded
from support.training import fsdp_on_a_cpu, grpo_trainer, logged
from torch import distributed
from torch.distributed.fsdp import FSDPModule

from attnpin.integrations.trl import attach

FOLDER = Path(sys.argv[1])
LORA = {"target_modules": "all-linear"}
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}
VLLM = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 32}
# The checkpoint is bfloat16, and FSDP2's mixed precision makes a float32 trainer match it.
SCENARIOS = {
    "fsdp": (torch.float32, None, FSDP | {"beta": 0.1}),
    "fsdp, lora, mixed precision": (torch.bfloat16, LORA, FSDP | {"bf16": True}),
    "fsdp, vllm": (torch.float32, LORA, FSDP | VLLM | {"bf16": True}),
    "ddp, vllm split in two": (torch.bfloat16, None, VLLM | {"vllm_tensor_parallel_size": 2}),
}


def run(dtype, lora, changes):
    with fsdp_on_a_cpu() if "fsdp" in changes else contextlib.nullcontext():
        trainer = grpo_trainer(loaded(FOLDER, dtype), FOLDER, lora, ddp_backend="gloo", **changes)
        attach(trainer).train()
    assert isinstance(trainer.model, FSDPModule) == ("fsdp" in changes)
    assert logged(trainer, "attnpin/identical") == [1, 1]
    assert min(logged(trainer, "grad_norm")) > 0
    AcceleratorState._reset_state(reset_partial_state=True)


if __name__ == "__main__":
    distributed.init_process_group(
        "gloo",
        f"file://{FOLDER / 'store'}",
        timedelta(seconds=240),
        world_size=int(os.environ["WORLD_SIZE"]),
        rank=int(os.environ["RANK"]),
    )
    for name in sys.argv[2:]:
        run(*SCENARIOS[name])
