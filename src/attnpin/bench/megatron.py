"""A training step of a pinned Megatron model beside stock Megatron's, and what each rank holds.

torchrun --nproc-per-node 2 -m attnpin.bench.megatron

Megatron needs GPUs. On CPUs, put tests/support/without_cuda.py before `-m`.
"""

import json
import os
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import torch
import transformers
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor, distributed

import attnpin
from attnpin.bench.parallel import STOCK, timings_on_ranks
from attnpin.bench.work import OURS
from attnpin.integrations.megatron import from_transformers, load_transformers
from attnpin.integrations.megatron.spec import Norm

# Whether the model has experts, and the size that takes all the ranks. Stock's local attention
# has no context parallelism, so that is set beside its data parallelism, on the same tokens.
_CASES = {
    "data": (False, None),
    "tensor": (False, "tensor_model_parallel_size"),
    "sequence": (False, "tensor_model_parallel_size"),
    "pipeline": (False, "pipeline_model_parallel_size"),
    "context": (False, "context_parallel_size"),
    "expert": (True, "expert_model_parallel_size"),
}


def stock_twin(model: Any, source: Any) -> Any:
    """The same stage from Megatron's local layers."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    config = model.config
    spec = get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=model.vp_stage)
    # Megatron's wrapper of the same torch.nn.RMSNorm refuses sequence parallelism.
    spec.layer_norm, spec.vocab_size = Norm, source.config.vocab_size
    for parts in (layer.submodules for layer in spec.layer_specs):
        parts.input_layernorm = parts.pre_mlp_layernorm = Norm
        if config.qk_layernorm:
            vars(parts.self_attention.submodules).update(q_layernorm=Norm, k_layernorm=Norm)
    same = ("pre_process", "post_process", "share_embeddings_and_output_weights", "vp_stage")
    keywords = {name: getattr(model, name) for name in (*same, "position_embedding_type")}
    twin = type(model)(config, spec, model.vocab_size, model.max_sequence_length, **keywords)
    load_transformers(twin, source)
    return twin.to(next(model.parameters()).device)


def _source(has_experts: bool, width: int, layers: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 4 * width}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": width // 8}
    if has_experts:
        sizes |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    kind = "qwen3_moe" if has_experts else "qwen3"
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **sizes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


class _Trainer:
    """Megatron's own schedule, DDP buffers and distributed Adam."""

    def __init__(self, model: Any, ids: Tensor) -> None:
        from megatron.core import distributed as parallel
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.pipeline_parallel import get_forward_backward_func

        groups, config = model.pg_collection, model.config
        config.finalize_model_grads_func = parallel.finalize_model_grads
        settings = parallel.DistributedDataParallelConfig(use_distributed_optimizer=True)
        self.model = parallel.DistributedDataParallel(config, settings, model)
        adam = OptimizerConfig(lr=1e-5, use_distributed_optimizer=True)
        self.optimizer = get_megatron_optimizer(adam, [self.model])
        own = ids.chunk(groups.dp.size())[groups.dp.rank()].to(next(model.parameters()).device)
        self.rows = own[:, None, : ids.shape[1] // groups.cp.size()]
        self.schedule = partial(
            get_forward_backward_func(),
            forward_step_func=_forward_step,
            model=self.model,
            num_microbatches=len(own),
            seq_length=ids.shape[1],
            micro_batch_size=1,
        )

    def step(self) -> None:
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.schedule(data_iterator=iter(self.rows))
        self.optimizer.step()  # which waits for the device, to read the gradient's norm

    def held(self) -> dict[str, int]:
        """On the rank that has the most."""
        adams = (each.optimizer for each in self.optimizer.chained_optimizers)
        state = [x for adam in adams for one in adam.state.values() for x in one.values()]
        sizes = [sum(x.nbytes for x in tensors) for tensors in (self.model.parameters(), state)]
        most = torch.tensor(sizes, device=self.rows.device)
        distributed.all_reduce(most, distributed.ReduceOp.MAX)
        return dict(zip(("weight_bytes", "optimizer_bytes"), most.tolist(), strict=True))


def _forward_step(rows: Iterator[Tensor], model: Any) -> tuple[Tensor, Any]:
    ids = next(rows)
    return model(ids, None, None, labels=ids), lambda losses: (losses.mean(), {})


def _measure(case: str, source: Any, ids: Tensor, rounds: int) -> dict[str, Any]:
    from megatron.core import parallel_state, tensor_parallel

    size = _CASES[case][1]
    mesh = {} if size is None else {size: distributed.get_world_size()}
    # A process has one mesh at a time.
    turns = [({}, [STOCK]), (mesh, [OURS])] if case == "context" else [(mesh, [STOCK, OURS])]
    found: dict[str, Any] = {"whole_weight_bytes": sum(x.nbytes for x in source.parameters())}
    for sizes, names in turns:
        parallel_state.initialize_model_parallel(**sizes)
        if torch.cuda.is_available():
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        trainers = {name: _Trainer(_model(name, source, case), ids) for name in names}
        timings = timings_on_ranks({name: x.step for name, x in trainers.items()}, rounds)
        found |= {name: vars(timings[name]) | x.held() for name, x in trainers.items()}
        parallel_state.destroy_model_parallel()
    return found


def _model(name: str, source: Any, case: str) -> Any:
    model = from_transformers(source, sequence_parallel=case == "sequence")
    if name == STOCK:
        return stock_twin(model, source)
    return attnpin.pin(model, attnpin.Policy(invariant=True))


def _table(title: str, results: dict[str, dict[str, Any]]) -> Table:
    table = Table("parallelism", title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for heading in ("ms", "stock ms", "ratio", "weights", "stock", "Adam's state", "stock"):
        table.add_column(heading, justify="right")
    for case, found in results.items():
        both, whole = (found[OURS], found[STOCK]), found["whole_weight_bytes"]
        table.add_row(
            case,
            *(f"{1e3 * x['median_s']:.0f} ±{x['spread'] / 2:.0%}" for x in both),
            f"{both[0]['median_s'] / both[1]['median_s']:.2f}",
            *(f"{x['weight_bytes'] / whole:.2f}" for x in both),
            *(f"{x['optimizer_bytes'] / (2 * whole):.2f}" for x in both),
        )
    table.caption = "Sizes are the fullest rank's, as shares of what one process would hold."
    return table


def main(
    width: Annotated[int, typer.Option(min=16, help="The model has eight heads.")] = 384,
    layers: Annotated[int, typer.Option(min=1)] = 2,
    tokens: Annotated[int, typer.Option(min=8, help="In each of four micro-batches.")] = 512,
    rounds: Annotated[int, typer.Option(min=2)] = 4,
    only: Annotated[list[str] | None, typer.Option(help=f"Among {', '.join(_CASES)}.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Step time and memory under each kind of parallelism. Run it under torchrun."""
    if unknown := set(only or ()) - _CASES.keys():
        raise typer.BadParameter(f"{unknown.pop()} is none of {', '.join(_CASES)}.")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    ids = torch.randint(4 * width, (4, tokens), generator=torch.Generator().manual_seed(0))
    results = {
        case: _measure(case, _source(_CASES[case][0], width, layers), ids, rounds)
        for case in only or _CASES
    }
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    distributed.destroy_process_group()
    if rank == 0 and as_json:
        typer.echo(json.dumps(results, indent=2))
    elif rank == 0:
        title = f"{ranks} ranks, {layers} layers of width {width}, 4 x {tokens} tokens, float32"
        Console(highlight=False, width=100).print(_table(title, results))


if __name__ == "__main__":
    typer.run(main)
