"""Operators run on the set of kernels that the pin chose, and the lock file records it."""

import json
import sys
from types import ModuleType

import pytest
import torch
from support.models import pinned, tiny

import attnpin
from attnpin.backends.native import Native
from attnpin.backends.registry import BACKENDS
from attnpin.kernels import sets
from attnpin.kernels.cpu import primitives, recurrent
from attnpin.ops import devices

IDS = torch.arange(3, 9)[None]


@pytest.fixture
def second(monkeypatch):
    """A backend and a set in `reference`'s place. Lists the set's kernels that are called."""
    called = []

    def noting(name):
        return lambda *args, **kwargs: (
            called.append(name) or vars(primitives)[name](*args, **kwargs)
        )

    module = ModuleType("second.primitives")
    module.__getattr__ = lambda name: (
        noting(name) if callable(vars(primitives).get(name)) else getattr(primitives, name)
    )
    monkeypatch.setitem(sys.modules, "second.primitives", module)
    monkeypatch.setitem(sys.modules, "second.recurrent", recurrent)
    monkeypatch.setitem(sets.KERNEL_SETS, "reference", sets.KernelSet("cpu", "second", 7))
    monkeypatch.setitem(BACKENDS, "reference", type("Second", (Native,), {"name": "reference"})())
    yield called
    devices._module.cache_clear()


def test_each_pin_has_its_own_set_in_both_passes(second):
    usual, other = pinned(), attnpin.pin(tiny(), attnpin.Policy("reference", invariant=True))
    attnpin.score(usual, IDS).sum().backward()
    assert not second
    loss = attnpin.score(other, IDS).sum()
    forward = len(second)
    loss.backward()
    assert 0 < forward < len(second)


def test_the_lock_file_names_the_set(second, tmp_path):
    path = tmp_path / "run.lock"
    attnpin.write_lock(pinned(), path)
    written = json.loads(path.read_text())
    assert (written["format_version"], written["kernels"]) == (3, "native")
    path.write_text(json.dumps(written | {"kernels": "other"}))
    with pytest.raises(attnpin.InvarianceError, match=r"kernels.*other.*native"):
        attnpin.pin(tiny(), lock=path)
