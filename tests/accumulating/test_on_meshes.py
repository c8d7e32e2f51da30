"""Every mesh gives one process's gradients, norm and weights. A launch runs many scenarios."""

import pytest
import torch
from support import meshes
from support.meshes import on
from support.models import INVARIANT, assert_same_tensors
from support.steps import DOCUMENTS, assert_near, from_logits, gradients, scored, trainable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import attnpin
from attnpin.hf.parallel.tested import SPLIT_HEADS

REFUSED_UNDER_TP = {"apertus", "apertus1p5_text", "llama4_text"}


def own_batches(mesh, axis="dp"):
    """Two for each replica, of which some are empty."""
    if axis not in mesh.mesh_dim_names:
        return [DOCUMENTS[:1:-1], DOCUMENTS[:2]]
    own = DOCUMENTS[::-1][mesh.get_local_rank(axis) :: mesh[axis].size()]
    return [own[:1], own[1:]]


def assert_same_steps(alone, split, batches, **keywords):
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-2) for model in (alone, split)]
    for _ in range(2):
        expected = gradients(alone, [DOCUMENTS], autocast=keywords.get("autocast", False))
        assert_same_tensors(expected, gradients(split, batches, **keywords))
        norms = [attnpin.clip_grad_norm_(model.parameters(), 0.01) for model in (alone, split)]
        assert norms[0] == norms[1] > 0.01
        before = attnpin.weights_digest(alone)
        for optimizer in optimizers:
            optimizer.step()
        assert before != attnpin.weights_digest(alone) == attnpin.weights_digest(split)


def same(mesh, autocast=False, layout=None, **settings):
    split = attnpin.parallelize(trainable(**settings), mesh)
    keywords = {"loss": from_logits, "layout": layout} if layout else {}
    assert_same_steps(
        trainable(**settings), split, own_batches(mesh), autocast=autocast, **keywords
    )


def control(mesh):
    """Without the block, nothing here holds. After one, a split model is as it was."""
    split, batches = attnpin.parallelize(trainable(), mesh), own_batches(mesh)
    before, exact = gradients(split, batches, block=False), gradients(split, batches)
    assert_same_tensors(before, gradients(split, batches, block=False))
    replicas = mesh["dp"].size() if "dp" in mesh.mesh_dim_names else 1
    assert not all(torch.equal(exact[name], x * replicas) for name, x in before.items())
    for name, x in before.items():
        torch.testing.assert_close(exact[name], x * replicas, rtol=1e-4, atol=1e-6)


def ddp(mesh, **settings):
    """Ranks make different numbers of passes."""
    wrapped = DistributedDataParallel(trainable(**settings), process_group=mesh.get_group())
    batches = list(filter(None, own_batches(mesh)))
    assert_same_steps(trainable(**settings), wrapped, batches)
    with pytest.raises(ValueError, match="Pass the wrapper"), attnpin.accumulating(wrapped.module):
        scored(wrapped, DOCUMENTS[1:2])


def own_fsdp(mesh):
    """HSDP with float32 masters, and the embedding and the head in units of their own."""

    def sharded(mesh):
        model, policy = trainable("qwen3"), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for unit in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        return model

    rank, mesh = mesh.get_rank(), DeviceMesh("cpu", mesh.mesh, mesh_dim_names=("copies", "shards"))
    batches = [DOCUMENTS[rank::4]]
    other = sharded(mesh._flatten())
    assert_same_tensors(
        gradients(other, [DOCUMENTS[3 - rank :: 4]]), gradients(sharded(mesh), batches)
    )


def one_rank_goes_wrong(mesh):
    model, is_it = attnpin.parallelize(trainable(), mesh), mesh.get_rank() == 1
    batches = own_batches(mesh)
    before = gradients(model, batches)
    with pytest.raises((KeyError, ValueError), match="mine"), attnpin.accumulating(model):  # noqa: PT012
        scored(model, batches[0]).backward()
        if is_it:
            raise KeyError("mine")
        scored(model, batches[1]).backward()
    assert_same_tensors(before, {k: x.grad.full_tensor() for k, x in model.named_parameters()})
    for factor in (torch.nan, 1e12):
        found = gradients(model, batches, lambda *x: scored(*x) * (factor if is_it else 1))  # noqa: B023
        assert all(x.isnan().all() for x in found.values())
        assert attnpin.clip_grad_norm_(model.parameters(), 1.0).isnan()
    assert_same_tensors(before, gradients(model, batches))


