"""Decoding as on a GPU: captured at start-up, padded to a bucket, and replayed by SGLang."""

import pytest
import torch
from support import sglang_graphs
from support.engines import train, trainers
from support.models import sequences, with_lora
from support.sglang_engines import Drawn, engine, forked, params

from attnpin.integrations.sglang import update_weights


def assert_graphs_are_exact(started, model, **scoring):
    """Three sequences take the graph for four, and leave one at a time."""
    sglang_graphs.count_replays()
    prompts = [row.tolist() for row in sequences(5, 2, 3)]
    settings = [params(max_new_tokens=count) for count in (2, 3, 6)]
    outputs = started.generate(None, settings, prompts, return_logprob=True)
    assert sglang_graphs.count_replays() >= 5
    for drawn in map(Drawn.of, prompts, [1.0] * 3, outputs):
        assert drawn.logprobs == drawn.scored(model, **scoring)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text", "nemotron_h"])
@forked
def test_windows_experts_and_recurrent_layers(tmp_path, family):
    model = trainers(tmp_path, family)
    sglang_graphs.install([1, 4])
    with engine(tmp_path) as started:
        assert_graphs_are_exact(started, model)


@forked
def test_graphs_outlast_new_weights_and_come_back_after_other_changes(tmp_path):
    model = trainers(tmp_path, "qwen3_moe", torch.bfloat16)
    sglang_graphs.install([1, 4])
    with engine(tmp_path) as started:
        update_weights(started, train(model))
        assert_graphs_are_exact(started, model)
        for banned in (list(range(20, 90)), list(range(30, 60)), []):
            update_weights(started, model, banned_tokens=banned)
            assert_graphs_are_exact(started, model, banned_tokens=banned)
        with torch.autocast("cpu", torch.bfloat16):
            update_weights(started, model := with_lora(model, target_modules=["q_proj", "o_proj"]))
            assert_graphs_are_exact(started, model)
