import pickle

import pytest
import torch
from support.models import padded, pinned, sequences

import attnpin
from attnpin.rl import candidates, picking, scoring

PROMPTS = padded(sequences(9, 3, 6))


@pytest.fixture(scope="module")
def model():
    return pinned()


def sample(model, **keywords):
    keywords = {"seeds": [1, 2, 3], "temperature": 0.7, "return_sampling_mask": True, **keywords}
    return attnpin.rollout(model, **PROMPTS, max_new_tokens=6, **keywords)


def rescore(model, drawn, **keywords):
    masks = {"completion_mask": drawn.completion_mask, "sampling_mask": drawn.sampling_mask}
    return attnpin.score(model, *drawn[:2], **{"temperature": 0.7, **masks, **keywords})


@pytest.mark.parametrize(
    "settings",
    [{"top_p": 0.6, "num_return_sequences": 2}, {"min_p": 0.2}, {"do_sample": False}],
    ids=str,
)
def test_logprobs_are_normalised_alike_on_both_sides(model, settings, monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK_TOKENS", 5)
    monkeypatch.setattr(picking, "FIRST_STEPS", 2)
    drawn = sample(model, eos_token_id=list(range(80, 101)), **settings)
    plain = sample(model, eos_token_id=list(range(80, 101)), return_sampling_mask=False, **settings)
    assert len(drawn.completion_mask.sum(1).unique()) > 1
    assert torch.equal(drawn.input_ids, plain.input_ids)
    assert torch.equal((drawn.sampling_mask >= 0).any(2), drawn.completion_mask)
    assert torch.equal(rescore(model, drawn), drawn.logprobs)
    assert torch.equal(rescore(model, plain), plain.logprobs)
    assert (drawn.logprobs > plain.logprobs)[drawn.completion_mask].all()


def test_the_mask_is_the_top_k_and_the_logprob_is_the_chance_of_the_draw(model):
    drawn = sample(model, top_k=4)
    top = model(*drawn[:2]).logits[0, 8:-1].topk(4)
    assert torch.equal(drawn.sampling_mask[0, 9:], top.indices.sort().values)
    chances = (top.values.double() / 0.7).softmax(-1)[top.indices == drawn.input_ids[0, 9:, None]]
    torch.testing.assert_close(drawn.logprobs[0, 9:].exp(), chances.float())


def test_the_result_has_four_fields_and_keeps_its_mask(model):
    drawn = sample(model, top_k=4)
    assert len(drawn) == 4
    for copy in (pickle.loads(pickle.dumps(drawn)), drawn._replace(logprobs=None)):
        assert torch.equal(copy.sampling_mask, drawn.sampling_mask)


def test_a_mask_that_is_out_of_line_or_too_large_is_refused(model, monkeypatch):
    drawn = sample(model, top_k=2)
    with pytest.raises(ValueError, match=r"sampling_mask.* doesn't list"):
        rescore(model, drawn, sampling_mask=drawn.sampling_mask.roll(1, 1))
    with pytest.raises(ValueError, match=r"sampling_mask is \(3, 6, 2\)"):
        rescore(model, drawn, sampling_mask=drawn.sampling_mask[:, 9:])
    monkeypatch.setattr(candidates, "MOST_ENTRIES", 1000)
    with pytest.raises(ValueError, match=r"among 100 ids.*1000 entries.*top_k"):
        sample(model, top_k=100)
