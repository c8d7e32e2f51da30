import numpy as np
import pytest
import torch
from support.models import VOCABULARY, padded, pinned, sequences, tiny

import attnpin
from attnpin.ops.logprobs import entropy
from attnpin.rl import scoring

PROMPTS = padded(sequences(9, 3, 6))
BANNED = range(40, VOCABULARY)  # most of it, and the prompts hold some
LOGITS = torch.randn(2, 3, VOCABULARY, generator=torch.Generator().manual_seed(0))
TOKENS = torch.tensor([[0, 7, 39], [5, 5, 20]])


@pytest.fixture(scope="module")
def model():
    return pinned()


def sample(model, **keywords):
    keywords = {"seeds": [1, 2, 3], "temperature": 0.7, "banned_tokens": BANNED, **keywords}
    return attnpin.rollout(model, **PROMPTS, max_new_tokens=8, **keywords)


def rescore(model, drawn, **keywords):
    masks = {"completion_mask": drawn.completion_mask, "sampling_mask": drawn.sampling_mask}
    keywords = {"temperature": 0.7, "banned_tokens": BANNED, **masks, **keywords}
    return attnpin.score(model, *drawn[:2], **keywords)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loop", [{}, {"cache_implementation": "static"}], ids=["ours", "generate"])
def test_none_is_drawn_and_both_sides_normalise_over_the_rest(dtype, loop, monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK_TOKENS", 5)
    model = pinned(dtype=dtype)
    assert (sample(model, banned_tokens=None, **loop).input_ids[:, 9:] >= 40).any()
    drawn = sample(model, **loop)  # on the replays of the call before
    assert (drawn.input_ids[:, 9:] < 40).all()
    assert torch.equal(rescore(model, drawn), drawn.logprobs)
    assert (rescore(model, drawn, banned_tokens=None) < drawn.logprobs)[:, 9:].all()


def test_values_and_gradients_are_those_of_a_model_without_the_ids(model):
    drawn, stock = sample(model), tiny()
    ids = drawn.input_ids[:1]
    expected = (stock(ids).logits[0, 8:-1, :40] / 0.7).log_softmax(-1).gather(1, ids[0, 9:, None])
    found = rescore(model, drawn)[0, 9:]
    torch.testing.assert_close(found, expected[:, 0])
    ours, stocks = (
        torch.autograd.grad(x.sum(), list(m.parameters()))
        for x, m in ((found, model), (expected, stock))
    )
    torch.testing.assert_close(ours, stocks, rtol=1e-4, atol=1e-4)
    assert not ours[-1][40:].any()


def test_truncation_comes_after_the_ban_and_an_untruncated_token_has_no_mask(model):
    drawn = sample(model, top_k=4, return_sampling_mask=True)
    top = model(*drawn[:2]).logits[0, 8:-1, :40].topk(4).indices
    assert torch.equal(drawn.sampling_mask[0, 9:], top.sort().values)
    assert torch.equal(rescore(model, drawn), drawn.logprobs)
    whole = sample(model, return_sampling_mask=True)
    assert (whole.sampling_mask == -1).all()
    assert torch.equal(whole.logprobs, sample(model).logprobs)


def test_a_processor_cannot_bring_one_back(model):
    with pytest.raises(ValueError, match="no token to draw at step 7"):
        sample(model, forced_eos_token_id=50)


def test_scoring_one_is_an_error_unless_it_is_left_out(model):
    with pytest.raises(ValueError, match=r"which is in banned_tokens.*completion_mask"):
        rescore(model, sample(model), completion_mask=None)
    assert attnpin.score(model, torch.tensor([[50, 3]]), banned_tokens=[50])[0, 1].isfinite()
    assert attnpin.logprobs(LOGITS, TOKENS, banned_tokens=[7])[0, 1] == -torch.inf


def test_every_spelling_gives_the_same_bits(model):
    expected = attnpin.logprobs(LOGITS.index_fill(2, torch.tensor(BANNED), -torch.inf), TOKENS)
    ids = [*reversed(BANNED), 40]
    for banned in (BANNED, ids, set(ids), np.array(ids), torch.tensor(ids, dtype=torch.int32)):
        assert torch.equal(attnpin.logprobs(LOGITS, TOKENS, banned_tokens=banned), expected)
    assert all(map(torch.equal, sample(model, banned_tokens=[]), sample(model, banned_tokens=None)))


def test_the_entropy_is_that_of_the_rest():
    logits, temperature = LOGITS.clone().requires_grad_(), torch.tensor([0.5, 2.0])
    found = entropy(logits, temperature=temperature, banned_tokens=BANNED)
    rest = logits[..., :40] / temperature[:, None, None]
    expected = torch.distributions.Categorical(logits=rest).entropy()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (found, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("banned", [[40, 41], torch.tensor([40, 41])], ids=["list", "tensor"])
def test_it_compiles_whole(banned):
    def run(logits):
        return attnpin.logprobs(logits, TOKENS, banned_tokens=banned)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(LOGITS), run(LOGITS))


@pytest.mark.parametrize(
    ("banned", "error", "words"),
    [
        ([3, VOCABULARY], ValueError, "holds 101, but the vocabulary's ids run from 0 to 100"),
        (torch.tensor([-1]), ValueError, "holds -1"),
        ([2**70], ValueError, "ids run from"),
        (range(VOCABULARY), ValueError, "the whole vocabulary"),
        (7, TypeError, "banned_tokens is 7. Pass a list"),
        (iter([7]), TypeError, "Pass a list"),
        (["<pad>"], TypeError, "holds '<pad>'"),
        ([[7]], TypeError, r"holds \[7\]"),
        (np.ones(VOCABULARY, bool), TypeError, "as integers"),
        (torch.ones(VOCABULARY, dtype=torch.bool), TypeError, "is torch.bool"),
        (torch.ones(2, 3, dtype=torch.long), TypeError, "one row"),
    ],
)
def test_bad_ids_are_refused_by_all_three(model, banned, error, words):
    with pytest.raises(error, match=words):
        attnpin.logprobs(LOGITS, TOKENS, banned_tokens=banned)
    with pytest.raises(error, match=words):
        attnpin.score(model, TOKENS, banned_tokens=banned)
    with pytest.raises(error, match=words):
        sample(model, banned_tokens=banned)
