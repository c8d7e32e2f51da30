"""Pinned hybrids whose scans go in chunks, with prompts that end round the first chunk's end."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from support import models
from support.hybrids import IN_CHUNKS, hybrid, scans_in_chunks
from support.models import INVARIANT, alone, gradients, packed, padded, real_logits

import attnpin
from attnpin.hf.mixers import state_shapes
from attnpin.kernels.recurrent import CHUNK

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=EXHAUSTIVE)]
)


def each_family(*in_ci):
    families = [pytest.param(f, marks=SLOW if f in in_ci else EXHAUSTIVE) for f in IN_CHUNKS]
    return pytest.mark.parametrize("family", families)


@pytest.fixture(autouse=True)
def _in_chunks():
    with nullcontext() if DEVICE == "cuda" else scans_in_chunks():
        yield


def stock(family, dtype=torch.float32):
    return hybrid(family, dtype, **IN_CHUNKS[family]).to(DEVICE)


def pinned(family, dtype=torch.float32):
    return attnpin.pin(stock(family, dtype), INVARIANT)


def rows(*lengths):
    return [row.to(DEVICE) for row in models.sequences(*lengths)]


@each_family()
def test_logits_and_gradients_are_the_stock_models(family):
    theirs, ours, batch = stock(family), pinned(family), padded(rows(CHUNK + 7, 5))
    torch.testing.assert_close(
        real_logits(ours, batch), real_logits(theirs, batch), rtol=1e-4, atol=2e-5
    )
    found = gradients(ours.train(), batch)
    for name, gradient in gradients(theirs.train(), batch).items():
        assert (found[name] - gradient).abs().max() <= 1e-4 * gradient.abs().max() + 1e-9, name


@each_family("nemotron_h")
@each_dtype
def test_generate_has_the_bits_of_training(family, dtype):
    model = pinned(family, dtype)
    sequences, sampled = models.sample(model, rows(CHUNK - 1, 3), 3)
    assert torch.equal(sampled, models.rescore(model, sequences, 3).float())


@each_family("qwen3_5_text")
@each_dtype
def test_samples_of_one_prompt_in_pages_have_them(family, dtype):
    model, prompt = pinned(family, dtype), padded(rows(CHUNK - 1))
    drawn = attnpin.rollout(model, **prompt, max_new_tokens=3, num_return_sequences=2)
    scores = attnpin.score(model, drawn.input_ids, drawn.attention_mask)
    completed = drawn.completion_mask.bool()
    assert completed.sum() == 6
    assert torch.equal(scores[completed], drawn.logprobs[completed])


@each_family()
def test_packing_changes_no_bits(family):
    model, documents = pinned(family), rows(5, CHUNK + 2, CHUNK, 3)
    assert torch.equal(model(**packed(documents)).logits[0], alone(model, documents))


@each_family()
@pytest.mark.parametrize("gradients_on", [False, True])
def test_pieces_with_holes_through_a_cache(family, gradients_on):
    model, documents = pinned(family), rows(CHUNK + 3, 7)
    batch = padded(documents)
    ids, mask = (x.repeat_interleave(2, 1) for x in batch.values())
    mask[:, 1::2] = 0
    cache, logits, begin = transformers.DynamicCache(config=model.config), [], 0
    with torch.set_grad_enabled(gradients_on):
        for end in (9, 10, 2 * CHUNK - 2, 2 * CHUNK - 1, ids.shape[1]):
            step = model(ids[:, begin:end], attention_mask=mask[:, :end], past_key_values=cache)
            logits, begin = [*logits, step.logits], end
    found = torch.cat(logits, 1)[mask.bool()]
    assert torch.equal(found, alone(model, documents))
    if gradients_on:
        weight, whole = model.get_input_embeddings().weight, real_logits(model, batch)
        torch.testing.assert_close(
            *(torch.autograd.grad(x.sin().mean(), weight) for x in (found, whole))
        )


@each_family()
@torch.no_grad()
def test_a_cache_is_reordered_and_cropped_back_across_a_chunks_end(family):
    model, ids = pinned(family), torch.stack(rows(CHUNK + 2, CHUNK + 2))
    cache, cut = transformers.DynamicCache(config=model.config), CHUNK - 1
    model(ids[:, : cut - 2], past_key_values=cache)
    cache.reorder_cache(torch.tensor([1], device=DEVICE))
    model(ids[1:, cut - 2 : cut - 1], past_key_values=cache)
    cache.activate_past_recording(recurrent_states_to_keep=2)
    model(torch.cat([ids[1:, cut - 1 : cut], ids[:1, :2]], 1), past_key_values=cache)
    cache.crop(-2)
    found = model(ids[1:, cut:], past_key_values=cache).logits
    assert torch.equal(found, model(ids[1:]).logits[:, cut:])


@each_family(*IN_CHUNKS)
@torch.no_grad()
def test_a_cache_that_the_stock_model_filled_is_refused(family):
    model, ids = stock(family), rows(4)[0][None]
    cache = model(ids[:, :3]).past_key_values
    with pytest.raises((ValueError, attnpin.InvarianceError), match="open chunk"):
        attnpin.pin(model, INVARIANT)(ids[:, 3:], past_key_values=cache)


@each_family()
def test_compiling_changes_no_bits(family):
    torch.compiler.reset()
    model, documents = pinned(family, torch.bfloat16), rows(CHUNK + 2, 3)
    compiled = attnpin.compile(model, backend="aot_eager", fullgraph=True)
    found = real_logits(compiled, padded(documents, "left"), use_cache=False)
    assert torch.equal(found, alone(model, documents))
    found.sum().backward()


@EXHAUSTIVE
def test_kimis_rule_keeps_a_plain_recurrent_state_in_pages():
    heads = {"linear_num_heads": 2, "linear_head_dim": 8, "num_key_value_heads": 4}
    kinds = {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_layer_types": ["dense"] * 2,
    }
    model = attnpin.pin(models.tiny("kimi_linear", **heads, **kinds).to(DEVICE), INVARIANT)
    shapes = [state_shapes(module, DEVICE) for module in model.modules()]
    assert [each[1] for each in shapes if each] == [(2, 8, 8)]
    drawn = attnpin.rollout(model, **padded(rows(4)), max_new_tokens=3)
    scores = attnpin.score(model, drawn.input_ids, drawn.attention_mask)
    assert torch.equal(scores[:, 4:], drawn.logprobs[:, 4:])
