"""Jobs for `--module support.titan_jobs`, and scenarios that run torchtitan's `Trainer` on them."""

import json
import os
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import datasets
import pytest
import tokenizers
import torch
import torch.distributed.checkpoint as dcp
import transformers
from support import titan_cpu, titan_models
from support.meshes import scratch
from torch import distributed
from torchtitan.components.checkpointer.utils import canonical_fqn
from torchtitan.components.optimizer import default_adamw
from torchtitan.config import ConfigManager
from torchtitan.models.llama3.config_registry import llama3_debugmodel

import attnpin
from attnpin.compat.torchtitan import with_head
from attnpin.integrations.torchtitan import invariant_config

_DEGREES = {
    "dp": "data_parallel_shard",
    "re": "data_parallel_replicate",
    "tp": "tensor_parallel",
    "cp": "context_parallel",
    "ep": "expert_parallel",
    "pp": "pipeline_parallel",
}


def _job(family, stock=False):
    config = llama3_debugmodel()
    config.model_spec, config.optimizer = titan_models.tiny_spec(family), default_adamw(1e-2)
    config.training.local_batch_size, config.training.seq_len = 2, 32
    config.loss.num_chunks = 2
    config.parallelism.pipeline_parallel_schedule = "1F1B"
    if not stock:
        return invariant_config(config)
    config.parallelism.spmd_backend, config.training.disable_cuda_graphs = "partial_dtensor", True
    for layer in config.model_spec.model.layers:
        layer.attention.inner_attention = titan_models.PlainAttention.Config()
    return config


llama3, qwen3, qwen3_moe = (partial(_job, family) for family in titan_models.FAMILIES)
stock_llama3, stock_qwen3, stock_qwen3_moe = (
    partial(_job, family, stock=True) for family in titan_models.FAMILIES
)


