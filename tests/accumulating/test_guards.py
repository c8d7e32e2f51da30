"""What the block refuses, and what it leaves behind."""

import pytest
import torch
import transformers
from support.models import INVARIANT, assert_same_tensors, padded
from support.steps import DOCUMENTS, assert_near, gradients, scored, trainable
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import attnpin
from attnpin.distributed.accumulating import check_optimizer
from attnpin.ops.sums import OPEN

SHORT = DOCUMENTS[1:]


@pytest.fixture
def model():
    return trainable(num_hidden_layers=1)


def held(model):
    return {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}


def test_gradients_wait_for_the_end_and_add_to_those_there(model):
    once = gradients(model, [SHORT])
    with attnpin.accumulating(model):
        scored(model, SHORT).backward()
        assert_same_tensors(once, held(model))
    assert_same_tensors({name: 2 * x for name, x in once.items()}, held(model))


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_leaves_gradients_and_model_as_they_were(model, error):
    before = gradients(model, [SHORT], block=False)
    with pytest.raises(error), attnpin.accumulating(model):  # noqa: PT012
        scored(model, SHORT).backward()
        raise error
    assert not OPEN
    assert_same_tensors(before, held(model))
    assert_same_tensors(before, gradients(model, [SHORT], block=False))


def test_an_unused_parameter_keeps_no_gradient(model):
    with attnpin.accumulating(model):
        model.model(**padded(SHORT)).last_hidden_state.mean().backward()
    assert model.lm_head.weight.grad is None
    assert model.model.norm.weight.grad.any()


@pytest.mark.parametrize("factor", [torch.nan, torch.inf, 1e9])
def test_what_does_not_fit_gives_nan(model, factor):
    found = gradients(model, [SHORT], lambda *given: scored(*given) * factor)
    assert all(x.isnan().all() for x in found.values())


def test_a_loss_too_small_for_the_grid_warns(model):
    with pytest.warns(UserWarning, match="Scale the loss up"):
        gradients(model, [SHORT], lambda *given: scored(*given) * 1e-9)


def test_sampling_and_another_models_training_go_on_inside(model):
    other = trainable(num_hidden_layers=1)
    expected, usual = gradients(model, [SHORT]), gradients(other, [SHORT], block=False)
    model.zero_grad()
    with attnpin.accumulating(model):
        loss = scored(model, SHORT)
        attnpin.rollout(model, SHORT[0][None], max_new_tokens=3)
        torch.testing.assert_close(gradients(other, [SHORT], block=False), usual)
        assert_same_tensors(expected, gradients(other, [SHORT]))
        loss.backward()
    assert_same_tensors(expected, held(model))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h"])
@pytest.mark.parametrize("learns", [False, True])
def test_another_model_compiles_whole_inside(model, family, learns):
    other, ids = trainable(family), SHORT[0][None]
    compiled = torch.compile(other, backend="aot_eager", fullgraph=True)
    with torch.set_grad_enabled(learns):
        expected = other(ids).logits
        with attnpin.accumulating(model):
            assert torch.equal(compiled(ids).logits, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["llava", "qwen3_5"])
def test_images_go_through_a_frozen_encoder(model_type):
    from sweep.building import build
    from sweep.images import image_inputs

    def loss(model, batch):
        return attnpin.score(model, **batch).sum() / 64

    model = attnpin.pin(build(model_type), INVARIANT)
    images, text = image_inputs(model), padded([x % 40 + 3 for x in SHORT])
    with pytest.raises(attnpin.InvarianceError, match=r"(vis|projector).* Freeze it"):
        gradients(model, [images], loss)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("language_model" in name or "lm_head" in name)
    found = gradients(model, [images, text], loss)
    assert_same_tensors(found, gradients(model, [text, images], loss))
    assert_near(found, gradients(model, [text, images], loss, block=False))


def test_a_head_on_the_last_tokens_and_torchs_own_checkpoints():
    def loss(model, documents, kept):
        batch = padded(documents, "left")
        logits = model(**batch, logits_to_keep=kept).logits[:, -2:]
        return attnpin.logprobs(logits, batch["input_ids"][:, -2:]).sum()

    model = trainable("qwen3_5_text")
    expected = list(gradients(model, [SHORT], loss, kept=0).values())
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = checkpoint_wrapper(layer)
    for kept in (2, torch.tensor([-2, -1])):
        found = gradients(model, [SHORT[:1], SHORT[1:]], loss, kept=kept).values()
        assert all(map(torch.equal, expected, found))


