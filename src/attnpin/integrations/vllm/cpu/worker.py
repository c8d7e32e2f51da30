"""vLLM's CPU worker, with Python in place of its compiled operators."""

import os
import tempfile
import uuid
from typing import Any

import torch
from vllm.v1.worker import cpu_worker

from attnpin.compat import vllm as internals
from attnpin.integrations.vllm.cpu import operators
from attnpin.integrations.vllm.cpu.platform import is_interpreted
from attnpin.integrations.vllm.cpu.replaying import Replays
from attnpin.integrations.vllm.cpu.sleeping import Sleeping
from attnpin.integrations.vllm.worker import Pinned

_set_num_threads = torch.set_num_threads


class CPUWorker(Pinned, Sleeping, cpu_worker.CPUWorker):
    def __init__(self, *, distributed_init_method: str, **keywords: Any) -> None:
        internals.supply_cpu_operators(operators, is_interpreted())
        if distributed_init_method == "env://" and os.environ.get("WORLD_SIZE") == "1":
            # As TRL starts it. One process needs no open port, nor the name lookup that it brings.
            distributed_init_method = f"file://{tempfile.gettempdir()}/attnpin-{uuid.uuid4().hex}"
        super().__init__(distributed_init_method=distributed_init_method, **keywords)

    def load_model(self, **keywords: Any) -> None:
        super().load_model(**keywords)
        torch.set_num_threads = _set_num_threads  # vLLM has disabled it for the whole process
        self._pinned.forward = Replays(self._pinned)
