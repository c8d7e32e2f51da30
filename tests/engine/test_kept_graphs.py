"""Recorded decoding steps last from one `rollout` to the next, for as long as they are right."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from peft.helpers import rescale_adapter_scale
from support.models import padded, pinned, sequences, with_lora
from transformers.models.llama import modeling_llama

import attnpin
from attnpin.engine.graphs import bucket
from attnpin.engine.runner import Runner
from attnpin.engine.snapshots import DeepSnapshot
from attnpin.kernels import replay

PROMPTS = padded(sequences(9, 3, 6, 4, 7), "left")


def sample(model, rows=5, **keywords):
    prompts = {name: x[:rows] for name, x in PROMPTS.items()}
    return attnpin.rollout(model, **prompts, max_new_tokens=8, seeds=range(rows), **keywords)


def assert_exact(model, rows=5):
    expected = sample(model, rows, cache=transformers.DynamicCache(config=model.config))
    found = sample(model, rows)
    assert all(map(torch.equal, found, expected))
    return found.logprobs


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], replay.record

    def counting(*args):
        result, found = record(*args)
        made.append(found is not None)
        return result, found

    monkeypatch.setattr(replay, "record", counting)
    return made


def test_a_bucket_is_at_most_a_quarter_larger_and_there_are_few():
    sizes = {rows: bucket(rows) for rows in range(1, 257)}
    assert all(rows <= size <= 1.25 * rows for rows, size in sizes.items())
    assert len(set(sizes.values())) == 28


@pytest.mark.parametrize("kind", ["plain", "lora", "float32 head", "experts"])
def test_one_recording_serves_later_calls_fewer_rows_and_new_weights(kind, recordings):
    model = pinned("qwen3_moe" if kind == "experts" else "llama", torch.bfloat16)
    if kind == "float32 head":
        model.lm_head.float()
    model = with_lora(model) if kind == "lora" else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    first = assert_exact(model)
    attnpin.score(model, **PROMPTS).sum().backward()
    optimizer.step()
    second = assert_exact(model)
    model.load_state_dict({name: x * 0.9 for name, x in model.state_dict().items()})
    third = assert_exact(model)
    assert_exact(model, rows=4)
    assert recordings == [True]
    assert not torch.equal(first, second)
    assert not torch.equal(second, third)


def _scale(model, _):
    model.model.model.layers[0].self_attn.q_proj.scaling["default"] = 0.5


def _patch_a_function(model, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))


def _patch_a_class(model, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: -x)


CHANGES = {
    "an adapter's scale": _scale,
    "adapters off": lambda model, _: model.base_model.disable_adapter_layers(),
    "a merge": lambda model, _: model.merge_adapter(),
    "the config": lambda model, _: setattr(model.config, "num_hidden_layers", 1),
    "assigned weights": lambda model, _: model.load_state_dict(
        {name: -x for name, x in model.state_dict().items()}, assign=True
    ),
    "the dtype": lambda model, _: model.bfloat16(),
    "a function": _patch_a_function,
    "a class": _patch_a_class,
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_recording_outlasts_another_change(change, monkeypatch, recordings):
    model = with_lora(pinned())
    before = assert_exact(model)
    assert recordings == [True]
    CHANGES[change](model, monkeypatch)
    assert not torch.equal(assert_exact(model), before)


def test_autocast_and_a_passing_scale_leave_nothing_behind():
    model = with_lora(pinned())
    before = assert_exact(model)
    for context in (torch.autocast("cpu", torch.bfloat16), rescale_adapter_scale(model, 0.5)):
        with context:
            assert not torch.equal(assert_exact(model), before)
        assert torch.equal(assert_exact(model), before)


def test_a_copy_has_recordings_of_its_own_and_none_keeps_a_model_alive():
    model = pinned()
    before = assert_exact(model)
    other = copy.deepcopy(model)
    other.lm_head.weight.data.neg_()
    assert not torch.equal(assert_exact(other), before)
    held = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert held() is None


def test_the_trial_shares_the_prompts_pass_and_undisturbed_steps_are_not_checked(monkeypatch):
    model, calls = pinned(), []
    prompt = {name: x[:1] for name, x in PROMPTS.items()}
    expected = attnpin.rollout(model, **prompt, max_new_tokens=30, seeds=[0])
    for owner, name in ((Runner, "logits"), (DeepSnapshot, "holds")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, m=method: calls.append(m.__name__) or m(*a))
    found = attnpin.rollout(model, **prompt, max_new_tokens=30, seeds=[0])
    assert all(map(torch.equal, found, expected))
    assert calls == ["holds", "logits", "holds"]
