"""A pin skips its walk through a model only while the walk would find nothing."""

import pytest
import torch
from support.models import pinned

import attnpin
from attnpin.invariance.state import Pin

IDS = torch.arange(3, 9)[None]


def test_an_unchanged_model_is_not_walked_again(monkeypatch):
    model, walks, refresh = pinned(num_hidden_layers=1), [], Pin.refresh
    model(IDS)
    monkeypatch.setattr(Pin, "refresh", lambda self: walks.append(self) or refresh(self))
    model(IDS).logits.sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model(IDS)
    assert not walks
    model.model.norm.register_forward_hook(lambda *_: None)
    model(IDS)
    assert len(walks) == 1


def _add_a_weight(model):
    model.model.layers[0].extra = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))


CHANGES = {
    "a dtype": (lambda model: model.model.norm.double(), "float64 weight"),
    "a new weight": (_add_a_weight, "float64 extra"),
    "a table, in place": (
        lambda model: model.model.rotary_emb.rope_type.update(full_attention="dynamic"),
        "'dynamic' rotary",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_leaves_every_attribute_in_place_is_still_refused(change):
    (make, cause), model = CHANGES[change], pinned("gemma3_text")
    model(IDS)
    make(model)
    with pytest.raises(attnpin.InvarianceError, match=cause):
        model(IDS)


def test_a_leaf_whose_class_is_given_another_forward_follows_it(monkeypatch):
    model = pinned(num_hidden_layers=1)
    model(IDS)
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: torch.zeros_like(x))
    assert not model(IDS).logits.any()
