"""torchtitan's debug models, built as its trainer builds them."""

import importlib
from unittest import mock

import torch
from support.models import INVARIANT
from torch.distributed.tensor import distribute_tensor

import attnpin
from attnpin.distributed.fsdp import is_unit

DOCUMENTS = [
    torch.randint(2000, (length,), generator=torch.Generator().manual_seed(length))
    for length in (7, 12, 3, 16)
]


def spec_of(family, flavor="debugmodel"):
    models = importlib.import_module(f"torchtitan.models.{family}")
    spec = models.model_registry(flavor, attn_backend="varlen")
    spec.model.layers = spec.model.layers[:2]
    return spec


def built(spec):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = spec.model.build()
        model.init_states()
    return model


def logits_of(model, *rows):
    """`[tokens, vocabulary]`, for rows of documents that come to one length."""
    tokens = torch.stack([torch.cat(row) for row in rows])
    positions = torch.stack([torch.cat([torch.arange(len(one)) for one in row]) for row in rows])
    masks = model.get_attention_masks(positions)
    return model(tokens, positions=positions, attention_masks=masks).flatten(0, 1)


def one_at_a_time(model, documents):
    with torch.no_grad():
        return torch.cat([logits_of(model, [document]) for document in documents])


def invariant_under_fsdp(mesh, family):
    """From the meta device, sharded and checkpointed by torchtitan's own function.

    Its bfloat16 pass over float32 weights equals one process's over bfloat16 ones.
    """
    from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
    from torchtitan.distributed import ParallelDims, parallel_dims, utils
    from torchtitan.distributed.activation_checkpoint import FullAC

    from attnpin.integrations.torchtitan import pinned_spec

    spec = pinned_spec(spec_of(family), INVARIANT)
    alone = attnpin.pin(built(spec), INVARIANT)
    weights = {name: p.detach().clone() for name, p in alone.named_parameters()}
    for parameter in alone.parameters():
        parameter.data = parameter.data.bfloat16()
    ranks = range(mesh.size())
    batches = [[DOCUMENTS[(rank + n) % 4] for n in range(1 + rank % 2)] for rank in ranks]
    expected = one_at_a_time(alone, batches[mesh.get_rank()])
    for batch in batches:
        logits_of(alone, batch).float().square().sum().backward()

    parallelism = ParallelismConfig(spmd_backend="partial_dtensor")
    with (
        mock.patch.object(parallel_dims, "device_type", "cpu"),
        mock.patch.object(utils, "_spmd_backend", parallelism.spmd_backend),
    ):
        dims = ParallelDims.from_config(parallelism, mesh.size())
        with torch.device("meta"):
            model = spec.model.build()
        model = spec.parallelize_fn(
            model,
            parallel_dims=dims,
            training=TrainingConfig(),
            parallelism=parallelism,
            compile_config=CompileConfig(),
            ac_config=FullAC.Config(),
            dump_folder="",
        )
        for unit in filter(is_unit, model.modules()):
            unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
        with torch.no_grad():
            model.to_empty(device="cpu").init_states()
            for name, p in model.named_parameters():
                whole = weights[name.replace("_checkpoint_wrapped_module.", "")]
                p.copy_(distribute_tensor(whole, p.device_mesh, p.placements, src_data_rank=None))
        attnpin.check_ranks(model)
        with utils.get_spmd_context(parallel_dims=dims)():
            found = logits_of(model, batches[mesh.get_rank()])
            found.float().square().sum().backward()
    assert torch.equal(found, expected)
    for single, shared in zip(alone.parameters(), model.parameters(), strict=True):
        assert shared.to_local().numel() <= -(-len(shared) // mesh.size()) * single[0].numel()
        gap = shared.grad.full_tensor() - single.grad
        assert gap.abs().max() <= 0.02 * single.grad.abs().max()
