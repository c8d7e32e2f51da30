"""PEFT adapters, and the wrappers that distribute training."""

import copy

import peft
import pytest
import torch
from support import models
from support.models import INVARIANT, alone, padded, pinned, sequences, tiny, with_lora
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import attnpin
from attnpin.distributed.pins import policy_of
from attnpin.hf.state import backend_of

ROWS = sequences(9, 5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_before_or_after_pin_gives_the_same_bits(family, dtype):
    before = attnpin.pin(with_lora(tiny(family, dtype)), INVARIANT)
    after = with_lora(pinned(family, dtype))
    assert {p.dtype for p in after.parameters() if p.requires_grad} == {torch.float32}
    assert torch.equal(alone(after, ROWS), alone(before, ROWS))
    models.assert_sampling_equals_training(after)
    assert (policy_of(after).invariant, backend_of(after)) == (True, "native")
    stock = with_lora(tiny(family, dtype))
    assert torch.equal(alone(attnpin.unpin(after), ROWS), alone(stock, ROWS))


def test_adapters_switched_disabled_and_merged():
    model = with_lora(pinned())
    first, base = alone(model, ROWS), alone(pinned(), ROWS)
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.set_adapter("other")
    assert not torch.equal(alone(model, ROWS), first)
    models.assert_sampling_equals_training(model)
    with model.disable_adapter():
        assert torch.equal(alone(model, ROWS), base)
    model.set_adapter("default")
    assert torch.equal(alone(copy.deepcopy(model), ROWS), first)
    merged = model.merge_and_unload()
    assert attnpin.verify(merged).ok
    # Merging is other arithmetic, so it agrees only within rounding.
    assert not torch.equal(alone(merged, ROWS), first)
    torch.testing.assert_close(alone(merged, ROWS), first, atol=1e-4, rtol=1e-4)


EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
VARIANTS = {
    "dora": ("llama", {"use_dora": True}),
    "embeddings and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "whole modules": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "experts": ("qwen3_moe", EXPERTS),
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("variant", VARIANTS)
def test_kinds_of_lora(variant):
    family, settings = VARIANTS[variant]
    model, stock = with_lora(pinned(family), **settings), with_lora(tiny(family), **settings)
    assert attnpin.verify(model).ok
    models.assert_sampling_equals_training(model)
    found, expected = (models.gradients(m, padded(ROWS)) for m in (model, stock))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)


def test_two_adapters_on_experts_at_once():
    model = with_lora(pinned("qwen3_moe"), **EXPERTS)
    model.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False, **EXPERTS))
    model.base_model.set_adapter(["default", "other"])
    assert attnpin.verify(model).ok
    found = alone(model, ROWS)
    torch.testing.assert_close(found, alone(attnpin.unpin(model), ROWS), atol=2e-5, rtol=1e-4)


def test_freezing_weights_changes_no_bit_of_a_sliced_input():
    model = pinned()
    trainable = model(**padded(ROWS), logits_to_keep=3).logits
    assert torch.equal(model.requires_grad_(False)(**padded(ROWS)).logits[:, -3:], trainable)


def test_lora_dropout_is_refused_in_training_mode():
    model = with_lora(pinned(), lora_dropout=0.1)
    assert attnpin.verify(model).ok
    with pytest.raises(attnpin.InvarianceError, match=r"q_proj\.lora_dropout.*p=0\.1"):
        model.train()(**padded(ROWS))


@pytest.fixture
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def shard(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("pin_first", [False, True])
def test_fsdp2(mesh, pin_first):
    model = shard(pinned(), mesh) if pin_first else attnpin.pin(shard(tiny(), mesh), INVARIANT)
    found = {name: g.full_tensor() for name, g in models.gradients(model, padded(ROWS)).items()}
    models.assert_same_tensors(found, models.gradients(pinned(), padded(ROWS)))
    models.assert_sampling_equals_training(model)
    assert backend_of(model) == "native"
    assert torch.equal(alone(attnpin.unpin(model), ROWS), alone(tiny(), ROWS))


def test_ddp(mesh):
    model = attnpin.pin(torch.nn.parallel.DistributedDataParallel(with_lora(tiny())), INVARIANT)
    assert policy_of(model).invariant
    assert torch.equal(alone(model, ROWS), alone(with_lora(pinned()), ROWS))


def test_tensor_parallelism_takes_a_backend_but_not_invariance(mesh):
    def split(model):
        return parallelize_module(model, mesh, {"model.layers.0.mlp.up_proj": ColwiseParallel()})

    refusal = pytest.raises(attnpin.InvarianceError, match=r"mlp\.up_proj.*tensor or expert")
    with refusal:
        attnpin.pin(split(tiny()), INVARIANT)
    with refusal:
        split(pinned())(**padded(ROWS))
    found = alone(attnpin.pin(split(tiny()), "native"), ROWS)
    torch.testing.assert_close(found, alone(tiny(), ROWS), atol=2e-5, rtol=1e-4)
