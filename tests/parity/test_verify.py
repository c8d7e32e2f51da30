"""`verify` passes what is invariant, fails what isn't, and says where."""

import pytest
import torch
import transformers
from support.models import INVARIANT, pinned, tiny, tiny_config

import attnpin
from attnpin.parity.agreement import agreement


def test_the_stock_model_fails_and_the_pinned_one_passes():
    model = tiny()
    stock = attnpin.verify(model)
    assert not stock.ok
    assert not stock
    assert stock.module.startswith("model.layers.0.")
    assert stock.module in str(stock)
    result = attnpin.verify(attnpin.pin(model, INVARIANT))
    assert (result.ok, result.module) == (True, None)


def nudge_by_shape(x):
    """Uses only exact operators, so no rule can object to it."""
    return x * (1 + 1e-6 * x.shape[0])


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj", "model.norm", "lm_head"])
def test_the_first_module_to_differ_is_named(name):
    model = pinned()
    model.get_submodule(name).register_forward_hook(lambda _, __, out: nudge_by_shape(out))
    result = attnpin.verify(model)
    assert (result.ok, result.module) == (False, name)


def test_a_modules_own_code_is_not_blamed_on_the_child_that_receives_its_result():
    model = tiny()
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda x: mlp.down_proj(nudge_by_shape(mlp.up_proj(x)))
    assert attnpin.verify(attnpin.pin(model, INVARIANT)).module == "model.layers.1.mlp"


@pytest.mark.parametrize(
    ("way", "when"),
    [
        ("decoding, dynamic cache", lambda x: x.shape[1] == 1),
        ("right-padded, gradients on", lambda x: x.requires_grad),
        ("right-padded, 5 threads", lambda x: torch.get_num_threads() == 5),
    ],
)
def test_a_fault_that_shows_in_one_way_only_is_found(way, when):
    model = pinned("qwen3")
    norm = model.model.layers[1].self_attn.k_norm
    norm.register_forward_hook(lambda _, __, out: out * 1.001 if when(out) else out)
    result = attnpin.verify(model)
    assert not result.checks[way].exact
    assert result.checks["left-padded"].exact
    assert result.module == "model.layers.1.self_attn.k_norm"


def test_the_model_and_the_process_are_left_as_they_were():
    model = tiny("gpt2", resid_pdrop=0.1).train()
    model.lm_head.eval()

    def state():
        modules = [(m.training, len(m._forward_hooks)) for m in model.modules()]
        return modules, torch.get_num_threads(), torch.get_rng_state().tolist()

    before = state()
    attnpin.verify(model)
    assert state() == before
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_classifier_is_checked_by_its_hidden_states():
    model = transformers.BertForSequenceClassification(tiny_config("bert"))
    assert attnpin.verify(model).module.startswith("bert.")
    assert attnpin.verify(attnpin.pin(model, INVARIANT)).ok


def test_agreement_is_of_bits_and_never_rounds_up():
    ones = torch.ones(10_000)
    assert agreement(ones, ones.index_fill(0, torch.tensor(0), 1.5)).share == "99.9%"
    assert not agreement(torch.tensor([0.0]), torch.tensor([-0.0])).exact
    assert not agreement(ones * torch.nan, ones * torch.nan).exact
