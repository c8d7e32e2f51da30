import pytest
import torch

from attnpin.dispatch import environment, routing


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
