"""`attnpin.parallelize` beside transformers' own tensor parallelism, on one machine's CPUs.

torchrun --nproc-per-node 2 -m attnpin.bench.parallel
"""

import json
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

import torch
import transformers
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh

import attnpin
from attnpin.bench.memory import peak_bytes
from attnpin.bench.parallel_traffic import bytes_sent
from attnpin.bench.timing import Timing, seconds
from attnpin.bench.work import OURS, Run

STOCK = "stock"
_HEADS = 12  # fits 2, 3, 4 and 6 ranks


@dataclass(frozen=True)
class Entry:
    """Sizes are those of the rank that has the most."""

    median_s: float
    spread: float
    bytes_sent: int
    weight_bytes: int
    peak_bytes: int  # beyond the weights; 0 where it can't be measured


@torch.no_grad()
def _prefill(model: Any, ids: Tensor) -> object:
    return model(ids, logits_to_keep=1, use_cache=False)


@torch.no_grad()
def _sample(model: Any, ids: Tensor) -> object:
    return model.generate(ids[:, :8], do_sample=False, min_new_tokens=16, max_new_tokens=16)


def _train(model: Any, ids: Tensor) -> None:
    model(ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()


_JOBS: dict[str, Callable[[Any, Tensor], object]] = {
    "forward": _prefill,
    "training step": _train,
    "sampling 16 tokens": _sample,
}


def _models(width: int, layers: int) -> dict[str, Any]:
    """One random Llama whose MLP is three times its width, split both ways."""
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=_HEADS,
        vocab_size=4 * width,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model, ranks = transformers.LlamaForCausalLM(config).eval(), distributed.get_world_size()
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
        split = transformers.distributed.DistributedConfig(tp_size=ranks)
        stock = type(model).from_pretrained(folder, distributed_config=split)
    attnpin.pin(model, attnpin.Policy("native", invariant=True))
    attnpin.parallelize(model, init_device_mesh("cpu", (ranks,), mesh_dim_names=("tp",)))
    return {OURS: model, STOCK: stock}


def timings_on_ranks(runs: dict[str, Run], rounds: int) -> dict[str, Timing]:
    """As `interleave`, but ranks must take the same number of rounds, so none watches its clock."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(1 + rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            distributed.barrier()
            samples[name].append(seconds(runs[name]))
    return {name: Timing.of(taken[1:]) for name, taken in samples.items()}


def _measure(models: dict[str, Any], job: Any, ids: Tensor, rounds: int) -> dict[str, Entry]:
    runs: dict[str, Run] = {name: partial(job, model, ids) for name, model in models.items()}
    entries = {}
    for name, timing in timings_on_ranks(runs, rounds).items():
        held = (p.to_local() if hasattr(p, "to_local") else p for p in models[name].parameters())
        sizes = bytes_sent(runs[name]), sum(p.nbytes for p in held), peak_bytes(runs[name]) or 0
        most = torch.tensor(sizes)
        distributed.all_reduce(most, distributed.ReduceOp.MAX)
        entries[name] = Entry(timing.median_s, timing.spread, *most.tolist())
    return entries


def _table(title: str, results: dict[str, dict[str, Entry]]) -> Table:
    table = Table("case", "", title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for heading in ("median ms", "sent MiB", "weights MiB", "peak MiB"):
        table.add_column(heading, justify="right")
    for case, entries in results.items():
        for name, entry in entries.items():
            time = f"{1e3 * entry.median_s:.0f} ±{entry.spread / 2:.0%}"
            sizes = entry.bytes_sent, entry.weight_bytes, entry.peak_bytes
            table.add_row(case * (name == OURS), name, time, *(f"{n / 2**20:.1f}" for n in sizes))
        ours, stock = entries[OURS], entries[STOCK]
        ratios = ours.median_s / stock.median_s, ours.bytes_sent / stock.bytes_sent
        table.add_row("", "ratio", *(f"{ratio:.2f}" for ratio in ratios))
    return table


def compare(
    width: int, layers: int, tokens: int, rounds: int, cases: Iterable[str] = _JOBS
) -> dict[str, dict[str, Entry]]:
    models = _models(width, layers)
    ids = torch.randint(4 * width, (2, tokens), generator=torch.Generator().manual_seed(0))
    return {case: _measure(models, _JOBS[case], ids, rounds) for case in cases}


def main(
    head_dim: Annotated[int, typer.Option(min=2, help="The model has twelve heads.")] = 64,
    layers: Annotated[int, typer.Option(min=1)] = 4,
    tokens: Annotated[int, typer.Option(min=8, help="In each of two rows.")] = 256,
    rounds: Annotated[int, typer.Option(min=2)] = 9,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Step time, bytes sent and memory for each rank. Run it under torchrun."""
    transformers.logging.disable_progress_bar()
    distributed.init_process_group("gloo")
    results = compare(_HEADS * head_dim, layers, tokens, rounds)
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    distributed.destroy_process_group()
    if rank == 0 and as_json:
        typer.echo(json.dumps(results, default=asdict, indent=2))
    elif rank == 0:
        title = f"{ranks} ranks, {layers} layers of width {_HEADS * head_dim}, 2 x {tokens} tokens"
        Console(highlight=False, width=100).print(_table(title, results))


if __name__ == "__main__":
    typer.run(main)
