"""What earlier releases pickled opens, still pinned."""

import copy
import gzip
import pickle
from pathlib import Path

import pytest
import torch

import attnpin
from attnpin.distributed.pins import policy_of

IDS = torch.arange(2, 14).view(2, 6)


def load(name, release="fea7476"):
    path = Path(__file__).with_name(f"{release}-{name}.pickle.gz")
    return pickle.loads(gzip.decompress(path.read_bytes()))


@pytest.mark.parametrize("name", ["experts", "gpt2", "backend only", "checkpointed", "lora"])
def test_a_pinned_model_opens_with_its_pin(name):
    model, stored = load("models")[name]
    policy = policy_of(model)
    assert policy.invariant == (name != "backend only")
    fresh = attnpin.pin(attnpin.unpin(copy.deepcopy(model)), policy)
    with attnpin.record() as calls:
        logits = model(IDS).logits
    assert [call.backend for call in calls] == ["native" if policy.invariant else "reference"]
    assert torch.equal(logits, fresh(IDS).logits)
    assert torch.equal(logits, pickle.loads(pickle.dumps(model))(IDS).logits)
    # Not bit for bit, since torch's own `cos` differs between processors.
    torch.testing.assert_close(logits, stored, atol=1e-6, rtol=1e-5)
    assert attnpin.verify(model).ok or not policy.invariant


@pytest.mark.parametrize("name", ["dense", "hybrid", "float32 head"])
def test_a_model_of_the_second_form_opens_and_samples(name):
    model, stored = load("models", "78849e5")[name]
    assert policy_of(model).invariant
    torch.testing.assert_close(model(IDS).logits, stored, atol=1e-6, rtol=1e-5)
    drawn = attnpin.rollout(model, IDS, max_new_tokens=5)
    assert torch.equal(attnpin.score(model, drawn.input_ids)[:, 6:], drawn.logprobs[:, 6:])
    again = pickle.loads(pickle.dumps(model))  # with recorded steps to leave behind
    assert torch.equal(again(IDS).logits, model(IDS).logits)


def test_a_layer_of_one_is_pinned_before_any_pass():
    model, _ = load("models")["experts"]
    x = torch.randn(5, 8)
    expected = attnpin.ops.linear(x, model.lm_head.weight)
    assert torch.equal(model.lm_head(x), expected)
    assert torch.equal(model.lm_head(input=x), expected)


def test_a_checkpointed_model_still_trains():
    model, _ = load("models")["checkpointed"]
    with attnpin.record() as calls:
        model.train()(IDS, labels=IDS).loss.backward()
    assert [call.backend for call in calls] == ["native"] * 2


def test_a_policy_and_an_attention_module_open():
    found, q = load("others"), torch.randn(1, 4, 2, 8)
    assert found["policy"] == attnpin.Policy(
        ["native", "reference"], exclude="flex", invariant=True
    )
    expected = attnpin.attention(q, q, q, causal=True, sinks=torch.ones(2), policy=found["policy"])
    assert torch.equal(found["attention"](q, q, q), expected)
    assert found["attention"].policy.invariant


def test_released_imports():
    from attnpin.integrations.transformers import EXACT_OPTIONS, compile, pin, unpin

    assert (compile, pin, unpin) == (attnpin.compile, attnpin.pin, attnpin.unpin)
    assert EXACT_OPTIONS["emulate_precision_casts"]
