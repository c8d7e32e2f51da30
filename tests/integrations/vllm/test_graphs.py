"""A GPU's start-up and full graphs, with vLLM's GPU runner in Triton's interpreter."""

import copy

import pytest
import torch
from support.engines import (
    both_logprobs,
    compiling,
    generate,
    gpu_engine,
    params,
    prompts,
    train,
    trainers,
)
from support.hybrids import HYBRIDS
from support.isolation import isolated
from support.models import with_lora

from attnpin.integrations.vllm import update_weights

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("runner", ["triton"])]
DECODING = {"cudagraph_mode": "FULL_DECODE_ONLY"}
VERLS = {"cudagraph_mode": "FULL_AND_PIECEWISE"}  # of which the piecewise need a compiler


def assert_graphs_are_exact(llm, model):
    """Three sequences take the graph for four, and leave one at a time."""
    llm.collective_rpc("count_replays")
    outputs = generate(llm, prompts(5, 2, 3), [params(max_tokens=count) for count in (2, 3, 4)])
    assert set(llm.collective_rpc("count_replays")) == {3}
    assert torch.equal(*both_logprobs(model, outputs))


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family == "nemotron_h" else pytest.mark.exhaustive)
        for family in HYBRIDS
    ],
)
@isolated
def test_recurrent_layers_have_graphs_by_default(tmp_path, runner, family):
    model = trainers(tmp_path, family)
    with gpu_engine(tmp_path) as llm:
        assert_graphs_are_exact(llm, model)


@isolated
def test_graphs_outlast_new_weights_and_come_back_after_autocast_and_an_adapter(tmp_path, runner):
    model = trainers(tmp_path, "qwen3_moe", torch.bfloat16)
    with gpu_engine(tmp_path, compilation_config=DECODING) as llm:
        model.model.layers[0].self_attn.q_proj.weight.data.neg_()
        update_weights(llm, model)
        assert_graphs_are_exact(llm, model)
        with torch.autocast("cpu", torch.bfloat16):
            update_weights(llm, model := with_lora(model, target_modules=["q_proj", "o_proj"]))
            assert_graphs_are_exact(llm, model)


@pytest.mark.exhaustive
@compiling
@isolated
def test_a_compiled_engine_has_graphs_after_a_default_trl_update(tmp_path, runner):
    """Its first graphs are left out: the mock can't record inside Inductor's code."""
    model = trainers(tmp_path, dtype=torch.bfloat16, num_hidden_layers=1)
    with gpu_engine(tmp_path, capture=False, compilation_config={"mode": 3}) as llm:
        mode = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode
        assert mode.name == "FULL_AND_PIECEWISE"
        with torch.autocast("cpu", torch.bfloat16):
            update_weights(llm, model)
            assert_graphs_are_exact(llm, model)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "asked"), [("llama", VERLS), ("gpt_oss", {})])
@isolated
def test_tensor_parallelism_has_graphs_by_default(tmp_path, runner, family, asked):
    model = trainers(tmp_path, family)
    with gpu_engine(tmp_path, tensor_parallel_size=2, compilation_config=asked) as llm:
        assert_graphs_are_exact(llm, model)
        update_weights(llm, model := with_lora(model, target_modules=["q_proj", "o_proj"]))
        assert_graphs_are_exact(llm, model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
@isolated
def test_graphs_outlast_a_deep_sleep(tmp_path, runner, family):
    """The adapter has them captured again, while the runner still holds a real step's pages."""
    model = trainers(tmp_path, family)
    with gpu_engine(tmp_path, compilation_config=DECODING, enable_sleep_mode=True) as llm:
        for trained in (model, with_lora(copy.deepcopy(model), target_modules=["q_proj"])):
            llm.sleep(2)
            llm.wake_up(["weights"])
            update_weights(llm, train(trained))
            llm.wake_up(["kv_cache"])
            assert_graphs_are_exact(llm, trained)
