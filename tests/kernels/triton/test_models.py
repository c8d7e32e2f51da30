"""Small pinned models, end to end, with every kernel of theirs a Triton one."""

import pytest
import torch
from support import hybrids, models
from support.conformance import subjects

import attnpin

pytestmark = pytest.mark.usefixtures("triton_operators")
ON_GPU = torch.cuda.is_available()
STEPS = 3
ONE_LAYER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 40}
SMALL = {
    "llama": ONE_LAYER,
    "gpt_oss": ONE_LAYER | {"layer_types": ["sliding_attention"], "num_key_value_heads": 1},
}


def tiny(family, dtype, device):
    return models.tiny(family, dtype, **({} if ON_GPU else SMALL[family])).to(device)


def assert_sampling_equals_training(model):
    prompts = [row.to(model.device) for row in models.sequences(6, 2)]
    rows, sampled = models.sample(model, prompts, STEPS)
    assert torch.equal(sampled, models.rescore(model, rows, STEPS).float())


@pytest.mark.slow
@pytest.mark.parametrize("family", models.FAMILIES if ON_GPU else SMALL)
def test_sampling_equals_training(device, family):
    dtypes = [torch.float32, torch.bfloat16] if ON_GPU else [torch.float32]
    for dtype in dtypes:
        model = attnpin.pin(tiny(family, dtype, device), attnpin.Policy("triton", invariant=True))
        with attnpin.record() as calls:
            assert_sampling_equals_training(model)
        assert {call.backend for call in calls} == {"triton"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", hybrids.HYBRIDS if ON_GPU else hybrids.KINDS)
def test_so_it_does_in_a_hybrid(device, family):
    model = hybrids.hybrid(family).to(device)
    assert_sampling_equals_training(attnpin.pin(model, attnpin.Policy("triton", invariant=True)))


@pytest.mark.slow
def test_gradients_agree_with_the_stock_model(device):
    batch = {name: x.to(device) for name, x in models.padded(models.sequences(6, 2)).items()}
    model = tiny("llama", torch.float32, device)
    expected = models.gradients(model, batch)
    attnpin.pin(model, attnpin.Policy("triton", invariant=True))
    torch.testing.assert_close(models.gradients(model, batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", ["triton", "flash2", "flash3", "flash4"])
def test_a_pinned_model_verifies(name):
    subject = next((s for s in subjects() if str(s) == f"{name}-cuda"), None)
    policy = attnpin.Policy(name, invariant=True)
    if subject is None or not attnpin.explain(*subject.normal(1, 4, 2), policy=policy).backend:
        pytest.skip(f"{name} is not installed, or does not pass the self-test")
    verdict = attnpin.verify(attnpin.pin(tiny("llama", torch.bfloat16, "cuda"), policy))
    assert verdict.ok, str(verdict)
