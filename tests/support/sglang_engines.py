"""Tiny SGLang engines, on loopback."""

import contextlib
import functools
import multiprocessing
import os
import traceback
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

import attnpin

needs_sglang = pytest.mark.skipif(find_spec("sglang") is None, reason="run `make test-sglang`")
# Nothing leaves this machine: SGLang would ask a public server for a route.
VARIABLES = {
    "ATTNPIN_SGLANG": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_EXTERNAL_MODEL_PACKAGE": "attnpin_sglang",
    "SGLANG_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}
SMALL = {
    "context_length": 64,
    "max_running_requests": 4,
    "chunked_prefill_size": 16,  # so that prompts are read in chunks
    "max_total_tokens": 256,
    "max_mamba_cache_size": 24,
    "skip_tokenizer_init": True,
}


def forked(test):
    """Run the test in a copy of a process that has imported SGLang, but not loaded its plug-ins.

    An engine changes its process, and ends all of its children. Its own are forked too, which
    saves most of the time; the tests of commands and servers start them as users do.
    """

    @functools.wraps(test)
    def run(**arguments):
        os.environ.update(VARIABLES)
        torch.set_num_threads(1)
        import sglang.srt.entrypoints.engine
        import sglang.srt.managers.tp_worker  # noqa: F401

        context = multiprocessing.get_context("fork")
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_run, args=(test, arguments, writer))
        child.start()
        child.join()
        failure = reader.recv() if reader.poll() else f"the process ended with {child.exitcode}"
        if failure:
            pytest.fail(failure, pytrace=False)

    return needs_sglang(run)


def _run(test, arguments, writer):
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    try:
        test(**arguments)
        writer.send(None)
    except BaseException:
        writer.send(traceback.format_exc()[-8000:])


@contextlib.contextmanager
def engine(folder, **changes):
    from sglang import Engine

    with Engine(model_path=str(folder), **SMALL | changes) as started:
        yield started


class Drawn(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    temperature: float
    logprobs: list[float]  # the prompt's if they were asked for, and then the tokens'
    cached: int

    @staticmethod
    def of(prompt, temperature, output):
        info = output["meta_info"]
        found = info["input_token_logprobs"][1:] + info["output_token_logprobs"]
        values = [logprob for logprob, *_ in found]
        return Drawn(prompt, output["output_ids"], temperature, values, info["cached_tokens"])

    def scored(self, model, **scoring):
        ids, start = torch.tensor([self.prompt + self.tokens]), len(self.prompt)
        drawn = torch.arange(ids.shape[1])[None] >= start
        settings = {"temperature": self.temperature or 1.0, "completion_mask": drawn, **scoring}
        found = attnpin.score(model, ids, **settings)[0, start:].tolist()
        if len(self.logprobs) > len(self.tokens):
            found[:0] = attnpin.score(model, ids[:, :start], **scoring)[0, 1:].tolist()
        return found


def params(**changes):
    return {"max_new_tokens": 5, "ignore_eos": True} | changes


def is_exact(started, model, **scoring):
    prompt = list(range(3, 14))
    output = started.generate(None, params(temperature=0.8), prompt, return_logprob=True)
    drawn = Drawn.of(prompt, 0.8, output)
    assert len(drawn.logprobs) == 5
    return drawn.logprobs == drawn.scored(model, **scoring)
