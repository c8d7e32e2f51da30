"""Fused operators stand in for the code that they equal, and for no other."""

import copy
import pickle
from contextlib import nullcontext
from pathlib import Path

import kernels
import pytest
import torch
from support.models import (
    FAMILIES,
    INVARIANT,
    assert_same_tensors,
    gradients,
    padded,
    pinned,
    sequences,
    tiny,
)
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional
from transformers.models.llama import modeling_llama

import attnpin
from attnpin.bench.counts import Kernels
from attnpin.hf import fusion
from attnpin.hf.fusion import blocks
from attnpin.hf.fusion.projections import takers_of_input
from attnpin.hf.fusion.rotary import Rotation

BATCH = padded(sequences(7, 3))
FUSED = {"rotate", "gated", "added_norm", "route"}
DENSE = FUSED - {"route"}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
EXPECTED = {
    "llama": DENSE,
    "qwen3_moe": FUSED,
    "mixtral": FUSED,
    "phi3": {"rotate", "gated"},  # whose projections are merged, and layers have dropout
    "gemma2": {"rotate", "gated"},
    "gpt_oss": {"rotate"},  # by angles that both halves share
    "cohere": {"gated"},  # whose rotation is of neighbours
    "gpt2": set(),
}


def run(model):
    """The logits, and the fused operators that made them."""
    with torch.no_grad():
        logits = model(**BATCH).logits
        with Kernels() as seen:
            model(**BATCH)
    return logits, FUSED & {name.removesuffix("_linear") for name in seen.names}


@pytest.fixture
def unfused(monkeypatch):
    def pin(model):
        with monkeypatch.context() as patch:
            patch.setattr(fusion, "forward_for", lambda module, name: None)
            return attnpin.pin(model, INVARIANT)

    return pin


def one_layer(family, dtype=torch.bfloat16):
    changes = EXPERTS if family == "mixtral" else {}
    changes = (
        changes if family in ("gemma2", "gpt_oss", "gpt2") else {**changes, "num_hidden_layers": 1}
    )
    return tiny(family, dtype, **changes)


@pytest.mark.parametrize("family", EXPECTED)
def test_each_family_gets_those_that_fit_and_keeps_its_bits(family, unfused):
    logits, used = run(attnpin.pin(one_layer(family), INVARIANT))
    expected, others = run(unfused(one_layer(family)))
    assert used == EXPECTED[family]
    assert others <= {"gated"}  # experts find their own
    assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    "family",
    ["qwen3", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in FAMILIES if x != "qwen3")],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_so_it_does_in_float32_and_under_autocast_with_its_gradients(family, autocast, unfused):
    models = pinned(family), unfused(tiny(family))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert torch.equal(*(model(**BATCH).logits for model in models))
        found, expected = (gradients(model, BATCH) for model in models)
    if family == "qwen3_moe":  # a router's gradient is another formula
        torch.testing.assert_close(found, expected, atol=0.02 if autocast else 1e-6, rtol=1e-4)
    else:
        assert all(torch.equal(found[name], expected[name]) for name in expected)


def _doubling(module):
    module.register_forward_hook(lambda module, args, output: output * 2)


def _rotate_nothing(q, k, cos, sin):
    return q, k


# What is done to a pinned layer, and the operator that must give way.
CHANGES = {
    "a hook on the activation": (lambda layer, _: _doubling(layer.mlp.act_fn), "gated"),
    "a hook on the norm": (
        lambda layer, _: _doubling(layer.post_attention_layernorm),
        "added_norm",
    ),
    "another activation": (lambda layer, _: setattr(layer.mlp, "act_fn", torch.nn.ReLU()), "gated"),
    "a norm's forward": (
        lambda layer, _: setattr(layer.post_attention_layernorm, "forward", torch.neg),
        "added_norm",
    ),
    "a class's forward": (
        lambda layer, patch: patch.setattr(type(layer.mlp), "forward", lambda self, x: -x),
        "gated",
    ),
    "the rotation": (
        lambda _, patch: patch.setattr(modeling_llama, "apply_rotary_pos_emb", _rotate_nothing),
        "rotate",
    ),
    "a function that it calls": (
        lambda _, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1)),
        "rotate",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_pin_is_honoured(change, unfused, monkeypatch):
    make, lost = CHANGES[change]
    model, other = attnpin.pin(one_layer("llama"), INVARIANT), unfused(one_layer("llama"))
    before = run(model)[0]
    for each in (model, other):
        make(each.model.layers[0], monkeypatch)
    logits, used = run(model)
    assert used == DENSE - {lost}
    assert torch.equal(logits, run(other)[0])
    assert not torch.equal(logits, before)


