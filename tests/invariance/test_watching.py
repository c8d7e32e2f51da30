"""No code of a pinned model goes unwatched: not hooks, not late steps, not replaced layers."""

import inspect

import pytest
import torch
import transformers
from support import models
from support.models import INVARIANT, alone, padded, pinned, sequences, tiny
from torch import nn

import attnpin
from attnpin.distributed.pins import policy_of

ROWS = sequences(9, 5)
BATCH = padded(ROWS)
NOISE = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)) / 10


def matrix(size):
    return NOISE[:size, :size]


def assert_exact(model):
    drawn = attnpin.rollout(model, **padded(ROWS, "left"), max_new_tokens=8, seeds=[1, 2])
    scored = attnpin.score(model, drawn.input_ids, drawn.attention_mask)
    assert torch.equal(scored[drawn.completion_mask], drawn.logprobs[drawn.completion_mask])


def steer_late(module, args, keywords, out):
    late = keywords["position_ids"].expand(len(out), -1) >= 12
    return torch.where(late[..., None], out + out @ matrix(72), out) if late.any() else out


def test_a_hook_that_acts_only_on_late_steps():
    model = pinned()
    model.model.layers[0].register_forward_hook(steer_late, with_kwargs=True)
    assert_exact(model)


def test_a_forward_that_acts_only_on_late_steps():
    model = tiny()
    layer = model.model.layers[0]
    inner = layer.forward
    layer.forward = lambda x, **keywords: steer_late(None, None, keywords, inner(x, **keywords))
    assert_exact(attnpin.pin(model, INVARIANT))


def mix_rows(x):
    return x - x.mean(0)


CHANGES = {
    "hook": lambda mlp: mlp.register_forward_hook(lambda _, __, out: mix_rows(out)),
    "pre-hook": lambda mlp: mlp.register_forward_pre_hook(lambda _, args: mix_rows(args[0])),
    "forward": lambda mlp: setattr(mlp, "forward", mix_rows),
    "global hook": lambda mlp: nn.modules.module.register_module_forward_hook(
        lambda module, _, out: mix_rows(out) if module is mlp else out
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_between_decoding_steps_is_seen(change):
    model, cache = pinned(), transformers.DynamicCache()
    for _ in range(3):
        model(ROWS[0][None, :1], None, None, cache)
    handle = CHANGES[change](model.model.layers[0].mlp)
    try:
        with pytest.raises(attnpin.InvarianceError, match="calls mean"):
            model(ROWS[0][None, :1], None, None, cache)
    finally:
        if handle is not None:
            handle.remove()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_autocast_that_starts_inside_the_pin(family):
    model = tiny(family)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    models.assert_sampling_equals_training(attnpin.pin(model, INVARIANT))


@pytest.mark.filterwarnings("ignore:The head of this")
def test_a_hook_on_the_root_is_made_exact_and_can_be_removed():
    model = pinned()
    before = alone(model, ROWS)
    handle = model.register_forward_hook(
        lambda _, __, out: setattr(out, "logits", out.logits @ matrix(models.VOCABULARY))
    )
    assert_exact(model)
    assert not torch.equal(alone(model, ROWS), before)
    handle.remove()
    assert torch.equal(alone(model, ROWS), before)


EDITS = {
    "replacing": lambda _, __, out: setattr(out, "logits", mix_rows(out.logits)),
    "in place": lambda _, __, out: out.logits.sub_(out.logits.mean(0)) is None or None,
    "returning": lambda _, __, out: mix_rows(out.logits),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_unsound_edit_by_a_hook_on_the_root_is_refused(edit):
    model = pinned()
    model.register_forward_hook(EDITS[edit])
    with pytest.raises(attnpin.InvarianceError, match="A hook on LlamaForCausalLM calls mean"):
        model(**BATCH)


def test_a_hook_on_the_root_may_observe_as_it_likes():
    model, means = pinned(), []

    def observe(module, args, out):
        means.append(out.logits.mean())

    model.register_forward_hook(observe)
    assert torch.equal(model(**BATCH).logits.mean(), means[0])
    assert list(attnpin.unpin(model)._forward_hooks.values()) == [observe]


def test_asking_for_a_loss_excuses_no_hook_on_the_head():
    model = pinned()
    model.lm_head.register_forward_hook(lambda _, __, out: mix_rows(out))
    with pytest.raises(attnpin.InvarianceError, match="calls mean"):
        model(**BATCH, labels=BATCH["input_ids"])


def test_a_pre_hook_on_the_root_is_watched_or_refused():
    model, embeddings = pinned(), torch.ones(2, 3, 72)
    model.register_forward_pre_hook(
        lambda _, args, kw: (args, {"inputs_embeds": mix_rows(kw["inputs_embeds"])}),
        with_kwargs=True,
    )
    with pytest.raises(attnpin.InvarianceError, match="calls mean"):
        model(inputs_embeds=embeddings)
    with pytest.raises(attnpin.InvarianceError, match="calls mean"):
        attnpin.pin(model, INVARIANT)(inputs_embeds=embeddings)


def with_critic():
    actor, critic = pinned(), nn.Module()
    critic.body, critic.head = actor.model, nn.Linear(72, 1)
    return actor, critic


def test_models_that_share_layers_both_stay_pinned():
    actor, critic = with_critic()
    expected = alone(actor, ROWS)
    attnpin.pin(critic, INVARIANT)
    assert policy_of(actor) == policy_of(critic) == policy_of(pinned())
    assert torch.equal(alone(actor, ROWS), expected)
    attnpin.unpin(critic)
    assert policy_of(critic) is None
    assert torch.equal(alone(actor, ROWS), expected)
    assert torch.equal(alone(attnpin.unpin(actor), ROWS), alone(tiny(), ROWS))


def test_shared_layers_cannot_have_two_policies():
    actor, critic = with_critic()
    with pytest.raises(attnpin.InvarianceError, match="shares layers with a LlamaForCausalLM"):
        attnpin.pin(critic, "reference")
    assert_exact(actor)


def test_a_setting_changed_after_the_pin_is_honoured_or_refused():
    layer, x = attnpin.pin(nn.Sequential(nn.GELU(), nn.Softplus()), INVARIANT), matrix(8) * 20
    layer[0].approximate = "tanh"
    assert torch.equal(layer[0](x), attnpin.ops.gelu(x, approximate="tanh"))
    assert not torch.equal(layer[0](x), attnpin.ops.gelu(x))
    layer[1].beta = 3
    for module in (layer[1], layer):
        with pytest.raises(attnpin.InvarianceError, match="calls softplus"):
            module(x)


def test_a_layer_whose_class_is_swapped_runs_its_new_code():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = pinned()
    expected = 2 * alone(model, ROWS)
    model.lm_head.__class__ = Doubling
    assert torch.equal(alone(model, ROWS), expected)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gemma2", "model.norm"),
        ("llama", "model.norm"),
        ("llama", "lm_head"),
        ("gpt2", "transformer.h.0.mlp.c_fc"),
    ],
)
def test_a_replaced_layer_takes_its_input_by_the_same_name(family, name):
    layer, x = pinned(family).get_submodule(name), matrix(72)
    parameter = next(iter(inspect.signature(layer.forward).parameters))
    assert torch.equal(layer(**{parameter: x}), layer(x))
    with pytest.raises(TypeError, match="unheard_of"):
        layer(unheard_of=x)
