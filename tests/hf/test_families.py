"""Every family is invariant when pinned, and is still the same model."""

import pytest
import torch
from support import models
from support.models import FAMILIES, INVARIANT, padded, pinned, sequences, tiny, with_lora

import attnpin

DTYPES = [torch.float32, torch.bfloat16]
each_family = pytest.mark.parametrize("family", FAMILIES)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["float32", "bfloat16"])
with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])


def build(family, dtype, lora):
    return with_lora(tiny(family, dtype)) if lora else tiny(family, dtype)


def logits_and_gradients(model, batch):
    gradients = torch.cat([g.flatten().double() for g in models.gradients(model, batch).values()])
    return models.real_logits(model, batch).detach().double(), gradients


@pytest.mark.slow
@each_family
@pytest.mark.parametrize(
    ("dtype", "lora"),
    [
        pytest.param(torch.float32, False, id="float32"),
        pytest.param(torch.bfloat16, True, id="bfloat16, lora"),
        pytest.param(torch.float32, True, id="float32, lora", marks=pytest.mark.exhaustive),
        pytest.param(torch.bfloat16, False, id="bfloat16", marks=pytest.mark.exhaustive),
    ],
)
def test_pinned_model_passes_verify(family, dtype, lora):
    result = attnpin.verify(attnpin.pin(build(family, dtype, lora), INVARIANT))
    assert result.ok, str(result)
    assert len(result.checks) == 10


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "gpt_neox", "opt", "mixtral", "cohere", "granitemoe"])
def test_families_that_were_not_designed_for(family):
    model, batch = tiny(family, head_dim=18), padded(sequences(9, 5))
    expected = models.real_logits(model, batch)
    assert attnpin.verify(attnpin.pin(model, INVARIANT)).ok
    torch.testing.assert_close(models.real_logits(model, batch), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
@each_family
def test_stock_model_fails_verify(family):
    assert not attnpin.verify(tiny(family)).ok


@each_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_logits_of_training(family, cache):
    models.assert_sampling_equals_training(pinned(family), cache_implementation=cache)


@each_family
@with_and_without_lora
def test_float32_agrees_with_stock_eager(family, lora):
    model, batch = build(family, torch.float32, lora), padded(sequences(13, 6, 9))
    stock = logits_and_gradients(model, batch)
    ours = logits_and_gradients(attnpin.pin(model, INVARIANT), batch)
    torch.testing.assert_close(ours, stock, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
@each_family
@with_and_without_lora
def test_bfloat16_is_as_near_to_float32_as_stock_eager_is(family, lora):
    """By median, since a near tie between experts can go either way in both."""
    model, batch = build(family, torch.bfloat16, lora), padded(sequences(13, 6, 9))
    stock = logits_and_gradients(model, batch)
    ours = logits_and_gradients(attnpin.pin(model, INVARIANT), batch)
    exact = logits_and_gradients(attnpin.unpin(model).float(), batch)
    for mine, theirs, truth in zip(ours, stock, exact, strict=True):
        live = truth != 0
        assert (mine - truth)[live].abs().median() <= 2 * (theirs - truth)[live].abs().median()


@pytest.mark.slow
@each_family
@each_dtype
def test_gradients_are_the_same_at_every_thread_count(family, dtype):
    # Enough tokens for torch to split its own operators between threads.
    model, batch = pinned(family, dtype), padded(sequences(120, 77, 101, 120, 90))
    with models.threads(1):
        expected = models.gradients(model, batch)
    for count in (2, 5):
        with models.threads(count):
            models.assert_same_tensors(models.gradients(model, batch), expected)


@each_family
def test_a_backend_alone_agrees_with_stock_eager(family):
    model, batch = tiny(family), padded(sequences(13, 6, 9), "left")
    expected = models.real_logits(model, batch)
    with attnpin.record() as calls:
        found = models.real_logits(attnpin.pin(model, "reference"), batch)
    assert [call.backend for call in calls] == ["reference"] * 2
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_a_token_goes_to_the_same_experts_in_decoding_and_rescoring(family):
    model = pinned(family, torch.bfloat16)
    chosen = []
    experts = model.model.layers[-1].mlp.experts
    experts.register_forward_pre_hook(lambda _, arguments: chosen.append(arguments[1]))
    (row,), _ = models.sample(model, sequences(5), steps=20)
    decoded = torch.cat(chosen)
    chosen.clear()
    model(row[None, :-1])
    assert torch.equal(decoded, chosen[0])
    assert len(decoded.unique()) > decoded.shape[1]


def test_the_load_balancing_loss_may_sum_over_the_batch():
    model, batch = tiny("qwen3_moe", output_router_logits=True), padded(sequences(9, 5))
    expected = model(**batch, labels=batch["input_ids"]).aux_loss
    found = attnpin.pin(model, INVARIANT)(**batch, labels=batch["input_ids"]).aux_loss
    torch.testing.assert_close(found, expected)
    assert attnpin.verify(model).ok


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("policy", ["sdpa_flash", "reference", INVARIANT], ids=str)
def test_an_encoder_runs_with_a_pinned_backend(family, policy):
    model, batch = tiny(family), padded(sequences(11, 4))
    real = batch["attention_mask"].bool()
    expected = model(**batch).last_hidden_state[real]
    with attnpin.record() as calls:
        found = attnpin.pin(model, policy)(**batch).last_hidden_state[real]
    assert [call.backend for call in calls] == ["native" if policy is INVARIANT else policy] * 2
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_an_encoder_can_be_invariant(family):
    assert attnpin.verify(pinned(family)).ok


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe", "gpt2"])
def test_autocast(family):
    with torch.autocast("cpu", torch.bfloat16):
        model = with_lora(pinned(family))
        assert model(**padded(sequences(4))).logits.dtype == torch.bfloat16
        models.assert_sampling_equals_training(model)


def test_it_is_generates_logits_that_match_and_not_its_scores():
    model, (row,) = pinned(), sequences(5)
    asked = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(row[None], do_sample=True, top_k=3, max_new_tokens=1, **asked)
    assert torch.equal(output.logits[0][0], models.alone(model, [row])[-1])
    assert output.scores[0].isfinite().sum() == 3


def test_float16():
    assert attnpin.verify(pinned("gemma2", torch.float16)).ok