def test_backward_hooks_and_global_hooks_are_called():
    model, called = attnpin.pin(one_layer("llama"), INVARIANT), []
    activation = model.model.layers[0].mlp.act_fn
    with activation.register_full_backward_hook(lambda *_: called.append("backward")):
        gradients(model, BATCH)
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: called.append(m)):
        model(**BATCH)
    assert called[0] == "backward"
    assert activation in called


def test_a_hub_kernel_for_the_rotation_is_not_passed_over():
    class HubRotation(torch.nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            return q.cumsum(2), k

    class Repository(kernels.LocalLayerRepository):
        def load(self):
            return HubRotation

    model = attnpin.pin(one_layer("llama"), INVARIANT)
    mapping = {"rotary_pos_emb": {"cpu": Repository(Path(), layer_name="HubRotation")}}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
    with pytest.raises(attnpin.InvarianceError, match="calls cumsum"):
        model(**BATCH)


def test_a_routers_new_setting_is_honoured(unfused):
    models = attnpin.pin(one_layer("qwen3_moe"), INVARIANT), unfused(one_layer("qwen3_moe"))
    before = run(models[0])[0]
    for model in models:
        vars(model.model.layers[0].mlp.gate).update(top_k=2, norm_topk_prob=False)
    logits, used = run(models[0])
    assert used == FUSED
    assert torch.equal(logits, run(models[1])[0])
    assert not torch.equal(logits, before)


def test_copies_pickles_subclasses_and_checkpoints_stay_fused():
    model = attnpin.pin(one_layer("qwen3_moe"), INVARIANT)
    expected, slopes = run(model), gradients(model, BATCH)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    layer = model.model.layers[0]
    layer.__class__ = type("Sharded", (type(layer),), {"__module__": FSDPModule.__module__})
    for each in (*copies, model):
        logits, used = run(each)
        assert (torch.equal(logits, expected[0]), used) == (True, FUSED)
        each.train().gradient_checkpointing_enable()
        with Kernels() as seen:
            found = gradients(each, BATCH)
        assert seen.names["route"] == 2
        assert all(torch.equal(found[name], slopes[name]) for name in slopes)


@pytest.mark.parametrize("in_forward", [True, False])
@pytest.mark.parametrize("name", ["mlp.act_fn", "post_attention_layernorm"])
def test_a_hook_may_watch_only_one_of_a_checkpoints_two_passes(name, in_forward):
    model = pinned().train()
    expected, watched = gradients(model, BATCH), model.model.layers[0].get_submodule(name)
    model.zero_grad()
    model.activation_checkpointing_enable()
    labels = BATCH["input_ids"].masked_fill(BATCH["attention_mask"] == 0, -100)
    with watched.register_forward_hook(lambda *_: None) if in_forward else nullcontext():
        loss = model(**BATCH, labels=labels).loss
    with nullcontext() if in_forward else watched.register_forward_hook(lambda *_: None):
        loss.backward()
    assert_same_tensors({key: x.grad for key, x in model.named_parameters()}, expected)


def mlp(self, x):
    return self.c(self.b(x) * self.f(self.a(x)))


def mlp_with_a_branch(self, x):
    return self.c(self.b(x) * self.f(self.a(x))) if x is not None else None


def mlp_with_a_global(self, x):
    return self.c(self.b(x) * functional.silu(self.a(x)))


def mlp_in_place(self, x):
    y = self.b(x)
    y *= self.f(self.a(x))
    return self.c(y)


def mlp_with_another_call(self, x):
    self.c(x)
    return self.c(self.b(x) * self.f(self.a(x)))


def mlp_of_a_sum(self, x):
    return self.c(self.b(x) + self.f(self.a(x)))


def mlp_of_two_inputs(self, x, y=None):
    return self.c(self.b(y) * self.f(self.a(x)))


def residual_layer(self, x, mask, unused=None, **more):
    y, _ = self.a(hidden_states=self.n(x), mask=mask, **more)
    x = x + y
    return x + self.m(self.p(x))


def layer_that_renames(self, x, mask, **more):
    y, _ = self.a(hidden_states=self.n(x), other=mask, **more)
    x = x + y
    return x + self.m(self.p(x))


def parallel_layer(self, x, mask, **more):
    y, _ = self.a(hidden_states=self.n(x), mask=mask, **more)
    return x + y + self.m(self.p(x))


def test_a_block_is_known_by_its_steps_and_not_by_its_names():
    others = [mlp_with_a_branch, mlp_with_a_global, mlp_in_place, mlp_with_another_call]
    others += [mlp_of_a_sum, mlp_of_two_inputs, layer_that_renames, parallel_layer]
    assert all(map(blocks.fused, (mlp, residual_layer)))
    assert [each.__name__ for each in others if blocks.fused(each)] == []


def test_a_rotation_that_rounds_otherwise_is_taken_only_where_it_does_not():
    def widely(q, k, cos, sin):
        wide = (x.float() for x in (q, k, cos, sin))
        return tuple(x.to(q.dtype) for x in modeling_llama.apply_rotary_pos_emb(*wide))

    rotation = Rotation(widely, widely)
    assert rotation.whole == {(torch.float32, torch.float32)}
    assert not rotation.start | rotation.halves


def test_tables_that_are_trained_get_their_gradient():
    theirs = modeling_llama.apply_rotary_pos_emb
    q, table = torch.randn(1, 2, 3, 8), torch.randn(1, 3, 8, requires_grad=True)
    found, expected = (
        torch.autograd.grad(each(q, q, table, table)[0].sum(), table)[0]
        for each in (Rotation(theirs, theirs), theirs)
    )
    assert torch.equal(found, expected)


def joined(model):
    with torch.no_grad(), Kernels() as seen:
        logits = model(**BATCH).logits
    return logits, {"linears", "gated_linear"} & set(seen.names)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("biases", [False, True])
def test_products_of_one_input_are_joined_without_gradients(autocast, biases):
    model = tiny("llama", torch.float32, attention_bias=biases, mlp_bias=biases)
    for name, x in model.named_parameters():
        if name.endswith("bias"):
            x.data.normal_()
    attnpin.pin(model, INVARIANT)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits, used = joined(model)
        assert used == {"linears", "gated_linear"}
        assert torch.equal(logits, model(**BATCH).logits)


@pytest.mark.parametrize(
    ("child", "left"), [("self_attn.k_proj", "gated_linear"), ("mlp.up_proj", "linears")]
)
def test_a_hooked_projection_is_called(child, left):
    model = attnpin.pin(one_layer("llama"), INVARIANT)
    before, _ = joined(model)
    _doubling(model.model.layers[0].get_submodule(child))
    logits, used = joined(model)
    assert used == {left}
    assert torch.equal(logits, model(**BATCH).logits)
    assert not torch.equal(logits, before)


def test_an_input_that_anything_else_reads_is_not_replaced():
    def plain(self, x):
        return self.q(x).view(x.shape), self.k(x)

    def changed(self, x):
        q = self.q(x)
        x *= 2
        return q, self.k(x)

    def passed_on(self, x):
        return self.q(x), self.k(x), self.gate(x, 1)

    assert sorted(takers_of_input(plain)[1]) == ["k", "q"]
    assert takers_of_input(changed) == takers_of_input(passed_on) == ("x", ())
