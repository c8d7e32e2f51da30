import os

# Read when huggingface_hub is imported; TRL's trainers would otherwise report their use.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import pytest
import torch

from attnpin.kernels.cpu import attention, core, primitives


@pytest.fixture(autouse=True)
def _restore_thread_count():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def on_each_instruction_set():
    """A function that runs `compute()` on every build of the kernels and returns the results."""

    def run(compute):
        results = {}
        for name, kernels in core.instruction_sets().items():
            with pytest.MonkeyPatch.context() as patch:
                for module in (attention, primitives):
                    patch.setattr(module, "kernels", lambda kernels=kernels: kernels)
                results[name] = compute()
        return results

    return run
