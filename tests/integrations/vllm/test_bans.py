"""Tokens that an engine never draws, and `min_tokens`."""

from functools import partial

import pytest
import torch
from support.engines import both_logprobs, engine, generate, is_exact, params, prompts, trainers
from support.isolation import isolated
from support.models import VOCABULARY

from attnpin.integrations.vllm import update_weights

pytestmark = pytest.mark.slow
PADDING = range(VOCABULARY // 2, VOCABULARY)


def mask_from(wrapper, size):
    """As verl does."""

    def compute_logits(hidden):
        logits = wrapper.served.logits(hidden)
        logits[..., size:] = -torch.inf
        return logits

    wrapper.compute_logits = compute_logits


@pytest.mark.parametrize("mode", ["processed_logprobs", "raw_logprobs"])
@isolated
def test_banned_tokens_are_never_drawn_and_leave_the_normaliser(tmp_path, mode):
    model, options = trainers(tmp_path), {"attnpin": {"banned_tokens": list(PADDING)}}
    batch = [{"prompt_token_ids": [5, 6, 7]}]
    with engine(tmp_path, additional_config=options, logprobs_mode=mode) as llm:
        outputs = generate(llm, batch, params(n=3, max_tokens=8, temperature=2, prompt_logprobs=0))
    assert max(max(drawn.token_ids) for drawn in outputs[0].outputs) < PADDING.start
    temperatures = [2.0 if mode == "processed_logprobs" else 1.0]
    assert torch.equal(*both_logprobs(model, outputs, temperatures, banned_tokens=PADDING))
    assert not torch.equal(*both_logprobs(model, outputs, temperatures))


@isolated
def test_an_update_brings_the_ban_and_a_host_may_mask_no_more(tmp_path):
    model = trainers(tmp_path)
    with engine(tmp_path) as llm:
        for bad, message in [([VOCABULARY], "vocabulary's ids run"), ([0.5], "of integers")]:
            with pytest.raises((ValueError, TypeError), match=message):
                update_weights(llm, model, banned_tokens=bad)
        update_weights(llm, model, banned_tokens=torch.tensor(PADDING))
        with pytest.raises(
            ValueError, match=f"bans {len(PADDING)} tokens, and the update names no"
        ):
            update_weights(llm, model)
        assert is_exact(llm, model, banned_tokens=PADDING)
        update_weights(llm, model, banned_tokens=[])
        assert is_exact(llm, model)

        llm.apply_model(partial(mask_from, size=PADDING.start))
        with pytest.raises(ValueError, match="name what it masks in banned_tokens"):
            update_weights(llm, model, banned_tokens=PADDING[1:])
        with pytest.raises(ValueError, match="wrapped the model's compute_logits"):
            is_exact(llm, model)
        update_weights(llm, model, banned_tokens=PADDING)
        assert is_exact(llm, model, banned_tokens=PADDING)


@isolated
def test_min_tokens_changes_the_draw_and_no_logprob(tmp_path):
    model, stops = trainers(tmp_path), list(range(10, VOCABULARY))
    settings = [
        params(temperature=t, min_tokens=3, max_tokens=20, stop_token_ids=stops)
        for t in (1, 0.7, 0)
    ]
    with engine(tmp_path) as llm:
        outputs = generate(llm, prompts(4, 2, 5), settings)
    for drawn in (output.outputs[0].token_ids for output in outputs):
        assert len(drawn) > 3
        assert max(drawn[:3]) < 10
    assert torch.equal(*both_logprobs(model, outputs, [1, 0.7, 0]))
