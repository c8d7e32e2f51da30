import os

# Read when huggingface_hub is imported; TRL's trainers would otherwise report their use.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# TRL imports vLLM, which would report its use too, and look for this machine's public address.
os.environ.update(
    dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"), "127.0.0.1"),
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)

import pytest
import torch

from attnpin.dispatch import environment, routing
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


@pytest.fixture(autouse=True)
def fresh_selection(monkeypatch):
    """No variable set, no warning spent, and nothing remembered from or left to another test."""
    for name in environment.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(environment, "_warned", set())
    environment._fold.cache_clear()
    yield
    routing.forget()


@pytest.fixture
def qkv():
    return torch.randn(3, 2, 6, 4, 16, generator=torch.Generator().manual_seed(0)).unbind()


@pytest.fixture
def torch_determinism():
    """`torch.use_deterministic_algorithms`, undone after the test."""
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)
