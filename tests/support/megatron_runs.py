"""Megatron models on a mesh, run through Megatron's own schedules, beside their twins."""

import contextlib
import functools
from itertools import accumulate

import torch
from support.models import INVARIANT, tiny
from support.runs import SmallestHost
from support.without_cuda import stand_ins
from torch import distributed
from torch.nn import functional

import attnpin
from attnpin.engine.served import Served
from attnpin.integrations.megatron import from_transformers
from attnpin.integrations.megatron.names import HEAD, held_by

_MESH = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "et": "expert_tensor_parallel_size",
}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3}
# A head's width is no power of four, whose scale would be exact.
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True, "rope_parameters": _LLAMA3, "head_dim": 24}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS),
    "mixed": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False}),
}
# Sums of more than 256 terms are added in pieces, which a split by ranks must not move.
_WIDE = {"intermediate_size": 328, "num_hidden_layers": 4}


def source(family, dtype="float32", **changes):
    kind, own = FAMILIES[family]
    model = tiny(kind, **_WIDE | own | changes)
    for weight in model.parameters():  # and not the rotary table, as `from_pretrained` has it
        weight.data = weight.data.to(getattr(torch, dtype))
    return model


class Engine(SmallestHost):
    def __init__(self, model):
        pin = functools.partial(attnpin.pin, policy=INVARIANT)
        self.served = Served(model, model.dtype, torch.device("cpu"), None, pin)


@contextlib.contextmanager
def mesh(sizes=""):
    """`mesh("tp2 pp2")`. What is left of the world is data parallel."""
    from megatron.core import parallel_state

    with stand_ins():
        parallel_state.initialize_model_parallel(
            **{_MESH[x[:2]]: int(x[2:]) for x in sizes.split()}
        )
        try:
            yield parallel_state
        finally:
            parallel_state.destroy_model_parallel()


def ours(hf, **settings):
    """This rank's stages, pinned."""
    from megatron.core import parallel_state

    count = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    stages = [None] if count is None else range(count)
    if count:  # two ranks would mix up a batch's messages
        settings |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    return [attnpin.pin(from_transformers(hf, vp_stage=n, **settings), INVARIANT) for n in stages]


def stock(hf, **settings):
    """The same from Megatron's local layers."""
    from attnpin.bench.megatron import stock_twin

    return [stock_twin(model, hf) for model in ours(hf, **settings)]


def dealt(row, groups):
    """This context rank's two runs of the last dimension."""
    runs, rank = row.chunk(2 * groups.cp.size(), -1), groups.cp.rank()
    return row if groups.cp.size() == 1 else torch.cat([runs[rank], runs[-1 - rank]], -1)


def batch_of(model, rows, packed):
    """Keywords for the model, and this rank's tokens' successors, which are -1 for padding."""
    from megatron.core.packed_seq_params import PackedSeqParams

    groups = model.pg_collection
    unit = 2 * groups.cp.size() * groups.tp.size()
    lengths = [len(row) if packed else max(map(len, rows)) for row in rows]
    lengths = [n + -n % unit for n in lengths]
    join = (lambda parts: torch.cat(parts)[None]) if packed else torch.stack

    def laid_out(rows, value):
        pairs = zip(rows, lengths, strict=True)
        return join(
            [dealt(functional.pad(x, (0, n - len(x)), value=value), groups) for x, n in pairs]
        )

    keywords = {"input_ids": laid_out(rows, 0), "position_ids": None, "attention_mask": None}
    if packed:
        real, padded = (
            torch.tensor([0, *accumulate(x)], dtype=torch.int32) for x in (map(len, rows), lengths)
        )
        longest = max(map(len, rows))
        keywords["packed_seq_params"] = PackedSeqParams(
            "thd", real, real, padded, padded, longest, longest
        )
    return keywords, functools.partial(laid_out, value=-1)


def through_schedule(stages, batches, step, forward_only=False):
    """`step(model, batch)` is Megatron's `forward_step`."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    interleaved, shape = len(stages) > 1, batches[0][0]["input_ids"].shape
    return get_forward_backward_func()(
        forward_step_func=lambda data, model: step(model, next(data)),
        data_iterator=[iter(batches) for _ in stages] if interleaved else iter(batches),
        model=stages if interleaved else stages[0],
        num_microbatches=len(batches),
        seq_length=shape[1] * stages[0].config.context_parallel_size,
        micro_batch_size=shape[0],
        forward_only=forward_only,
    )


def with_optimizer(stages, **ddp):
    """An Adam whose step is nearly the gradient itself, so that the weights show its errors."""
    from megatron.core import distributed as megatrons
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer.module import Float16Module

    config = stages[0].config
    ddp = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True} | ddp
    wrapped = [Float16Module(x.config, x) if config.bf16 else x for x in stages]
    settings = megatrons.DistributedDataParallelConfig(**ddp)
    wrapped = [megatrons.DistributedDataParallel(x.config, settings, x) for x in wrapped]
    config.finalize_model_grads_func = megatrons.finalize_model_grads
    if settings.overlap_grad_reduce:
        config.no_sync_func = wrapped[0].no_sync
    adam = OptimizerConfig(
        lr=1.0,
        adam_eps=1.0,
        weight_decay=0.0,
        clip_grad=1e9,
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=settings.use_distributed_optimizer,
        overlap_param_gather=settings.overlap_param_gather,
    )
    return wrapped, get_megatron_optimizer(adam, wrapped)


def train(stages, wrapped, optimizer, micro_batches, packed=False):
    """One step on the mean loss of all tokens. Returns the gradient's norm."""
    group = stages[0].pg_collection.dp
    batches = []
    for rows in micro_batches[group.rank() :: group.size()]:
        keywords, laid_out = batch_of(stages[0], rows, packed)
        batches.append((keywords, laid_out([row.roll(-1) for row in rows])))

    def step(model, batch):
        keywords, labels = batch
        real = labels >= 0
        output = model(**keywords, labels=labels.clamp(min=0))
        return output, lambda losses: ((losses * real).sum(), real.sum().int(), {})

    for each in wrapped:
        each.zero_grad_buffer()
    optimizer.zero_grad()
    through_schedule(wrapped, batches, step)
    return float(optimizer.step()[1])


def weights_of(stages, attribute="data"):
    """Whole, by transformers' names, on every rank."""
    own = {
        name: held._replace(weights=[getattr(x, attribute) for x in held.weights]).whole().clone()
        for stage in stages
        for name, held in held_by(stage).items()
        if all(hasattr(x, attribute) for x in held.weights)
    }
    everyones = [None] * distributed.get_world_size()
    distributed.all_gather_object(everyones, own)
    found = {name: x for each in everyones for name, x in each.items()}
    assert all(torch.equal(x, found[name]) for each in everyones for name, x in each.items())
    if stages[0].share_embeddings_and_output_weights:
        found.pop(HEAD, None)
    return found
