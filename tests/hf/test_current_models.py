"""Shared keys, complex rotary tables, sparse attention and images, as they are trained."""

import pytest
import torch
from support import models
from support.models import INVARIANT, alone, packed, padded, sequences
from sweep.building import build
from sweep.images import Picture, image_inputs

import attnpin

TEXT = ["gemma4_text", "llama4_text", "deepseek_v2", "deepseek_v32", "glm_moe_dsa"]
IMAGES = ["qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm"]
ROWS = [row % 90 + 3 for row in sequences(15, 3, 10)]


def pinned(kind, dtype=torch.float32):
    return attnpin.pin(build(kind).to(dtype), INVARIANT)


def with_adapters(model):
    return models.with_lora(model, target_modules=r".*\.(q_b_proj|[qvo]_proj|qkv)")


def assert_exact(model, batch):
    extras = {k: v for k, v in batch.items() if k not in ("input_ids", "attention_mask")}
    drawn = attnpin.rollout(model, **batch, max_new_tokens=6, seeds=range(len(batch["input_ids"])))
    scored = attnpin.score(model, drawn.input_ids, drawn.attention_mask, **extras)
    assert torch.equal(scored[drawn.completion_mask], drawn.logprobs[drawn.completion_mask])


def assert_near(found, expected):
    """Within float32's rounding of each tensor's largest entry, or of the largest of all."""
    assert found.keys() == expected.keys()
    floor = max(x.abs().max() for x in expected.values()) * 1e-6
    for name, x in expected.items():
        assert (found[name] - x).abs().max() <= 2e-4 * x.abs().max() + floor, name


@pytest.mark.slow
@pytest.mark.parametrize("kind", TEXT)
def test_verify_passes_where_stock_fails(kind):
    assert not attnpin.verify(build(kind)).ok
    result = attnpin.verify(pinned(kind))
    assert result.ok, str(result)
    assert result.skipped == {}


@pytest.mark.parametrize("kind", TEXT)
def test_logits_and_gradients_agree_with_stock(kind):
    stock, model, batch = build(kind), pinned(kind), padded(ROWS)
    assert_near({"logits": alone(model, ROWS)}, {"logits": alone(stock, ROWS)})
    assert_near(models.gradients(model, batch), models.gradients(stock, batch))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", TEXT)
def test_with_lora_packing_and_checkpointing(kind, dtype):
    model = with_adapters(pinned(kind, dtype))
    assert_exact(model, padded(ROWS))

    def logits_and_gradients():
        model.zero_grad()
        logits = model(**packed(ROWS), use_cache=False).logits[0]
        logits.float().sin().sum().backward()
        return logits, {n: p.grad for n, p in model.named_parameters() if p.grad is not None}

    model.train()
    _, expected = logits_and_gradients()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    logits, found = logits_and_gradients()
    assert torch.equal(logits, alone(model.eval(), ROWS))
    models.assert_same_tensors(found, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", TEXT)
@torch.no_grad()
def test_compiled_with_eagers_bits(kind):
    torch.compiler.reset()
    model, batch = pinned(kind), padded(ROWS, "left")
    found = models.real_logits(attnpin.compile(model, fullgraph=True), batch, use_cache=False)
    assert torch.equal(found, alone(model, ROWS))


def test_an_indexer_gives_a_tie_to_the_earlier_key():
    model, picks = pinned("deepseek_v32"), []
    indexer = model.model.layers[0].self_attn.indexer
    indexer.weights_proj.weight.data.zero_()
    indexer.register_forward_hook(lambda _, __, out: picks.append(out))
    model(ROWS[0][None])
    assert indexer.index_topk < len(ROWS[0])
    assert picks[0][0, -1].tolist() == list(range(indexer.index_topk))
    assert_exact(model, padded(ROWS, "left"))


def real_logits(model, inputs):
    return model(**inputs).logits[inputs["attention_mask"].bool()]


@pytest.mark.slow
@pytest.mark.parametrize("kind", IMAGES)
def test_a_token_does_not_depend_on_the_other_rows_images(kind):
    stock, model = build(kind), pinned(kind)
    others = [[Picture(7, 3, 3)], [Picture(0, 1, 1)], [Picture(8, 1, 2)] * 3]

    def alone_and_among_others(subject):
        one = real_logits(subject, image_inputs(stock, others[1:2]))
        inputs = image_inputs(stock, others)
        return one, subject(**inputs).logits[1, inputs["attention_mask"][1].bool()]

    (found, among_others), control = map(alone_and_among_others, (model, stock))
    assert torch.equal(found, among_others)
    assert not torch.equal(*control)
    assert_near({"logits": found}, {"logits": control[0]})


@pytest.mark.slow
@pytest.mark.parametrize("kind", IMAGES)
def test_training_with_images(kind):
    stock, model = build(kind), pinned(kind)
    inputs = image_inputs(stock, side="right")
    assert_near(models.gradients(model, inputs), models.gradients(stock, inputs))
    result = attnpin.verify(with_adapters(model), image_inputs(stock))
    assert result.ok, str(result)
    assert "images, rollout against score" in result.checks
    assert_exact(model, inputs)


def test_verify_finds_images_that_depend_on_their_number():
    stock, model = build("gemma3"), pinned("gemma3")
    projector = model.model.multi_modal_projector
    projector.register_forward_hook(lambda _, __, out: out * (1 + 1e-6 * len(out)))
    assert not attnpin.verify(model, image_inputs(stock)).checks["images, among more"].exact


def test_patches_that_overlap_are_refused():
    layer = attnpin.pin(torch.nn.Conv2d(3, 4, 3, stride=2), INVARIANT)
    with pytest.raises(attnpin.InvarianceError, match="calls conv2d"):
        layer(torch.ones(1, 3, 9, 9))


def test_an_unknown_mixer_is_refused_at_the_pin():
    with pytest.raises(attnpin.InvarianceError, match=r"conv1d \(Conv1d\) mixes tokens"):
        pinned("jamba")


@pytest.mark.parametrize("policy", [INVARIANT, "native"], ids=["invariant", "backend"])
def test_generate_counts_positions_as_robertas_forward_pass_does(policy):
    stock = build("roberta")
    model = attnpin.pin(build("roberta"), policy)
    rows, sampled = models.sample(model, ROWS, suppress_tokens=[stock.config.pad_token_id])
    expected = torch.stack([stock(row[None]).logits[0, -7:-1] for row in rows])
    assert_near({"logits": sampled}, {"logits": expected})
    assert "_prepare_position_ids_for_generation" not in vars(attnpin.unpin(model))


@pytest.mark.parametrize("kind", TEXT)
def test_a_lock_can_be_written_and_checked(kind, tmp_path):
    attnpin.write_lock(pinned(kind), tmp_path / "run.lock")
    assert torch.equal(
        alone(attnpin.pin(build(kind), lock=tmp_path / "run.lock"), ROWS), alone(pinned(kind), ROWS)
    )