def data_in(folder):
    """Writes a tokenizer and documents there, and gives the arguments that name them."""
    words = {f"w{n}": n for n in range(titan_models.VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (texts := folder / "texts").mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "w1", "eos_token": "w2"}')
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(1, 40, (400,), generator=generator).tolist()
    rows = [torch.randint(3, len(words), (n,), generator=generator).tolist() for n in lengths]
    lines = [json.dumps({"text": " ".join(f"w{n}" for n in row)}) for row in rows]
    (texts / "train.jsonl").write_text("\n".join(lines))
    return [f"--hf_assets_path={folder}", f"--dataloader.dataset_path={texts}"]


def shared_folder():
    names = [tempfile.mkdtemp(dir=scratch()) if distributed.get_rank() == 0 else None]
    distributed.broadcast_object_list(names)
    return Path(names[0])


@contextmanager
def trainer_for(job, degrees, *arguments, folder=None):
    """As `torchtitan.train` builds it. `degrees` is as "dp2 tp2"."""
    titan_cpu.stand_in()
    own = scratch() / f"data{os.environ['RANK']}"
    own.mkdir(exist_ok=True)
    datasets.config.HF_DATASETS_CACHE = own / "cache"
    mesh = [f"--parallelism.{_DEGREES[x[:2]]}_degree={x[2:]}" for x in degrees.split()]
    first = ["--module", __name__, "--config", job, f"--dump_folder={folder or shared_folder()}"]
    config = ConfigManager().parse_args([*first, *data_in(own), *mesh, *arguments])
    trainer = config.build()
    try:
        yield trainer
    finally:
        trainer.close()


def everyones(mine):
    found = [None] * distributed.get_world_size()
    distributed.all_gather_object(found, mine)
    return found


def whole(trainer, pick=lambda parameter: parameter):
    """Each parameter, or what `pick` finds for it, from every stage."""
    named = [item for part in trainer.model_parts for item in part.named_parameters()]
    mine = {canonical_fqn(name): pick(p).detach().full_tensor().clone() for name, p in named}
    return {name: x for stage in everyones(mine) for name, x in stage.items()}


def watched_step(trainer):
    """This rank's batch, and its logits if it has the head."""
    batches, chunks = [], []

    def noted(batch):
        batches.append((batch[0]["input"], batch[0]["positions"], batch[1]))
        return batch

    head = trainer.model_parts[-1].lm_head
    if head is not None:
        head.register_forward_hook(lambda _, inputs, output: chunks.append(output.detach()))
    trainer.step += 1
    trainer.train_step(map(noted, trainer.batch_generator(trainer.dataloader)))
    count = trainer.loss_fn.num_chunks
    # A pipeline first runs a pass to learn the shapes.
    rows = [torch.cat(chunks[n : n + count], 1) for n in range(0, len(chunks), count)]
    logits = None if head is None else torch.cat(rows[-len(batches) :])
    return [torch.cat(parts) for parts in zip(*batches, strict=True)], logits


def takes_a_step(_, family, degrees, dtype="float32", more=""):
    """From a stock checkpoint, with transformers' logits and stock's gradients. Then an update."""
    spec, folder = titan_models.tiny_spec(family), shared_folder()
    stock, kind = titan_models.stock_model(spec), getattr(torch, dtype)
    dcp.save(stock.state_dict(), checkpoint_id=folder / "stock")
    arguments = f"""--training.mixed_precision_param={dtype} --training.max_norm=1e9
        --checkpoint.enable --checkpoint.initial_load_path={folder / "stock"} {more}"""
    with trainer_for(family, degrees, *arguments.split()) as trainer:
        trainer.checkpointer.load()
        dims, parts = trainer.parallel_dims, trainer.model_parts
        batch, logits = watched_step(trainer)
        gradients, trained = whole(trainer, lambda p: p.grad.float()), whole(trainer)
        batches = dict(everyones((trainer.dataloader.dp_rank, batch)))
        engine = titan_models.served(spec, kind) if distributed.get_rank() == 1 else None
        titan_models.update(engine, parts)
        if not dims.pp_enabled:
            attnpin.check_ranks(parts[0])
        held = [p for part in parts for p in part.parameters()]
        held += [x["exp_avg"] for one in trainer.optimizers for x in one.state.values()]
        sizes = everyones(sum(x.to_local().numel() for x in held))

    size = 2 * sum(p.numel() for p in stock.parameters()) * dims.dp_replicate
    assert size <= sum(sizes) < 1.06 * size
    assert dims.pp_enabled or max(sizes) < 1.08 * size / dims.world_size
    if logits is not None:
        theirs = titan_models.transformers_model(spec, stock.state_dict(), kind)
        expected = titan_models.logits_by_document(theirs, *batch[:2])
        cp_rank = dims.get_mesh("cp").get_local_rank() if dims.cp_enabled else 0
        assert torch.equal(logits, expected.chunk(dims.cp, 1)[cp_rank])
    if distributed.get_rank() == 0:
        joined = [torch.cat(parts) for parts in zip(*batches.values(), strict=True)]
        titan_models.check_gradients(gradients, spec, kind, *joined)
    if engine is not None:
        assert not any(torch.equal(p, trained[name]) for name, p in stock.named_parameters())
        for name, parameter in stock.named_parameters():
            parameter.data = trained[name]
        theirs = titan_models.transformers_model(spec, stock.state_dict(), kind)
        torch.testing.assert_close(engine.model.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def two_models_with_idle_ranks(_, degrees, more):
    """Their passes interleave. Rows have one token; the second's all choose the same experts."""
    spec = titan_models.tiny_spec("qwen3_moe")
    weights = titan_models.stock_model(spec).state_dict()
    lopsided = {name: x * ("router" not in name) for name, x in weights.items()}
    arguments = ["--training.mixed_precision_param=float32", more]
    with (
        trainer_for("qwen3_moe", degrees, *arguments) as first,
        trainer_for("qwen3_moe", degrees, *arguments) as second,
    ):
        passes, tokens = [], torch.tensor([[5], [9]])
        for trainer, state in ((first, weights), (second, lopsided)):
            folder, model = shared_folder(), trainer.model_parts[0]
            dcp.save(state, checkpoint_id=folder)
            dcp.load(held := model.state_dict(), checkpoint_id=folder)
            model.load_state_dict(held)
            with with_head(model):
                logits = model(tokens[trainer.dataloader.dp_rank, None])
            passes.append((trainer, logits, titan_models.our_model(spec, state)))
        for trainer, logits, alone in passes:
            assert torch.equal(logits[0], alone(tokens)[trainer.dataloader.dp_rank])
            for found in (logits, alone(tokens)):
                found.square().sum().backward()
            expected = {name: p.grad for name, p in alone.named_parameters()}
            found = whole(trainer, lambda p: p.grad)
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def _state(trainer):
    moments = {p: x for one in trainer.optimizers for p, x in one.state.items()}
    return whole(trainer), whole(trainer, lambda p: moments[p]["exp_avg_sq"])


def resumes(_, family, degrees, other):
    """A fresh run goes on bit for bit on its own mesh. Another mesh and stock read its state."""
    folder, saving = shared_folder(), ["--checkpoint.enable", "--training.steps=3"]
    with trainer_for(family, degrees, *saving, "--checkpoint.interval=2", folder=folder) as first:
        first.train()
        expected = _state(first)
    reading = [*saving, "--checkpoint.load_only"]
    with trainer_for(family, degrees, *reading, "--checkpoint.load_step=2", folder=folder) as again:
        again.train()
        torch.testing.assert_close(_state(again), expected, rtol=0, atol=0)
    reading.append("--checkpoint.exclude_from_loading=dataloader")
    for job, mesh in ((family, other), (f"stock_{family}", "")):
        with trainer_for(job, mesh, *reading, folder=folder) as trainer:
            trainer.checkpointer.load()
            torch.testing.assert_close(_state(trainer), expected, rtol=0, atol=0)


def takes_over_from_stock(_, family, degrees):
    """From stock's checkpoint, its next step is the one that stock takes on the same mesh."""
    folder, found = shared_folder(), []
    common = ["--checkpoint.enable", "--training.mixed_precision_param=float32"]
    reading = ["--training.steps=3", "--checkpoint.load_only"]
    stock = f"stock_{family}"
    for job, more in ((stock, ["--training.steps=2"]), (stock, reading), (family, reading)):
        with (
            trainer_for(job, degrees, *common, *more, folder=folder) as trainer,
            titan_models.experts_in(torch.float32),
        ):
            trainer.train()
            found.append((whole(trainer, lambda p: p.grad), *_state(trainer)))
    for before, expected, ours in zip(*found, strict=True):
        for name, wanted in expected.items():
            assert (ours[name] - wanted).norm() < 1e-3 * (before[name] - wanted).norm(), name


def exchanges_safetensors(_, family, degrees):
    """torchtitan's own export and import of transformers' checkpoints work on our split."""
    spec, folder = titan_models.tiny_spec(family), shared_folder()
    stock = titan_models.stock_model(spec)
    theirs = titan_models.transformers_model(spec, stock.state_dict())
    if distributed.get_rank() == 0:
        theirs.save_pretrained(folder / "given")
    distributed.barrier()
    arguments = f"""--checkpoint.enable --checkpoint.initial_load_path={folder / "given"}
        --checkpoint.initial_load_in_hf --checkpoint.last_save_in_hf
        --checkpoint.last_save_model_only"""
    with trainer_for(family, degrees, *arguments.split(), folder=folder) as trainer:
        trainer.checkpointer.load()
        torch.testing.assert_close(whole(trainer), dict(stock.named_parameters()), rtol=0, atol=0)
        trainer.checkpointer.save(1, last_step=True)
    if distributed.get_rank() == 0:
        titan_models.transformers_config(spec).save_pretrained(folder / "checkpoint" / "step-1")
    distributed.barrier()
    back = transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint" / "step-1")
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def refuses_settings(_):
    overriding = "--override.imports=torchtitan.overrides.fused_swiglu.fused_swiglu"
    for job, degrees, argument, named in (
        ("llama3", "", "--compile.enable", "compile.enable"),
        ("llama3", "", "--parallelism.spmd_backend=spmd_types", "spmd_backend"),
        ("llama3", "", "--training.no-disable_cuda_graphs", "disable_cuda_graphs"),
        ("llama3", "cp2", "--parallelism.context_parallel_load_balancer=headtail", "balancer"),
        ("llama3", "", overriding, "feed_forward is a FusedSwiGLU"),
        ("qwen3_moe", "", "--debug.moe_force_load_balance", "force_load_balance"),
    ):
        with pytest.raises(attnpin.InvarianceError, match=named):
            trainer_for(job, degrees, argument).__enter__()
