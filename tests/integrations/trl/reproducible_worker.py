"""One rank of `test_reproducible.py`: python reproducible_worker.py FOLDER SCENARIO...

Each run has six samples a step. Its digests go to FOLDER/RANKS.json.
"""

import contextlib
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

from accelerate.state import AcceleratorState
from support.engines import loaded
from support.training import fsdp_on_a_cpu, grpo_trainer, logged
from torch import distributed

import attnpin
from attnpin.integrations.trl import attach, weights_by_file

FOLDER, RANKS = Path(sys.argv[1]), int(os.environ.get("WORLD_SIZE", "1"))
LORA = {"target_modules": "all-linear"}
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}
SAVING = {"max_steps": 7, "save_strategy": "steps", "save_steps": 6}  # an epoch has five
SCENARIOS = {
    "dapo": SAVING | {"beta": 0.1, "activation_checkpointing": True, "max_grad_norm": 0.1},
    "resumed": SAVING | {"beta": 0.1, "activation_checkpointing": True, "max_grad_norm": 0.1},
    "grpo": {"loss_type": "grpo", "lora": LORA, "bf16": True, "top_k": 20, "num_iterations": 2},
    "rloo": {"kind": "RLOO"},
    "fsdp": {"loss_type": "dr_grpo"} | (FSDP if RANKS > 1 else {}),
    "control": {},
    "colocated": {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 32},
    "server": {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": os.getenv("URL")},
}


def run(name):
    changes = {"max_steps": 3, "per_device_train_batch_size": 1 if RANKS > 1 else 2}
    changes["gradient_accumulation_steps"] = 6 // RANKS // changes["per_device_train_batch_size"]
    changes |= SCENARIOS[name] | ({"ddp_backend": "gloo"} if RANKS > 1 else {})
    with fsdp_on_a_cpu() if "fsdp" in changes else contextlib.nullcontext(), weights_by_file():
        trainer = grpo_trainer(loaded(FOLDER), FOLDER / f"{name} {RANKS}", **changes)
        attach(trainer, reproducible=name != "control")
        trainer.train(str(FOLDER / "dapo 1" / "checkpoint-6") if name == "resumed" else None)
    assert set(logged(trainer, "attnpin/identical")) == {1}
    digests = logged(trainer, "attnpin/weights_digest") or [attnpin.weights_digest(trainer.model)]
    AcceleratorState._reset_state(reset_partial_state=True)
    return digests


if __name__ == "__main__":
    rank = int(os.environ.get("RANK", "0"))
    if RANKS > 1:
        store = f"file://{FOLDER / f'store {RANKS}'}"
        distributed.init_process_group("gloo", store, timedelta(seconds=600), RANKS, rank)
    found = {name: run(name) for name in sys.argv[2:]}
    if rank == 0:
        (FOLDER / f"{RANKS}.json").write_text(json.dumps(found))
