import pickle

import pytest
import torch
from support.models import INVARIANT, padded, pinned, sequences, tiny

import attnpin
from attnpin.hf.precision import keep_head_in_float32

PROMPTS = padded(sequences(7, 3))


def error_against_float64(model, ids):
    """Of `score`, from the hidden states on."""
    hidden = []
    with model.model.norm.register_forward_hook(lambda module, args, out: hidden.append(out)):
        scored = attnpin.score(model, ids)
    logits = hidden[0][:, :-1].double() @ model.lm_head.weight.double().T
    return (scored[:, 1:] - logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]).abs().max()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_float32_head_on_a_bfloat16_body(tied, autocast):
    model = pinned(dtype=torch.bfloat16, tie_word_embeddings=tied)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert error_against_float64(model, PROMPTS["input_ids"]) > 1e-3
        model.lm_head.float()
        assert error_against_float64(model, PROMPTS["input_ids"]) < 1e-5
        drawn = attnpin.rollout(model, **PROMPTS, max_new_tokens=4)
        scored = attnpin.score(model, *drawn[:2], completion_mask=drawn.completion_mask)
        assert torch.is_autocast_enabled("cpu") == autocast
    assert torch.equal(scored, drawn.logprobs)
    scored.sum().backward()
    assert all(p.grad.any() for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_head_whose_own_forward_widens_its_input():
    model = tiny(dtype=torch.bfloat16)
    head = model.lm_head.float()
    head.forward = lambda x: torch.nn.functional.linear(x.float(), head.weight)
    with torch.autocast("cpu", torch.bfloat16):
        assert error_against_float64(attnpin.pin(model, INVARIANT), PROMPTS["input_ids"]) < 1e-5


def test_autocast_resumes_if_the_head_raises():
    model = tiny(dtype=torch.bfloat16)
    model.lm_head.float().forward = lambda x: 1 / 0
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(ZeroDivisionError):
            attnpin.score(model, **PROMPTS)
        assert torch.is_autocast_enabled("cpu")


def test_a_float32_model_follows_autocast_unless_its_head_is_kept():
    model = pinned()
    with torch.autocast("cpu", torch.bfloat16):
        assert error_against_float64(model, PROMPTS["input_ids"]) > 1e-3
        keep_head_in_float32(model)
        model = pickle.loads(pickle.dumps(model))
        assert error_against_float64(model, PROMPTS["input_ids"]) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:This model is pinned")
def test_a_compiled_model_is_traced_once():
    model, graphs = pinned(dtype=torch.bfloat16, num_hidden_layers=1), []
    model.lm_head.float()
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        expected = attnpin.score(model, **PROMPTS)
        for _ in range(2):
            assert torch.equal(attnpin.score(compiled, **PROMPTS), expected)
    assert len(graphs) == 1
