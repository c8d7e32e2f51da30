import pytest
import torch

from attnpin.dispatch.environment import NO_AUTOTUNE


@pytest.fixture(autouse=True)
def _no_autotuning(fresh_selection, monkeypatch):
    """On a GPU, flex would time dozens of kernels for each case."""
    if torch.cuda.is_available():
        monkeypatch.setenv(NO_AUTOTUNE, "1")
