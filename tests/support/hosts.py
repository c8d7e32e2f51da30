"""vLLM and SGLang behind one interface, for the tests that both must pass."""

import contextlib
import functools
import json
import os
from importlib import import_module
from importlib.util import find_spec

import pytest
from support import engines, sglang_engines
from support.isolation import isolated
from support.sglang_engines import Drawn, forked


def on_each_host(test):
    """The test gets one of the classes below as its `host`."""
    runners = {Vllm: isolated(test), Sglang: forked(test)}

    @functools.wraps(test)
    def run(**arguments):
        runners[arguments["host"]](**arguments)

    cases = [
        pytest.param(
            host,
            id=host.name,
            marks=pytest.mark.skipif(not find_spec(host.name), reason=f"needs {host.name}"),
        )
        for host in runners
    ]
    return pytest.mark.parametrize("host", cases)(run)


class Host:
    def __init__(self, engine):
        self.engine = engine

    def update(self, model, **keywords):
        package = import_module(f"attnpin.integrations.{self.name}")
        package.update_weights(self.engine, model, **keywords)

    def is_exact(self, model, **scoring):
        batch = self.sample([list(range(3, 14)), [7, 8, 9]], [0.8, 1.0], [5, 5])
        return all(drawn.logprobs == drawn.scored(model, **scoring) for drawn in batch)


class Vllm(Host):
    name = "vllm"

    @classmethod
    @contextlib.contextmanager
    def started(cls, folder, ranks=1, cramped=False, **options):
        settings = {"tensor_parallel_size": ranks, "additional_config": {"attnpin": options}}
        if cramped:
            settings |= {"num_gpu_blocks_override": 12, "max_model_len": 40}
        with engines.engine(folder, disable_log_stats=False, **settings) as llm:
            yield cls(llm)

    def sample(self, prompts, temperatures, counts, whole=()):
        """`whole` lists the prompts whose own logprobs are wanted."""
        settings = [
            engines.params(temperature=t, max_tokens=n, prompt_logprobs=0 if i in whole else None)
            for i, (t, n) in enumerate(zip(temperatures, counts, strict=True))
        ]
        batch = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = engines.generate(self.engine, batch, settings)
        return list(map(self._drawn, prompts, temperatures, outputs))

    def has_preempted(self):
        metrics = {metric.name: metric for metric in self.engine.get_metrics()}
        return metrics["vllm:num_preemptions"].value > 0

    def _drawn(self, prompt, temperature, output):
        tokens = list(output.outputs[0].token_ids)
        ranked = [*(output.prompt_logprobs or [])[1:], *output.outputs[0].logprobs]
        chosen = (prompt + tokens)[-len(ranked) :]
        values = [top[token].logprob for token, top in zip(chosen, ranked, strict=True)]
        return Drawn(prompt, tokens, temperature, values, output.num_cached_tokens)


class Sglang(Host):
    name = "sglang"

    @classmethod
    @contextlib.contextmanager
    def started(cls, folder, ranks=1, cramped=False, **options):
        settings = {"tp_size": ranks, "model_loader_extra_config": json.dumps({"attnpin": options})}
        if cramped:  # by SGLang's own switch, since it would admit only what fits
            import_module("sglang.srt.managers.scheduler").TEST_RETRACT = True
        if ranks > 1:  # or each would want a NUMA node
            os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * ranks)
        with sglang_engines.engine(folder, **settings) as engine:
            yield cls(engine)

    def sample(self, prompts, temperatures, counts, whole=()):
        self.outputs = self.engine.generate(
            input_ids=prompts,
            sampling_params=[
                {"temperature": t, "max_new_tokens": n}
                for t, n in zip(temperatures, counts, strict=True)
            ],
            return_logprob=True,
            logprob_start_len=[0 if i in whole else -1 for i in range(len(prompts))],
        )
        return list(map(Drawn.of, prompts, temperatures, self.outputs))

    def has_preempted(self):
        return any(output["meta_info"]["num_retractions"] for output in self.outputs)
