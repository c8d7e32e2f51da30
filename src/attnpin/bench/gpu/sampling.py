"""`rollout` from prompts to logprobs, beside vLLM as it comes and the stock model's `generate`.

Their draws differ, so each is checked by the logprobs that it reports for its own.
"""

import atexit
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import attnpin
from attnpin.bench.gpu.measuring import STRONGEST, Benchmark, Contender, Contest, Normal, Run, gap
from attnpin.bench.gpu.models import COMPILED, EAGER, TOLERANCE, Model
from attnpin.bench.work import OURS
from attnpin.integrations.vllm.starting import DEFAULTS

VLLM = "vLLM"
VLLM_SETTINGS: dict[str, Any] = {"gpu_memory_utilization": 0.4, "max_model_len": 32768}
_ROWS_CHECKED = 4

# The new tokens and their logprobs, both `[B, N]`.
Drawn = tuple[Tensor, Tensor]


@contextmanager
def _rollout(model: Model, ids_BP: Tensor, new_tokens: int) -> Iterator[Run]:
    pinned = model.pinned(ids_BP.device)

    def run() -> Drawn:
        drawn = attnpin.rollout(pinned, ids_BP, max_new_tokens=new_tokens, pad_token_id=0, top_k=0)
        return drawn.input_ids[:, -new_tokens:], drawn.logprobs[:, -new_tokens:]

    yield run


@contextmanager
def _generate(model: Model, ids_BP: Tensor, new_tokens: int, **settings: Any) -> Iterator[Run]:
    stock = model.copy(ids_BP.device)
    settings |= {"do_sample": True, "top_k": 0, "max_new_tokens": new_tokens, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True}

    def run() -> Drawn:
        drawn = stock.generate(ids_BP, attention_mask=torch.ones_like(ids_BP), **settings)
        new_BN = drawn.sequences[:, -new_tokens:]
        return new_BN, _logprobs(torch.stack(drawn.logits, 1), new_BN)

    yield run


@cache
def _engine(model: Model, device: torch.device) -> Any:
    """One for the process, since it takes a minute to start."""
    os.environ.update(DEFAULTS | dict(os.environ))
    from vllm import LLM

    with tempfile.TemporaryDirectory() as folder:
        model.stock(device).save_pretrained(folder)
        llm = LLM(folder, skip_tokenizer_init=True, enable_prefix_caching=False, **VLLM_SETTINGS)
    atexit.register(llm.llm_engine.engine_core.shutdown)
    return llm


@contextmanager
def _vllm(model: Model, ids_BP: Tensor, new_tokens: int) -> Iterator[Run]:
    if ids_BP.is_cuda:
        torch.cuda.empty_cache()  # vLLM takes its share of what the driver has free
    llm = _engine(model, ids_BP.device)
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": row} for row in ids_BP.tolist()]
    settings = SamplingParams(max_tokens=new_tokens, logprobs=0, ignore_eos=True, detokenize=False)

    def run() -> Drawn:
        rows = [each.outputs[0] for each in llm.generate(prompts, settings, use_tqdm=False)]
        steps = [zip(row.token_ids, row.logprobs, strict=True) for row in rows]
        logprobs = [[found[token].logprob for token, found in row] for row in steps]
        return torch.tensor([list(row.token_ids) for row in rows]), torch.tensor(logprobs)

    yield run


def _logprobs(logits_BNV: Tensor, ids_BN: Tensor) -> Tensor:
    return logits_BNV.float().log_softmax(-1).gather(-1, ids_BN[..., None])[..., 0]


@torch.no_grad()
def _gap(model: Model, ids_BP: Tensor, new_tokens: int, drawn: Drawn) -> float:
    if drawn[0].shape != (len(ids_BP), new_tokens):
        raise ValueError(f"it drew {list(drawn[0].shape)} tokens, not {new_tokens} for each prompt")
    new_BN, found_BN = (x[:_ROWS_CHECKED].to(ids_BP.device) for x in drawn)
    ids_BS = torch.cat([ids_BP[:_ROWS_CHECKED], new_BN[:, :-1]], 1)
    logits = model.stock(ids_BP.device)(ids_BS, use_cache=False, logits_to_keep=new_tokens).logits
    return gap(found_BN, _logprobs(logits, new_BN))


def sampling(
    normal: Normal, model: Model, batch: int, prompt: int, new_tokens: int, with_generate: bool
) -> Contest:
    work = model, model.ids(normal, batch, prompt), new_tokens
    contenders: dict[str, Contender] = {OURS: partial(_rollout, *work)}
    if find_spec("vllm"):
        contenders[VLLM] = partial(_vllm, *work)
    if with_generate:
        contenders[EAGER] = partial(_generate, *work)
        # On a GPU, `generate` compiles its step and captures it if the cache is static.
        contenders[COMPILED] = partial(_generate, *work, cache_implementation="static")
    return Contest(contenders, partial(_gap, *work), reserving=(VLLM,))


def benchmarks(model: Model) -> list[Benchmark]:
    """`generate` is slow to run and to compile, so it meets one batch, and meets it last."""

    def row(batch: int, prompt: int, new_tokens: int, target: float = 0.95) -> Benchmark:
        name = f"{model.family}: sampling, {batch} x ({prompt:,} + {new_tokens}) tokens"
        sizes = model, batch, prompt, new_tokens, batch == 32
        return Benchmark(name, {STRONGEST: target}, sampling, sizes, 1, TOLERANCE, profiled=False)

    with_vllm = [row(1, 128, 128), row(256, 128, 128)]
    with_vllm += [row(4, 32000, 512, 0.85)] if model.family == "dense" else []
    return [*(with_vllm if find_spec("vllm") else []), row(32, 128, 64)]
