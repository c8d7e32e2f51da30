"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
from support.conformance import Subject

from attnpin.backends.registry import BACKENDS
from attnpin.backends.triton import Triton
from attnpin.dispatch import routing

# A submodule, since without the package this very folder would be imported as `triton`.
pytest.importorskip("triton.language", reason="Triton is published for Linux only")


@pytest.fixture
def capability():
    """Whose tiles the interpreter uses. Tests override this by parametrizing it."""
    return (9, 0)


@pytest.fixture
def interpreter(capability, monkeypatch):
    """The `triton` backend takes CPU tensors."""
    from support.interpreter import interpreted

    limits = tuple(limit for limit in Triton.limits if limit.field != "device.type")
    monkeypatch.setattr(Triton, "limits", limits)
    routing.forget()
    with interpreted(capability):
        yield
    routing.forget()


@pytest.fixture
def device(request):
    if torch.cuda.is_available():
        return "cuda"
    request.getfixturevalue("interpreter")
    return "cpu"


@pytest.fixture
def subject(device):
    return Subject(BACKENDS["triton"], device)


@pytest.fixture
def invariant(device):
    return Subject(BACKENDS["triton"], device, invariant=True)


@pytest.fixture
def triton_operators(monkeypatch):
    """The operators run a GPU's kernels on CPU tensors, and pinned models take a GPU's chunks."""
    from attnpin.kernels.triton import primitives, recurrent

    if not torch.cuda.is_available():
        monkeypatch.setattr("attnpin.ops.devices.primitives", lambda x: primitives)
        monkeypatch.setattr("attnpin.ops.devices.recurrences", lambda x: recurrent)
        monkeypatch.setattr("attnpin.kernels.recurrent.CHUNKED_DEVICES", ("cpu",))
