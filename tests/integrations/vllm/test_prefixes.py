"""Prefix caching for models with recurrent layers, whose states vLLM keeps at the ends of pages."""

from unittest import mock

import pytest
import torch
from support.engines import (
    after_0_24,
    both_logprobs,
    engine,
    generate,
    gpu_engine,
    params,
    prompts,
    trainers,
)
from support.hybrids import HYBRIDS, IN_CHUNKS, scans_in_chunks
from support.isolation import RUNNERS, isolated

ROOMY = {"max_model_len": 128, "max_num_batched_tokens": 64, "enable_prefix_caching": True}


def converse(llm):
    """A prompt that ends just short of two pages, and then three that begin as it went on.

    Gives all the outputs, and how many whole pages each took from the cache.
    """
    page = llm.llm_engine.vllm_config.cache_config.block_size
    outputs = generate(llm, prompts(2 * page - 2), params())
    said = [*outputs[0].prompt_token_ids, *outputs[0].outputs[0].token_ids]
    later = [[*said, 9], [*said[:page], 7, 8, 9], [*said[:page], 8]]
    outputs += generate(llm, [{"prompt_token_ids": ids} for ids in later], params(max_tokens=3))
    return outputs, [output.num_cached_tokens / page for output in outputs]


def cases():
    for runner in RUNNERS:
        for family in HYBRIDS:
            in_ci = runner == "standalone" and family in ("qwen3_5_text", "lfm2")
            marks = pytest.mark.slow if in_ci else pytest.mark.exhaustive
            yield pytest.param(runner, family, marks=marks)


@pytest.mark.parametrize(("runner", "family"), list(cases()))
@isolated
def test_states_from_prefill_and_from_decoding_are_reused(tmp_path, runner, family):
    model = trainers(tmp_path, family)
    with engine(tmp_path, **ROOMY) as llm:
        outputs, reused = converse(llm)
    assert reused == [0, 2, 1, 1]
    assert torch.equal(*both_logprobs(model, outputs))


@pytest.mark.exhaustive
@pytest.mark.parametrize("runner", ["triton"])
@isolated
def test_a_graph_follows_a_state_to_its_next_page(tmp_path, runner):
    model = trainers(tmp_path, "nemotron_h")
    with gpu_engine(tmp_path, **ROOMY) as llm:
        outputs, reused = converse(llm)
        assert llm.collective_rpc("count_replays")[0] >= 6
    assert reused == [0, 2, 1, 1]
    assert torch.equal(*both_logprobs(model, outputs))


@pytest.mark.exhaustive
@isolated
def test_states_stay_right_as_sequences_share_prefixes_and_are_preempted(tmp_path):
    model, (whole,) = trainers(tmp_path, "qwen3_5_text"), prompts(90)
    cuts = torch.randint(1, 90, (12,), generator=torch.Generator().manual_seed(0)).tolist()
    batch = [{"prompt_token_ids": whole["prompt_token_ids"][:cut]} for cut in cuts]
    with engine(tmp_path, **ROOMY) as llm:
        llm.enqueue(batch, [params(max_tokens=5 + cut % 20) for cut in cuts], use_tqdm=False)
        for _ in range(4):
            llm.llm_engine.step()
        llm.reset_prefix_cache(reset_running_requests=True)
        outputs = llm.wait_for_completion(use_tqdm=False)
    assert any(output.num_cached_tokens for output in outputs)
    assert torch.equal(*both_logprobs(model, outputs))


@pytest.mark.exhaustive
@pytest.mark.parametrize("runner", RUNNERS)
@isolated
def test_it_can_be_turned_off(tmp_path, runner):
    model = trainers(tmp_path, "qwen3_5_text")
    with engine(tmp_path, **ROOMY | {"enable_prefix_caching": False}) as llm:
        outputs, reused = converse(llm)
    assert not any(reused)
    assert torch.equal(*both_logprobs(model, outputs))


@pytest.mark.exhaustive
@pytest.mark.parametrize("runner", RUNNERS)
@after_0_24
@isolated
def test_matches_inside_a_page(tmp_path, runner):
    model, (first,) = trainers(tmp_path, "qwen3_5_text"), prompts(42)
    second = {"prompt_token_ids": [*first["prompt_token_ids"], 7, 8, 9]}
    with engine(tmp_path, block_size=32, prefix_match_unit=4, **ROOMY) as llm:
        outputs = generate(llm, [first], params()) + generate(llm, [second] * 2, params())
    assert [output.num_cached_tokens for output in outputs[:2]] == [0, 40]
    assert torch.equal(*both_logprobs(model, outputs))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", IN_CHUNKS)
@isolated
def test_a_page_may_end_inside_one_of_a_gpus_chunks(tmp_path, family):
    model = trainers(tmp_path, family, **IN_CHUNKS[family])
    with scans_in_chunks(), engine(tmp_path, block_size=44, **ROOMY) as llm:
        assert llm.llm_engine.vllm_config.cache_config.block_size == 44
        outputs, reused = converse(llm)
        assert torch.equal(*both_logprobs(model, outputs))
    assert reused == [0, 2, 1, 1]
    assert not torch.equal(*both_logprobs(model, outputs))  # those of the recurrence


@pytest.mark.exhaustive
@isolated
def test_the_control_leaves_a_recurrent_state_behind(tmp_path):
    from attnpin.integrations.vllm import states

    model = trainers(tmp_path, "qwen3_5_text")
    fewer = {kind: copiers[:1] for kind, copiers in states.COPIERS.items()}
    with (
        mock.patch.dict(states.COPIERS, fewer),
        mock.patch("attnpin.compat.vllm_0_24._carry_states"),
        engine(tmp_path, **ROOMY) as llm,
    ):
        outputs, _ = converse(llm)
    assert not torch.equal(*both_logprobs(model, outputs))
