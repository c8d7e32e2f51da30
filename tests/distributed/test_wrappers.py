"""The private names by which wrappers are recognised. test_ranks.py runs FSDP2's."""

import pytest
import torch
from support.models import tiny, with_lora
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from attnpin.compat.torch import shallow_copy
from attnpin.distributed import wrappers


def test_a_model_is_found_inside_each_wrapper():
    model = tiny()
    wrapped = torch.compile(checkpoint_wrapper(with_lora(model)), backend="eager")
    assert wrappers.unwrap(wrapped) is model


def test_names_are_those_of_the_bare_model():
    model = tiny()
    names = [name for name, _ in model.named_parameters()]
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    with_lora(model)
    found = (wrappers.plain_name(name) for name, _ in model.named_parameters())
    assert [name for name in found if "lora_" not in name] == names


def test_a_shallow_copy_of_a_compiled_module_runs_its_own_layers():
    module = torch.nn.Sequential(torch.nn.ReLU())
    module.compile(backend="eager")
    twin = shallow_copy(module)
    twin._modules = {"0": torch.nn.Identity()}
    assert twin(torch.tensor(-1.0)) == -1


@pytest.mark.slow
def test_the_autocast_that_accelerate_added_is_found():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    try:
        with wrappers.as_prepared(Accelerator(mixed_precision="bf16", cpu=True).prepare(tiny())):
            assert torch.is_autocast_enabled("cpu")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
