"""vLLM with the plug-in, beside `rollout`: python -m attnpin.bench.engine MODEL"""

import json
from functools import partial
from typing import Annotated, Any

import torch
import typer
from transformers import AutoModelForCausalLM

import attnpin
from attnpin.bench.timing import interleave
from attnpin.bench.work import Run
from attnpin.engine.proof import trainers_proof
from attnpin.integrations.vllm.clients import client_for, update_weights
from attnpin.integrations.vllm.starting import running_engine

PROMPT_TOKENS, NEW_TOKENS = 16, 32
BATCHES = (1, 16)


def samplers(llm: Any, model: Any, batch: int) -> dict[str, Run]:
    """Both draw from the whole distribution, report logprobs, and go on past an end of text."""
    from vllm import SamplingParams

    vocabulary = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    ids_BS = torch.randint(1, vocabulary, (batch, PROMPT_TOKENS), generator=generator)
    prompts = [{"prompt_token_ids": row} for row in ids_BS.tolist()]
    settings = SamplingParams(max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)

    def in_vllm() -> int:
        llm.reset_prefix_cache()  # or it would read the prompts only once
        outputs = llm.generate(prompts, settings, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    def in_rollout() -> int:
        drawn = attnpin.rollout(model, ids_BS, max_new_tokens=NEW_TOKENS)
        return int(drawn.completion_mask.sum())

    return {"vLLM": in_vllm, "rollout": in_rollout}


def updates(llm: Any, model: Any) -> dict[str, Run]:
    """A whole update, its proof alone, and a pass of a prompt's length."""
    client, ids_1S = client_for(llm), torch.arange(1, PROMPT_TOKENS + 1, device=model.device)[None]
    return {
        "update": partial(update_weights, llm, model),
        "proof": lambda: client.ask("prove", json.dumps(trainers_proof(model))),
        "pass": torch.no_grad()(partial(model, ids_1S, use_cache=False)),
    }


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: str = "bfloat16",
    seconds: Annotated[float, typer.Option(help="For each batch size.")] = 20,
) -> None:
    device = "cuda" if torch.cuda.device_count() else "cpu"
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    loaded.generation_config = type(loaded.generation_config)(pad_token_id=0)
    attnpin.pin(loaded, attnpin.Policy(invariant=True))
    settings = {"max_model_len": PROMPT_TOKENS + NEW_TOKENS, "gpu_memory_utilization": 0.4}
    with running_engine(model, dtype=dtype, max_num_seqs=max(BATCHES), **settings) as llm:
        print(f"{model}, {dtype} on {device}, {torch.get_num_threads()} threads; tokens a second")
        for batch in BATCHES:
            timings = interleave(samplers(llm, loaded, batch), seconds)
            speeds = {name: batch * NEW_TOKENS / x.median_s for name, x in timings.items()}
            each = (f"{name} {speeds[name]:.1f} (±{x.spread:.0%})" for name, x in timings.items())
            ratio = speeds["vLLM"] / speeds["rollout"]
            print(f"batch {batch:2}: {', '.join(each)}; ratio {ratio:.2f}")
        timings = interleave(updates(llm, loaded), seconds)
        print(", ".join(f"{name} {1e3 * x.median_s:.0f} ms" for name, x in timings.items()))


if __name__ == "__main__":
    typer.run(main)