def of_any_type(mesh, model_type):
    """One process's bits in other batches, near the gradients without the block. Or a refusal."""
    from sweep.building import build

    alone, split = (attnpin.pin(build(model_type), INVARIANT) for _ in range(2))
    documents = [x[:70] % 40 + 3 for x in DOCUMENTS[:4]]
    try:
        found = gradients(attnpin.parallelize(split, mesh), [documents[:1], documents[:0:-1]])
    except attnpin.InvarianceError as error:
        assert model_type in REFUSED_UNDER_TP, error  # noqa: PT017
        return
    assert model_type not in REFUSED_UNDER_TP
    assert_same_tensors(gradients(alone, [documents]), found)
    assert_near(found, gradients(alone, [documents], block=False), 1e-4)


TIED = {"tie_word_embeddings": True}
BF16 = {"dtype": torch.bfloat16}
TWO = [
    on("dp2", same, **TIED),
    on("dp2", ddp, lora=True),
    on("dp2", one_rank_goes_wrong),
    on("tp2", same, family="qwen3", num_key_value_heads=1),
    on("tp2", control),
    on("cp2", same, family="qwen3_moe"),
    on("ep2", same, family="qwen3_moe"),
]
FOUR = [
    on("dp3", same, family="gpt2", checkpoint=False),
    on("dp3", same, lora=True, checkpoint=True, **BF16),
    on("dp4", ddp, **TIED),
    on("dp3", control),
    on("dp2 tp2", own_fsdp),
    on("tp2", same, family="gpt2"),
    on("tp3", same, family="qwen2", num_attention_heads=6, num_key_value_heads=3, **TIED),
    on("tp4", same, family="qwen3", lora=True, autocast=True, checkpoint=True),
    on("tp4", same, family="qwen3", layout="left", **BF16),
    on("tp2", same, family="gemma2", checkpoint=False),
    on("tp2", same, family="gpt_oss"),
    on("tp2", same, family="qwen3_next"),
    on("tp4", same, family="deepseek_v3", **BF16),
    on("tp2 cp2", same, family="deepseek_v3", checkpoint=False),
    on("cp3", same, family="qwen3", layout="holes", checkpoint=True),
    on("cp4", same, family="gpt_oss", autocast=True),
    on("cp2", same, family="nemotron_h", layout="left", checkpoint=False),
    on("cp3", same, family="qwen3_5_text", lora=True),
    on("cp3", control),
    on("ep3", same, family="deepseek_v3"),
    on("ep4", same, family="qwen3_moe", checkpoint=True, **BF16),
    on("dp2 tp2", same, family="qwen3", **TIED),
    on("dp2 cp2", same, family="qwen3_next", checkpoint=True),
    on("dp2 ep2", same, family="gpt_oss", autocast=True),
    on("tp2 cp2", same, family="qwen3", num_key_value_heads=1, layout="packed"),
    on("ep2 cp2", same, family="qwen3_moe", layout="holes"),
    on("ep2 tp2", same, family="qwen3_moe"),
    on("dp2 tp2", one_rank_goes_wrong),
]
# A vision model's text decoder is built inside it.
TYPES = [
    on("tp2", of_any_type, model_type=name.removesuffix("_text") if "_vl" in name else name)
    for name in sorted(SPLIT_HEADS)
]


types = meshes.launch_of(2, __file__, "TYPES")
two = meshes.launch_of(2, __file__, "TWO")
four = meshes.launch_of(4, __file__, "FOUR")


@pytest.mark.slow
@meshes.each(TWO)
def test_on_two_ranks(two, scenario):
    two.check(scenario)


@pytest.mark.exhaustive
@meshes.each(FOUR)
def test_on_four_ranks(four, scenario):
    four.check(scenario)


@pytest.mark.exhaustive
@meshes.each(TYPES)
def test_each_type_whose_heads_stay_split(types, scenario):
    types.check(scenario)
