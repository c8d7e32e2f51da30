"""Each GPU adapter pinned on whole models, through the public call, with the kernels mocked."""

import pytest
import torch
from support.models import alone, gradients, packed, padded, rescore, sample, sequences, tiny

import attnpin
from attnpin.backends.base import Installation
from attnpin.backends.registry import BACKENDS
from attnpin.dispatch import machines, routing

ROUNDING = {"rtol": 0, "atol": 0.03}  # of float16 logits, which reach about 4


@pytest.fixture
def as_if_on_h100(mocks, monkeypatch):
    monkeypatch.setattr(routing, "device_record", lambda _: machines.KNOWN_DEVICES["h100"])
    for backend in BACKENDS.values():
        monkeypatch.setattr(type(backend), "installation", lambda _: Installation("0"))
    routing.forget()
    yield
    routing.forget()


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("flash2", "gemma2"),
        ("flash3", "mistral"),
        ("flash4", "gemma2"),
        ("sdpa_flash", "gemma3_text"),
        ("cudnn", "mistral"),
        ("sdpa_efficient", "gpt2"),
    ],
)
def test_sampling_scoring_packing_and_training(as_if_on_h100, name, family):
    stock, model = tiny(family, torch.float16), attnpin.pin(tiny(family, torch.float16), name)
    with attnpin.record() as calls:
        for cache in ("dynamic", "static"):
            keywords = {"cache_implementation": cache, "disable_compile": True}
            rows, sampled = sample(model, sequences(9, 3, 6), steps=3, **keywords)
            torch.testing.assert_close(sampled, rescore(stock, rows, 3).float(), **ROUNDING)
        torch.testing.assert_close(model(**packed(rows)).logits[0], alone(stock, rows), **ROUNDING)
        batch = padded(rows)
        torch.testing.assert_close(gradients(model, batch), gradients(stock, batch), **ROUNDING)
    assert {call.backend for call in calls} == {name}
