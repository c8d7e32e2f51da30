"""One launch that touches each axis, short enough to run on every set of versions."""

from operator import attrgetter

import pytest
import torch
from support import faults, parallel
from support.meshes import Launch, on
from support.models import padded, pinned, sequences
from torch import distributed

import attnpin


def bans_tokens_of_a_split_vocabulary(mesh):
    alone, model = pinned(), attnpin.parallelize(pinned(), mesh)
    prompts, banned = padded(sequences(9, 3), "left"), range(30, 90)  # some of each rank's
    keywords = {"max_new_tokens": 6, "seeds": [1, 2], "banned_tokens": banned}
    drawn = attnpin.rollout(model, **prompts, **keywords)
    assert all(map(torch.equal, drawn, attnpin.rollout(alone, **prompts, **keywords)))
    for each in (model, alone):
        scored = attnpin.score(
            each, *drawn[:2], completion_mask=drawn.completion_mask, banned_tokens=banned
        )
        assert torch.equal(scored, drawn.logprobs)
        scored.sum().backward()
    gradient = model.lm_head.weight.grad.full_tensor()
    torch.testing.assert_close(gradient, alone.lm_head.weight.grad)
    assert not gradient[30:90].any()
    with pytest.raises(ValueError, match="banned_tokens"):
        attnpin.rollout(model, **prompts, **keywords | {"banned_tokens": [distributed.get_rank()]})


SCENARIOS = [
    on("tp2", bans_tokens_of_a_split_vocabulary),
    on("tp2", parallel.trains, family="qwen3", lora=True),
    on("tp2", parallel.trains, family="qwen3_moe"),
    on("cp2", parallel.trains, family="gemma2", checkpointed="plain"),
    on("cp2", parallel.packs, family="qwen3_moe"),
    on("ep2", parallel.trains, family="deepseek_v3", dtype="bfloat16"),
    on("ep2", parallel.trains, family="gpt_oss"),
    on("dp2", parallel.trains, family="qwen3_moe"),
    on("tp2", parallel.serves_an_engine, family="qwen3_moe"),
    on("ep2", faults.replays_its_steps, family="qwen3_moe"),
    on("tp2", parallel.as_one_process, model_type="qwen3_next"),
    on("cp2", parallel.as_one_process, model_type="nemotron_h"),
]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(2, __file__, "SCENARIOS", tmp_path_factory.mktemp("ranks"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("scenario", SCENARIOS, ids=attrgetter("name"))
def test_on_two_ranks(launch, scenario):
    launch.check(scenario)