def test_backward_to_some_inputs_adds_to_no_others(model):
    with attnpin.accumulating(model):
        scored(model, SHORT).backward(inputs=[model.model.norm.weight])
    assert list(held(model)) == ["model.norm.weight"]


def made_outside(model):
    loss = scored(model, SHORT)
    with attnpin.accumulating(model):
        loss.backward()


def ended_too_soon(model):
    with attnpin.accumulating(model):
        loss = scored(model, SHORT)
    loss.backward()


def inside(step):
    def run(model):
        with attnpin.accumulating(model):
            step(model)

    return run


def prepared(change):
    return lambda model: gradients(change(model), [SHORT])


def hooked(model):
    model.lm_head.weight.register_hook(lambda grad: grad)
    return model


def with_dora(_):
    return trainable(lora={"use_dora": True, "target_modules": ["q_proj"]})


def of_two_parts(_):
    config = transformers.BartConfig(
        vocab_size=20, d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8
    )
    return attnpin.pin(transformers.BartForConditionalGeneration(config), INVARIANT)


def balanced(_):
    model, ids = trainable("qwen3_moe"), SHORT[0][None]
    with attnpin.accumulating(model):
        model(ids, labels=ids, output_router_logits=True)


DENSE = {"input_ids": SHORT[0][None], "attention_mask": torch.ones(1, 1, 7, 7).tril().bool()}
REFUSED = {
    "invariant pin": prepared(attnpin.unpin),
    "Linear isn't a transformers model": prepared(
        lambda _: attnpin.pin(nn.Linear(2, 2), INVARIANT)
    ),
    "encoder and a decoder": prepared(of_two_parts),
    "is compiled": prepared(attnpin.compile),
    "lm_head.weight has a hook": prepared(hooked),
    "lora_magnitude_vector.* can't add": prepared(with_dora),
    "lm_head.weight got a gradient": made_outside,
    "norm.weight got a gradient": inside(lambda m: m.model.norm.weight.square().sum().backward()),
    "embed_tokens.weight got a gradient": inside(
        lambda m: torch.autograd.grad(scored(m, SHORT), m.model.embed_tokens.weight)
    ),
    "has ended": ended_too_soon,
    "open for this model already": inside(inside(lambda _: None)),
    "need gradients changed": inside(lambda m: m.lm_head.requires_grad_(False)),
    "dense attention_mask": inside(lambda m: m(**DENSE)),
    "balancing loss": balanced,
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(model, words):
    with pytest.raises((attnpin.InvarianceError, ValueError, RuntimeError), match=words):
        REFUSED[words](model)
    assert not OPEN
    assert not held(model)


def test_a_mean_over_the_batch_warns(model):
    ids = SHORT[0][None]
    with pytest.warns(UserWarning, match="num_items_in_batch"), attnpin.accumulating(model):
        model(ids, labels=ids)


def test_the_models_own_loss_with_the_steps_count(model):
    def loss(model, documents):
        batch = padded(documents)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return model(**batch, labels=labels, num_items_in_batch=56).loss

    apart = gradients(model, [[x] for x in SHORT], loss)
    assert_same_tensors(gradients(model, [SHORT], loss), apart)


def stepped(dtype, size, **options):
    generator = torch.Generator().manual_seed(0)
    weight, *grads = torch.randn(5, 4096, generator=generator).to(dtype)
    shards = [nn.Parameter(x.clone()) for x in weight.split(size)]
    optimizer = torch.optim.AdamW(shards, 1e-2, **options)
    for grad in grads:
        for shard, own in zip(shards, grad.split(size), strict=True):
            shard.grad = own.clone()
        optimizer.step()
    return optimizer, torch.cat(shards)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"amsgrad": True}], ids=str)
def test_adamw_steps_alike_on_shards_of_odd_sizes(dtype, options):
    optimizer, whole = stepped(dtype, 4096, **options)
    check_optimizer(optimizer)
    assert torch.equal(whole, stepped(dtype, 63, **options)[1])


def test_other_optimizers_are_refused():
    with pytest.raises(attnpin.InvarianceError, match="fused=False"):
        check_optimizer(stepped(torch.float32, 4096, fused=True)[0])
    with pytest.raises(attnpin.InvarianceError, match="Adafactor"):
        check_optimizer(torch.optim.Adafactor([nn.Parameter(torch.ones(2))]))
