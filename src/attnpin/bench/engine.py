"""An engine with its plug-in, beside `rollout`: python -m attnpin.bench.engine MODEL"""

import json
from functools import partial
from importlib import import_module
from typing import Annotated, Any, Literal
from uuid import uuid4

import torch
import typer
from transformers import AutoModelForCausalLM

import attnpin
from attnpin.bench.timing import interleave
from attnpin.bench.work import Run
from attnpin.engine.proof import trainers_proof
from attnpin.integrations import ENGINES

PROMPT_TOKENS, NEW_TOKENS = 16, 32
BATCHES = (1, 16)


def in_vllm(llm: Any, rows: list[list[int]]) -> int:
    from vllm import SamplingParams

    llm.reset_prefix_cache()  # or it would read the prompts only once
    settings = SamplingParams(max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": row} for row in rows], settings, use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs)


def in_sglang(engine: Any, rows: list[list[int]]) -> int:
    outputs = engine.generate(
        input_ids=rows,
        sampling_params={"max_new_tokens": NEW_TOKENS, "ignore_eos": True},
        return_logprob=True,
        cache_salt=uuid4().hex,  # or it would read the prompts only once
    )
    return sum(len(output["output_ids"]) for output in outputs)


def samplers(engine: Any, model: Any, batch: int, host: str = "vllm") -> dict[str, Run]:
    """Both draw from the whole distribution, report logprobs, and go on past an end of text."""
    vocabulary = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    ids_BS = torch.randint(1, vocabulary, (batch, PROMPT_TOKENS), generator=generator)

    def in_rollout() -> int:
        drawn = attnpin.rollout(model, ids_BS, max_new_tokens=NEW_TOKENS)
        return int(drawn.completion_mask.sum())

    hosted = partial(in_vllm if host == "vllm" else in_sglang, engine, ids_BS.tolist())
    return {ENGINES[host]: hosted, "rollout": in_rollout}


def started(host: str, model: str, dtype: str, device: str) -> Any:
    start = import_module(f"attnpin.integrations.{host}.starting").running_engine
    rows, length = max(BATCHES), PROMPT_TOKENS + NEW_TOKENS
    if host == "sglang":
        return start(model, device, rows, length, dtype=dtype)
    settings = {"max_model_len": length, "gpu_memory_utilization": 0.4}
    return start(model, dtype=dtype, max_num_seqs=rows, **settings)


def updates(host: str, engine: Any, model: Any) -> dict[str, Run]:
    """A whole update, its proof alone, and a pass of a prompt's length."""
    clients = import_module(f"attnpin.integrations.{host}.clients")
    client = clients.client_for(engine)
    ids_1S = torch.arange(1, PROMPT_TOKENS + 1, device=model.device)[None]
    return {
        "update": partial(clients.update_weights, engine, model),
        "proof": lambda: client.ask("prove", json.dumps(trainers_proof(model))),
        "pass": torch.no_grad()(partial(model, ids_1S, use_cache=False)),
    }


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    host: Literal["vllm", "sglang"] = "vllm",
    dtype: str = "bfloat16",
    seconds: Annotated[float, typer.Option(help="For each batch size.")] = 20,
) -> None:
    device = "cuda" if torch.cuda.device_count() else "cpu"
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    loaded.generation_config = type(loaded.generation_config)(pad_token_id=0)
    attnpin.pin(loaded, attnpin.Policy(invariant=True))
    with started(host, model, dtype, device) as engine:
        print(f"{model}, {dtype} on {device}, {torch.get_num_threads()} threads; tokens a second")
        for batch in BATCHES:
            timings = interleave(samplers(engine, loaded, batch, host), seconds)
            speeds = {name: batch * NEW_TOKENS / x.median_s for name, x in timings.items()}
            each = (f"{name} {speeds[name]:.1f} (±{x.spread:.0%})" for name, x in timings.items())
            ratio = speeds[ENGINES[host]] / speeds["rollout"]
            print(f"batch {batch:2}: {', '.join(each)}; ratio {ratio:.2f}")
        timings = interleave(updates(host, engine, loaded), seconds)
        print(", ".join(f"{name} {1e3 * x.median_s:.0f} ms" for name, x in timings.items()))


if __name__ == "__main__":
    typer.run(main)
