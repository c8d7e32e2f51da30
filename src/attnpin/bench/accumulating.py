"""A pinned training step inside `attnpin.accumulating`, beside the same step without it.

python -m attnpin.bench.accumulating
"""

import json
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor

import attnpin
from attnpin.bench.memory import peak_bytes
from attnpin.bench.timing import Timing, seconds

# SmolLM2-135M's, with less of its vocabulary, so that the head has its share of fewer layers.
_SIZES = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 8192, "head_dim": 64}
_SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
CASES = ("float32", "bfloat16", "bfloat16, LoRA", "bfloat16, experts")
_DOCUMENTS, _MICRO_BATCHES = 2, 2


@dataclass(frozen=True)
class Entry:
    plain_s: float
    ratio: float  # the median over rounds
    spread: float
    extra_bytes: float | None  # at the peak, for each trainable parameter


def _model(case: str, layers: int) -> Any:
    kind, more = ("qwen3_moe", _EXPERTS) if "experts" in case else ("llama", {})
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **_SIZES, **more)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=case.partition(",")[0])
    if "LoRA" in case:
        import peft

        settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, settings)
    return attnpin.pin(model, attnpin.Policy(invariant=True))


def _step(model: Any, ids_MBS: Tensor, block: bool) -> None:
    """An optimizer would cost both the same."""
    with attnpin.accumulating(model) if block else nullcontext():
        for ids_BS in ids_MBS:
            (attnpin.score(model, ids_BS).sum() / ids_MBS.numel()).backward()
    model.zero_grad()


def measure(case: str, layers: int, tokens: int, rounds: int) -> Entry:
    torch.manual_seed(0)
    model = _model(case, layers)
    ids_MBS = torch.randint(_SIZES["vocab_size"], (_MICRO_BATCHES, _DOCUMENTS, tokens))
    plain, exact = (partial(_step, model, ids_MBS, block) for block in (False, True))
    plain(), exact()
    pairs = [(seconds(plain), seconds(exact)) for _ in range(rounds)]
    ratio = Timing.of([inside / outside for outside, inside in pairs])
    trained = sum(x.numel() for x in model.parameters() if x.requires_grad)
    less, more = peak_bytes(plain), peak_bytes(exact)
    extra = None if less is None or more is None else (more - less) / trained
    return Entry(
        Timing.of([pair[0] for pair in pairs]).median_s, ratio.median_s, ratio.spread, extra
    )


def main(
    layers: Annotated[int, typer.Option(min=1)] = 4,
    tokens: Annotated[int, typer.Option(min=2, help="In each of four documents.")] = 512,
    rounds: Annotated[int, typer.Option(min=2)] = 7,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Time and memory of a step of two micro-batches, with the block and without."""
    results = {case: measure(case, layers, tokens, rounds) for case in CASES}
    if as_json:
        typer.echo(json.dumps(results, default=asdict, indent=2))
        return
    typer.echo(f"{'':20}{'plain step':>12}{'ratio':>8}{'spread':>8}{'more bytes a parameter':>25}")
    for case, x in results.items():
        extra = "" if x.extra_bytes is None else f"{x.extra_bytes:.1f}"
        typer.echo(f"{case:20}{x.plain_s:10.2f} s{x.ratio:8.2f}{x.spread:8.0%}{extra:>25}")


if __name__ == "__main__":
    typer.run(main)
