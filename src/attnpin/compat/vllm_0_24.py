"""What vLLM 0.24, which verl pins, lacks of the later releases that the plug-in is written for.

It has two model runners. The plug-in takes the second, V2, which is the only one that they have.
"""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from attnpin.compat.vllm import replace

_VERSION = "attnpin_version"
# Settings and results of later releases, by class, with the value that means "not in use".
_ABSENT: dict[str, dict[str, Any]] = {
    "vllm.config:VllmConfig": {"watermark_config": None},
    "vllm.config:ModelConfig": {"return_sampling_mask": False, "masked_token_ids": None},
    "vllm.config:ParallelConfig": {"enable_batch_sharded_sampling": False},
    "vllm.outputs:CompletionOutput": {"sampling_mask": None, "weight_versions": None},
    "vllm.v1.worker.gpu.sample.output:SamplerOutput": {"sampling_mask_tensors": None},
}


def adapt_engine() -> None:
    """In every process of an engine."""
    from vllm.config import model
    from vllm.config import vllm as config
    from vllm.platforms import current_platform

    if os.environ.get("VLLM_USE_V2_MODEL_RUNNER", "1") == "0":
        raise RuntimeError(
            "ATTNPIN_VLLM is on, but VLLM_USE_V2_MODEL_RUNNER=0 asks for a model runner that "
            "reports logprobs by other code. Unset one of the two."
        )
    replace(config.VllmConfig, "use_v2_model_runner", True)
    if current_platform.is_cpu():  # where Python stands in for that runner's kernels
        replace(config, "HAS_TRITON", True)
    # It would drop a head_dtype that is asked of anything but a pooling model.
    asked = property(lambda self: model._get_head_dtype(self.hf_config, self.dtype, "generate"))
    replace(model.ModelConfig, "head_dtype", asked)
    os.environ["VLLM_USE_AOT_COMPILE"] = "0"  # later, a model can say so for itself
    for path, absent in _ABSENT.items():
        module, name = path.split(":")
        for key, value in absent.items():
            setattr(getattr(import_module(module), name), key, value)
    _track_versions()


@dataclass
class WeightVersionSpan:
    version: str
    start: int
    end: int


def _track_versions() -> None:
    """A token's version rides with it from the engine core, among the headers kept for tracing."""
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState

    def collect(self: Any, *args: Any) -> Any:
        batches, stamp = stock_collect(self, *args), {_VERSION: getattr(self, _VERSION, "default")}
        for output in (x for batch in batches.values() for x in batch.outputs):
            output.trace_headers = {**(output.trace_headers or {}), **stamp}
        return batches

    def process(self: Any, outputs: list[Any], *args: Any, **named: Any) -> Any:
        for output in outputs:
            if output.new_token_ids and (state := self.request_states.get(output.request_id)):
                spans, version = (
                    vars(state).setdefault(_VERSION, []),
                    output.trace_headers[_VERSION],
                )
                if not spans or spans[-1].version != version:
                    start = spans[-1].end if spans else 0
                    spans.append(WeightVersionSpan(version, start, start))
                spans[-1].end += len(output.new_token_ids)
        return stock_process(self, outputs, *args, **named)

    def complete(self: Any, *args: Any) -> Any:
        completion = stock_complete(self, *args)
        if completion.finished():
            completion.weight_versions = getattr(self, _VERSION, [])
        return completion

    stock_collect = replace(Scheduler, "update_from_output", collect)
    stock_process = replace(OutputProcessor, "process_outputs", process)
    stock_complete = replace(RequestState, "_new_completion_output", complete)
    EngineCore.set_weight_version = lambda self, name: setattr(self.scheduler, _VERSION, name)


def adapt_runner(runner: Any) -> None:
    _skip_layerwise_reload()
    _carry_states(runner)
    _blank_dummy_steps(runner)


def _skip_layerwise_reload() -> None:
    """It would swap each layer's tensors for empty ones. Later, a layer can opt out."""
    package = "vllm.model_executor.model_loader.reload"
    for module in (package, f"{package}.layerwise", "vllm.v1.worker.gpu_model_runner"):
        for name in ("initialize_layerwise_reload", "finalize_layerwise_reload"):
            replace(import_module(module), name, lambda *_: None)


def _carry_states(runner: Any) -> None:
    """Under prefix caching a recurrent state lies in its last token's page, and must follow it."""
    from vllm.v1.kv_cache_interface import MambaSpec

    def prepare(batch: Any) -> Any:
        tables, slots = stock(batch)
        seen_N, layers = batch.num_computed_tokens_np, runner.compilation_config
        for group, pages_NP in zip(runner.kv_cache_config.kv_cache_groups, tables, strict=True):
            if not isinstance(group.kv_cache_spec, MambaSpec):
                continue
            size = group.kv_cache_spec.block_size
            old_N, new_N = (seen_N - 1) // size, (seen_N + batch.num_scheduled_tokens - 1) // size
            if len(rows := np.flatnonzero((seen_N > 0) & (old_N != new_N))):
                sources, targets = pages_NP[rows, old_N[rows]], pages_NP[rows, new_N[rows]]
                for name in group.layer_names:
                    for state in layers.static_forward_context[name].kv_cache:
                        state[targets] = state[sources]
        return tables, slots

    stock = replace(runner, "prepare_attn", prepare)


def _blank_dummy_steps(runner: Any) -> None:
    """They would keep the last step's pages, and overwrite the states in them."""

    def initialize(*args: Any) -> None:
        stock(*args)
        tables = runner.block_tables
        stale = tables.get_dummy_block_tables
        tables.get_dummy_block_tables = lambda count: tuple(x.zero_() for x in stale(count))

    stock = replace(runner, "initialize_kv_cache", initialize)
