from types import SimpleNamespace

import pytest
import torch
from support.hybrids import hybrid
from support.models import INVARIANT, pinned

import attnpin
from attnpin.engine import step
from attnpin.engine.detection import detect
from attnpin.engine.runner import Runner


def detected(model):
    runner = Runner(model)
    return detect(runner, runner.logits)


def test_each_layer_that_remembers_is_found_in_order_with_its_sizes():
    layers, objection = detected(pinned("gpt_oss"))
    assert objection is None
    assert [layer.options["window_size"] for layer in layers] == [(3, 0), None]
    assert {(x.heads, *x.held[0].shape[2:]) for x in layers} == {(4, 2, 16)}
    layers, objection = detected(attnpin.pin(hybrid("lfm2"), INVARIANT))
    assert (objection, [layer.heads for layer in layers]) == (None, [0, 4])


def test_a_layer_that_mixes_tokens_behind_the_caches_back_is_found_out():
    model = pinned()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out.roll(1, 1))
    assert "by means that no cache can follow" in detected(model).objection


def test_nans_are_named_and_are_not_held_against_the_model():
    model, ids = pinned(), torch.tensor([[5, 6], [7, 8]])
    model.lm_head.weight.data[3, 3] = torch.nan
    assert detected(model).objection == "gives NaNs"
    with pytest.raises(ValueError, match="NaN"):
        attnpin.rollout(model, ids, max_new_tokens=2)
    model.lm_head.weight.data[3, 3] = 0
    attnpin.rollout(model, ids, max_new_tokens=2, max_rows=1)  # which only our own loop can keep


def test_tritons_cache_is_as_wide_as_its_kernel_wants(monkeypatch):
    """So that no call copies the cache to pad it. The zeros change no bit."""
    model = pinned("deepseek_v3")
    monkeypatch.setattr(step, "explain", lambda *_, **__: SimpleNamespace(backend="triton"))
    layers, objection = detected(model)
    assert objection is None
    assert [x.shape[3] for x in layers[0].held] == [32, 16]  # for 20 and 14
