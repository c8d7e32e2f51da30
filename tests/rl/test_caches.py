"""A cache that the caller keeps between turns."""

import pytest
import torch
from support.models import padded, pinned, sequences, tiny
from transformers import DynamicCache, StaticCache

import attnpin

ENDS = list(range(70, 101))
REPLIES = sequences(2, 4, 1)


def turn(model, batch, cache=None, **keywords):
    keywords = {"max_new_tokens": 5, "seeds": [1, 2, 3], "eos_token_id": ENDS, **keywords}
    return attnpin.rollout(
        model, **batch, **keywords, **({} if cache is None else {"cache": cache})
    )


def first_turn(model, cache, side="left"):
    drawn = turn(model, padded(sequences(6, 2, 4), side), cache)
    assert len(drawn.completion_mask.sum(1).unique()) > 1
    return drawn


def appended(drawn):
    return {name: torch.cat([getattr(drawn, name), x], 1) for name, x in padded(REPLIES).items()}


def padded_anew(drawn):
    rows = zip(drawn.input_ids, drawn.attention_mask.bool(), REPLIES, strict=True)
    return padded([torch.cat([ids[real], reply]) for ids, real, reply in rows], "left")


@pytest.mark.parametrize(
    ("family", "side", "continued", "static"),
    [
        ("llama", "left", appended, False),
        ("llama", "right", padded_anew, False),
        ("llama", "right", appended, True),
        ("gemma2", "right", appended, False),
    ],
)
def test_later_turns_are_those_sampled_without_it(family, side, continued, static):
    model = pinned(family)
    cache = StaticCache(model.config, max_cache_len=40) if static else DynamicCache()
    drawn = first_turn(model, cache, side)
    for _ in range(2):
        batch = continued(drawn)
        drawn = turn(model, batch, cache)
        assert all(map(torch.equal, drawn, turn(model, batch)))


def test_one_that_the_model_filled():
    model, cache, batch = pinned(), DynamicCache(), padded(sequences(6, 4, 5))
    model(**{name: x[:, :3] for name, x in batch.items()}, cache=cache)
    assert all(map(torch.equal, turn(model, batch, cache), turn(model, batch)))


def test_one_that_drops_old_keys_is_refused():
    model = pinned("mistral")
    cache = DynamicCache(config=model.config)
    batch = appended(first_turn(model, cache))
    with pytest.raises(attnpin.InvarianceError, match=r"DynamicCache\(\)"):
        turn(model, batch, cache)


def test_another_conversation_is_refused():
    model, cache = pinned(), DynamicCache()
    drawn = first_turn(model, cache)
    with pytest.raises(ValueError, match="no token beyond those in the cache"):
        turn(model, {"input_ids": drawn.input_ids, "attention_mask": drawn.attention_mask}, cache)
    batch = appended(drawn)
    batch["input_ids"][1, 5] = 1
    with pytest.raises(ValueError, match="Row 1 of input_ids has 1 where the cache holds"):
        turn(model, batch, cache)


def test_a_recurrent_state_that_ran_past_the_end_is_refused():
    model = tiny("lfm2", layer_types=["conv", "full_attention"])
    cache = DynamicCache(config=model.config)
    with pytest.raises(ValueError, match="recurrent state"):
        turn(model, appended(first_turn(model, cache)), cache)
