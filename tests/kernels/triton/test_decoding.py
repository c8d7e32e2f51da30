"""`rollout`'s decoding step as a GPU would see it."""

import numpy as np
import pytest
import torch
from support import hybrids, models
from support.ahead_of_time import launches
from support.graphs import captures

import attnpin
from attnpin.engine.pages import Pages
from attnpin.engine.steps import Steps
from attnpin.kernels import graphs, operator, replay
from attnpin.kernels.context import fixed_indices
from attnpin.kernels.triton import primitives, recurrent
from attnpin.ops import devices

POLICY = attnpin.Policy("triton", invariant=True)
MODELS = {
    "qwen3": lambda: models.tiny("qwen3", torch.bfloat16),
    "gpt_oss": lambda: models.tiny("gpt_oss"),
    "deepseek_v3": lambda: models.tiny("deepseek_v3"),
    "lora": lambda: models.with_lora(models.tiny()),
    **{family: lambda family=family: hybrids.hybrid(family) for family in hybrids.KINDS},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_step_can_be_captured_and_builds_one_index(interpreter, name, monkeypatch):
    model = attnpin.pin(MODELS[name](), POLICY)
    root = model.get_base_model() if name == "lora" else model
    monkeypatch.setattr(devices, "primitives", lambda x: primitives)
    monkeypatch.setattr(devices, "recurrences", lambda x: recurrent)
    monkeypatch.setattr("attnpin.kernels.recurrent.CHUNKED_DEVICES", ("cpu",))
    monkeypatch.setattr(replay, "record", graphs.capture)
    monkeypatch.setattr(operator, "dispatch_modes_open", lambda: 0)  # shows their Python too
    steps = Steps(root, Pages(2, 4, root.device))
    slots = [steps.pages.start(), steps.pages.start()]
    with launches(90):
        steps.prefill(slots, [np.arange(3), np.arange(5)])
        for _ in range(2):  # before the third, nothing is captured
            steps.decode(np.array(slots), np.array([7, 8]))
    with launches(90) as rehearsed, captures(lambda: launches(90)) as found:
        steps.decode(np.array(slots), np.array([7, 8]))
    (captured,) = found
    assert list(steps.graphs.recorded) == [2]
    assert [x.source.hash() for x in captured] == [x.source.hash() for x in rehearsed]
    assert [x.name for x in captured].count("index_kernel") == 1


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_builds_one_index_a_step_once_a_step_is_checked(interpreter, cache):
    model, counts = attnpin.pin(models.tiny(), POLICY), []
    ids, layers = torch.tensor([[0, 5, 6], [7, 8, 9]]), model.config.num_hidden_layers

    def count(ids, scores):
        counts.append([x.name for x in seen].count("index_kernel"))
        seen.clear()
        return torch.zeros_like(scores)

    with launches(90) as seen:
        settings = {"max_new_tokens": 4, "eos_token_id": None, "cache_implementation": cache}
        model.generate(ids, attention_mask=ids > 0, logits_processor=[count], **settings)
    assert layers > 1
    assert counts == [layers, layers, 1, 1]


def test_an_index_is_shared_only_within_a_pass_and_by_calls_alike(subject):
    q, k, v = subject.normal(2, 6, 1)
    lengths, others = subject.tensor([6, 3]), subject.tensor([2, 5])
    calls = [(q, lengths), (q, others), (q[:, :2], lengths), (q, lengths)]

    def attend():
        return [subject(q, k, v, causal=True, kv_lens=kv_lens) for q, kv_lens in calls]

    for _ in range(2):
        with fixed_indices():
            shared = attend()
        assert all(map(torch.equal, shared, attend()))
        lengths -= 1
