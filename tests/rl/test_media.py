"""Images through `rollout` and `score`."""

import warnings

import pytest
import torch
import transformers
from support.models import INVARIANT, padded

import attnpin

IMAGE = 93
TEXT = {
    **{"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
    **{"initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": None},
}
TOWER = {
    **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    **{"num_attention_heads": 1, "image_size": 4, "patch_size": 2, "initializer_range": 0.2},
}
ROTARY = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
CONFIGS = {
    "qwen3_vl": {
        "text_config": {**TEXT, "rope_parameters": ROTARY},
        "vision_config": {
            **{"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1},
            **{"out_hidden_size": 32, "patch_size": 2, "temporal_patch_size": 1},
            **{"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        },
        "video_token_id": 94,
        "initializer_range": 0.2,
    },
    "gemma3": {
        "text_config": TEXT,
        "vision_config": {**TOWER, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "llava": {
        "text_config": {**TEXT, "model_type": "llama"},
        "vision_config": {**TOWER, "model_type": "clip_vision_model"},
        "vision_feature_layer": -1,
    },
}


def build(family, image=IMAGE):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
        config.image_token_id = image
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, parameter in model.named_parameters():
            if "projector" in name or "merger" in name:  # or the images would hardly count
                parameter.data.normal_(std=0.3)
    return attnpin.pin(model.eval(), INVARIANT)


def processed(family, counts=(1, 2, 0), side="right", image=IMAGE):
    """What a processor would give for rows with these numbers of images, of four tokens each."""
    rows = [[5 + row] + [*[image] * 4, 7] * count + [8] for row, count in enumerate(counts)]
    batch = padded([torch.tensor(row) for row in rows], side)
    types, images = (batch["input_ids"] == image).long(), sum(counts)
    pixels = torch.randn(images, 16, 12, generator=torch.Generator().manual_seed(1))
    if family == "qwen3_vl":
        grids = torch.tensor([[1, 4, 4]] * images)
        extras = {"image_grid_thw": grids, "mm_token_type_ids": types}
        return batch, {"pixel_values": pixels.flatten(0, 1), **extras}
    extras = {"token_type_ids": types} if family == "gemma3" else {}
    return batch, {"pixel_values": pixels[:, :4].reshape(-1, 3, 4, 4), **extras}


def sample(model, batch, images, **keywords):
    seeds = range(len(batch["input_ids"]))
    return attnpin.rollout(model, **batch, **images, max_new_tokens=4, seeds=seeds, **keywords)


def rescore(model, drawn, images, **keywords):
    wanted = drawn.completion_mask
    return attnpin.score(model, *drawn[:2], completion_mask=wanted, **images, **keywords)


@pytest.mark.parametrize("family", CONFIGS)
def test_both_sides_see_each_rows_own_images(family):
    model, (batch, images) = build(family), processed(family)
    drawn = sample(model, batch, images, num_return_sequences=2)
    told = {"num_return_sequences": 2} if family == "llava" else {}
    scored = rescore(model, drawn, images, **told)
    assert torch.equal(scored, drawn.logprobs)
    scored.sum().backward()
    assert any(p.grad.any() for n, p in model.named_parameters() if "patch_embed" in n)
    others = {**images, "pixel_values": images["pixel_values"].flip(0)}
    assert (rescore(model, drawn, others, **told) - scored)[:4].abs().amax(1).min() > 1e-3
    # The first prompt alone, through the stock model.
    _, one = processed(family, [1])
    ids = drawn.input_ids[1:2, drawn.attention_mask[1].bool()]
    one = {k: (ids == IMAGE).long() if "type" in k else x for k, x in one.items()}
    logits = attnpin.unpin(model)(input_ids=ids, **one).logits[0, -5:-1]
    expected = logits.log_softmax(-1).gather(1, ids[0, -4:, None])[:, 0]
    torch.testing.assert_close(drawn.logprobs[1, -4:], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["native", "sdpa"])
def test_without_the_guarantee_they_agree_only_within_rounding(backend):
    model, (batch, images) = attnpin.pin(build("qwen3_vl"), backend), processed("qwen3_vl")
    drawn = sample(model, batch, images)
    scored = rescore(model, drawn, images)
    torch.testing.assert_close(scored, drawn.logprobs, rtol=0, atol=1e-4)
    if backend == "sdpa":  # under `native` only MKL's products differ, and not on every processor
        assert not torch.equal(scored, drawn.logprobs)


def test_samples_of_one_image_each_are_counted_from_the_placeholders():
    model, (batch, images) = build("llava"), processed("llava", (1, 0, 1))
    drawn = sample(model, batch, images, num_return_sequences=3)
    assert torch.equal(rescore(model, drawn, images), drawn.logprobs)
    for_every_row = {"pixel_values": images["pixel_values"].repeat_interleave(3, 0)}
    assert torch.equal(rescore(model, drawn, for_every_row), drawn.logprobs)


def test_a_placeholder_past_the_vocabulary():
    model, (batch, images) = build("gemma3", 97), processed("gemma3", image=97)
    drawn = sample(model, batch, images)
    scored = attnpin.score(model, *drawn[:2], **images)
    assert torch.equal(scored * drawn.completion_mask, drawn.logprobs)
    assert not scored[drawn.input_ids == 97].any()


@pytest.mark.parametrize("settings", [{}, {"top_k": 1}, {"do_sample": False}], ids=str)
def test_a_placeholder_is_never_drawn(settings):
    model, (batch, images) = build("qwen3_vl"), processed("qwen3_vl")
    tempting = {"sequence_bias": [[[IMAGE], 30.0]], "return_sampling_mask": True}
    drawn = sample(model, batch, images, **tempting, **settings)
    assert IMAGE not in drawn.sampling_mask
    assert torch.equal(
        rescore(model, drawn, images, sampling_mask=drawn.sampling_mask), drawn.logprobs
    )
    drawn.input_ids[0, -2] = IMAGE
    with pytest.raises(ValueError, match=r"placeholder 93 where.*text"):
        rescore(model, drawn, images)


def test_a_kept_cache_keeps_the_positions_that_images_moved():
    model, (batch, images) = build("qwen3_vl"), processed("qwen3_vl")
    cache = transformers.DynamicCache()
    first = sample(model, batch, images, cache=cache)
    other, other_images = processed("qwen3_vl", (0, 1, 2))
    attnpin.score(model, **other, **other_images)
    second = sample(model, dict(zip(batch, first, strict=False)), {}, cache=cache)
    assert torch.equal(rescore(model, second, images), second.logprobs)


def test_missing_and_misshapen_inputs():
    model, (batch, images) = build("qwen3_vl"), processed("qwen3_vl")
    for call in (lambda: attnpin.score(model, **batch), lambda: sample(model, batch, {})):
        with pytest.warns(UserWarning, match=r"holds 93.*pixel_values"):
            call()
    with warnings.catch_warnings(action="error"):
        attnpin.score(model, **batch, **images)
    types = images["mm_token_type_ids"]
    with pytest.raises(ValueError, match=r"mm_token_type_ids is \(3, 5\)"):
        sample(model, batch, {**images, "mm_token_type_ids": types[:, :5]})
    with pytest.raises(ValueError, match=r"mm_token_type_ids is \(2, 12\)"):
        attnpin.score(model, **batch, **{**images, "mm_token_type_ids": types[:2]})
    with pytest.raises(ValueError, match="don't repeat each prompt 3 times"):
        attnpin.score(model, **batch, **{**images, "mm_token_type_ids": types[:1]})
