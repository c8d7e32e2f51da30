"""Tiny vLLM engines, and the comparison of their logprobs with `score`'s."""

import contextlib
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import transformers
from support.hybrids import HYBRIDS, hybrid
from support.models import INVARIANT, VOCABULARY, sequences, tiny
from support.training import tokenizer

import attnpin
from attnpin.compat.vllm import is_0_24
from attnpin.invariance.compilers import INDUCTOR_CAN_BE_EXACT

ON_0_24 = find_spec("vllm") is not None and is_0_24()
after_0_24 = pytest.mark.skipif(ON_0_24, reason="vLLM 0.24 lacks this")
compiling = pytest.mark.skipif(not INDUCTOR_CAN_BE_EXACT, reason="this Inductor is refused")
SMALL = {
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,  # so that prompts are read in chunks
    "block_size": 4,
    "kv_cache_memory_bytes": 2**21,
    "logprobs_mode": "processed_logprobs",
    "skip_tokenizer_init": True,
}


def saved(folder, family="llama", dtype=torch.float32, **changes):
    """A trainer's model, loaded from the checkpoint that this leaves in `folder`."""
    (hybrid if family in HYBRIDS else tiny)(family, dtype, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return loaded(folder, dtype)


def loaded(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def trainers(folder, family="llama", dtype=torch.float32, **changes):
    return attnpin.pin(saved(folder, family, dtype, **changes), INVARIANT)


def train(model):
    """As a step would. Prompts are the same each time, so a stale prefix cache would show."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


@contextlib.contextmanager
def engine(folder, **changes):
    from vllm import LLM

    llm = LLM(str(folder), **SMALL | changes)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


@contextlib.contextmanager
def gpu_engine(folder, capture=True, **changes):
    """With a GPU's start-up and graphs, for a test whose runner is "triton"."""
    from attnpin.integrations.vllm.cpu.platform import Platform

    piecewise = "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    with (
        mock.patch.object(Platform, "support_static_graph_mode", return_value=True),
        mock.patch.object(Platform, "get_static_graph_wrapper_cls", return_value=piecewise),
        engine(folder, worker_extension_cls="support.gpu_worker.Extension", **changes) as llm,
    ):
        llm.collective_rpc("start_as_on_a_gpu", args=(capture,))
        yield llm


def prompts(*lengths):
    return [{"prompt_token_ids": row.tolist()} for row in sequences(*lengths)]


def params(**changes):
    from vllm import SamplingParams

    return SamplingParams(**{"max_tokens": 5, "logprobs": 0, "ignore_eos": True} | changes)


def generate(llm, batch, settings):
    return llm.generate(batch, settings, use_tqdm=False)


def both_logprobs(model, outputs, temperatures=None, **scoring):
    """The engine's logprobs of every prompt and sampled token that has one, and `score`'s."""
    sampled, scored = [], []
    for output, temperature in zip(outputs, temperatures or [1.0] * len(outputs), strict=True):
        prompt = output.prompt_token_ids
        if output.prompt_logprobs:
            sampled += _chosen(prompt[1:], output.prompt_logprobs[1:])
            scored.append(attnpin.score(model, torch.tensor([prompt]), **scoring)[0, 1:])
        for completion in output.outputs:
            ids = torch.tensor([[*prompt, *completion.token_ids]])
            mask = None
            if completion.sampling_mask is not None:
                mask = torch.full((*ids.shape, VOCABULARY), -1)
                for slot, kept in enumerate(completion.sampling_mask.token_ids, len(prompt)):
                    mask[0, slot, : len(kept)] = torch.tensor(kept)
            drawn = torch.arange(ids.shape[1])[None] >= len(prompt)
            settings = {"temperature": temperature or 1.0, "sampling_mask": mask, **scoring}
            found = attnpin.score(model, ids, completion_mask=drawn, **settings)
            sampled += _chosen(completion.token_ids, completion.logprobs)
            scored.append(found[0, len(prompt) :])
    return torch.tensor(sampled), torch.cat(scored).detach()


def _chosen(tokens, logprobs):
    return [found[token].logprob for token, found in zip(tokens, logprobs, strict=True)]


def is_exact(llm, model, **scoring):
    outputs = generate(llm, prompts(11, 6), params(temperature=0.8))
    return torch.equal(*both_logprobs(model, outputs, [0.8, 0.8], **scoring))
