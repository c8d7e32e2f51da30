"""`attnpin parity --sampler vllm`, or `sglang`."""

import os
import time
from typing import Any

from torch import Tensor

import attnpin
from attnpin.cli.compare import table_of
from attnpin.cli.output import PlainConsole, Progress, one_line
from attnpin.integrations import ENGINES
from attnpin.parity.compare_file import Sample
from attnpin.records.policy import Policy


def check(
    host: str,
    model: Any,
    policy: Policy,
    prompts: list[Tensor],
    new_tokens: int,
    batch_size: int,
    progress: Progress,
) -> dict[str, Any]:
    from attnpin.hf.state import backend_of
    from attnpin.parity.compare import measure

    # The pin goes first, so that a refusal comes before any waiting.
    backend = backend_of(attnpin.pin(model, policy))
    os.environ["ATTNPIN_BACKEND"] = backend
    if model.device.type == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    progress(f"starting {ENGINES[host]}")
    # Every token but a prompt's first counts as sampled, so prompt logprobs are checked too.
    sample = _in_vllm if host == "vllm" else _in_sglang
    samples, speed = sample(model, prompts, new_tokens, batch_size, progress)
    progress("rescoring")
    pinned = measure(model, samples)
    stock = measure(attnpin.unpin(model), samples)
    return {
        "backend": backend,
        "prompts": len(prompts),
        "new_tokens": new_tokens,
        "sampled_per_second": speed,
        "stock": {"ok": stock.agreement.exact, **stock.figures()},
        "pinned": {"ok": pinned.agreement.exact, **pinned.figures()},
    }


def _in_vllm(
    model: Any, prompts: list[Tensor], new_tokens: int, batch_size: int, progress: Progress
) -> tuple[list[Sample], float]:
    from attnpin.integrations.vllm.starting import running_engine

    settings = {
        "dtype": model.dtype,
        "max_model_len": max(map(len, prompts)) + new_tokens,
        "max_num_seqs": batch_size,
        "gpu_memory_utilization": 0.4,  # the trainer's copy is there too
    }
    with running_engine(model.name_or_path, **settings) as llm:
        from vllm import SamplingParams

        progress("sampling")
        started = time.perf_counter()
        outputs = llm.generate(
            [{"prompt_token_ids": prompt.tolist()} for prompt in prompts],
            SamplingParams(max_tokens=new_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0),
            use_tqdm=False,
        )
        speed = len(prompts) * new_tokens / (time.perf_counter() - started)
    samples = []
    for output in outputs:
        first, *tokens = output.prompt_token_ids + list(output.outputs[0].token_ids)
        ranked = [*(output.prompt_logprobs or [None])[1:], *output.outputs[0].logprobs]
        logprobs = [found[token].logprob for token, found in zip(tokens, ranked, strict=True)]
        samples.append(Sample([first], tokens, logprobs))
    return samples, speed


def _in_sglang(
    model: Any, prompts: list[Tensor], new_tokens: int, batch_size: int, progress: Progress
) -> tuple[list[Sample], float]:
    from attnpin.integrations.sglang.starting import running_engine

    sizes = batch_size, max(map(len, prompts)) + new_tokens
    dtype = str(model.dtype).removeprefix("torch.")
    with running_engine(model.name_or_path, model.device.type, *sizes, dtype=dtype) as engine:
        progress("sampling")
        started = time.perf_counter()
        outputs = engine.generate(
            input_ids=[prompt.tolist() for prompt in prompts],
            sampling_params={"max_new_tokens": new_tokens, "ignore_eos": True},
            return_logprob=True,
            logprob_start_len=0,
        )
        speed = len(prompts) * new_tokens / (time.perf_counter() - started)
    samples = []
    for info in (output["meta_info"] for output in outputs):
        first, *found = info["input_token_logprobs"] + info["output_token_logprobs"]
        samples.append(Sample([first[1]], [x[1] for x in found], [x[0] for x in found]))
    return samples, speed


def show(report: dict[str, Any]) -> None:
    console, name = PlainConsole(), ENGINES[report["sampler"]]
    console.print(
        f"{one_line(report['model'])}, {report['dtype']} on {report['device']}, "
        f"backend {report['backend']}\n"
        f"{report['prompts']} prompts, {report['new_tokens']} tokens sampled each in {name} at "
        f"{report['sampled_per_second']:.0f} a second, then rescored",
        soft_wrap=True,
    )
    console.print(table_of({f"{side} trainer": report[side] for side in ("stock", "pinned")}))
    console.print(
        f"OK: pinned, every logprob has the same bits in {name} and in training."
        if report["ok"]
        else f"FAILED: {name}'s logprobs differ from the pinned model's."
    )
