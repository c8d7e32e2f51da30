"""What happens to a mesh in the course of a run, as scenarios for `support.meshes`."""

import contextlib
import copy
from unittest import mock

import peft
import pytest
import torch
from support.models import INVARIANT, pinned, sequences, tiny, with_lora
from support.parallel import replica, sample, scored, whole
from torch import distributed

import attnpin
from attnpin.distributed import groups
from attnpin.kernels import replay

IDS = torch.stack(sequences(6, 6))


def stays_sharded(mesh):
    """FSDP2 keeps its root's weights whole after a pass, where an optimizer would miss them."""
    model = attnpin.parallelize(pinned(), mesh)
    held = list(map(id, model.parameters()))
    calls = [
        lambda: attnpin.score(model, IDS),
        lambda: attnpin.rollout(model, IDS, max_new_tokens=2),
        lambda: attnpin.verify(model),
        lambda: attnpin.check_ranks(model, mesh.get_group()),
        lambda: model(IDS),
    ]
    for call in calls:
        with torch.no_grad():
            call()
        assert list(map(id, model.parameters())) == held


def has_no_rows(mesh):
    """On the first replica. Run on fewer ranks than the world has, too."""
    alone, model = pinned(), attnpin.parallelize(pinned(), mesh)
    ids = IDS[: 2 * replica(mesh)]
    found = attnpin.score(model, ids)
    assert torch.equal(found, attnpin.score(alone, IDS)[: len(ids)])
    found.sum().backward()
    (attnpin.score(alone, IDS).sum() / 2).backward()
    torch.testing.assert_close(whole(model.lm_head.weight.grad), alone.lm_head.weight.grad)


def one_rank_differs(mesh):
    """Every rank raises, names the cause, and can go on."""
    odd = distributed.get_rank() == 1

    def fails(model, words, **keywords):
        with pytest.raises((ValueError, TypeError), match=words):
            attnpin.rollout(model, IDS, **{"max_new_tokens": 3} | keywords)

    with pytest.raises(ValueError, match="rope_theta"):
        attnpin.parallelize(pinned(rope_theta=1e4 + odd), mesh)
    model = with_lora(pinned())
    model.add_adapter("other", model.peft_config["default"])
    attnpin.parallelize(model, mesh)
    with model.disable_adapter() if odd else contextlib.nullcontext():
        fails(model, "the adapters: 'default at .* on rank 0.*; 'disabled")
    model.set_adapter("other" if odd else "default")
    fails(model, "the adapters: 'default at .* on rank 0.*; 'other at")
    model.set_adapter("default")
    attnpin.pin(model, "reference" if odd else INVARIANT)
    fails(model, "the pin: ")
    attnpin.pin(model, INVARIANT)
    fails(model, "max_new_tokens", max_new_tokens=-1 if odd else 3)
    if "dp" not in mesh.mesh_dim_names:
        model.generation_config.eos_token_id = list(range(101)) if odd else None
        fails(model, "eos_token_id")
        model.generation_config.eos_token_id = None
    assert all(map(torch.equal, sample(model), sample(with_lora(pinned()))))


def samples_with_modules_outside_the_pass(mesh):
    """`generate` encodes images before its first pass, and PEFT's tokens hold the embeddings."""
    from sweep.building import build
    from sweep.images import image_inputs

    alone, inputs = attnpin.pin(build("llava"), INVARIANT), image_inputs(build("llava"))
    model = attnpin.parallelize(copy.deepcopy(alone), mesh)
    seeds = range(len(inputs["input_ids"]))
    drawn = [attnpin.rollout(x, **inputs, max_new_tokens=3, seeds=seeds) for x in (alone, model)]
    assert all(map(torch.equal, *drawn))

    alone = with_lora(pinned(), target_modules=["q_proj"], trainable_token_indices=[5, 6])
    model = attnpin.parallelize(copy.deepcopy(alone), mesh)
    drawn = sample(model)
    assert all(map(torch.equal, drawn, sample(alone)))
    assert torch.equal(scored(model, drawn), drawn.logprobs)


def refuses_prefix_tuning(mesh):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(ValueError, match=r'is prefix tuning.* without "tp"'):
        attnpin.parallelize(peft.get_peft_model(tiny(), config), mesh)


def replays_its_steps(mesh, family):
    """A recording is refused if the step reads any value on the host, as a CUDA graph would be."""
    alone, model = pinned(family), attnpin.parallelize(pinned(family), mesh)
    made, record = [], replay.record

    def draw(each):
        return attnpin.rollout(each, IDS, max_new_tokens=7, seeds=[0, 1])

    for _ in range(2):
        with mock.patch.object(replay, "record", lambda *x: made.append(record(*x)) or made[-1]):
            drawn = draw(model)
        assert all(map(torch.equal, drawn, draw(alone)))
        with torch.no_grad():
            for weight in (*alone.parameters(), *model.parameters()):
                weight.mul_(0.9)
    assert [found is not None for _, found in made] == [True]


def adds_gradients_in_buckets(mesh):
    """For "cp": one all-reduce for each layer, and one for each module outside the layers."""
    model = attnpin.parallelize(pinned(num_hidden_layers=3), mesh)
    loss = attnpin.score(model, IDS).sum()
    with mock.patch.object(groups, "all_sum", wraps=groups.all_sum) as counted:
        loss.backward()
    assert 3 <= counted.call_count <= 3 + 3 < len(list(model.parameters()))
