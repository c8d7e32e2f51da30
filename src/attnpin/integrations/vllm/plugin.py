"""Put the pinned model in the place of all of vLLM's, in a process that has opted in."""

from functools import cache
from typing import Any

from vllm import ModelRegistry
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.model_executor.model_loader import register_model_loader
from vllm.transformers_utils.config import register_config_parser
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from attnpin.compat import vllm as internals
from attnpin.compat import vllm_serving
from attnpin.integrations.vllm import loading, refusals, requests
from attnpin.integrations.vllm.attention import Backend
from attnpin.integrations.vllm.model import AttnpinForCausalLM, AttnpinHybridForCausalLM
from attnpin.invariance.compilers import EXACT_OPTIONS

_WORKERS = {
    "cpu": "attnpin.integrations.vllm.cpu.worker.CPUWorker",
    "cuda": "attnpin.integrations.vllm.worker.GPUWorker",
}


@cache
def register() -> None:
    internals.adapt_engine()
    # Every checkpoint goes through one of these two, and comes out with our architecture.
    for config_format in ("hf", "mistral"):
        register_config_parser(config_format)(loading.ConfigParser)
    register_model_loader(loading.LOAD_FORMAT)(loading.Loader)
    for model in (AttnpinForCausalLM, AttnpinHybridForCausalLM):
        ModelRegistry.register_model(model.__name__, model)
        internals.before_defaults(model.__name__, _choose_defaults)
    register_backend(AttentionBackendEnum.CUSTOM, f"{Backend.__module__}.{Backend.__name__}")
    internals.before_platform_checks(_configure)
    vllm_serving.before_requests(requests.check)
    vllm_serving.relay_objections(requests.Refused)
    vllm_serving.mark_tokens()


def _choose_defaults(config: Any) -> None:
    refusals.check_settings(config)  # before vLLM objects to some of them in its own words
    compilation = config.compilation_config
    if not refusals.compiles_by_default(config):
        compilation.mode = compilation.mode or CompilationMode.NONE
        mode = compilation.cudagraph_mode  # full graphs need no compiler
        wanted = internals.is_unset(mode) or mode == CUDAGraphMode.FULL_AND_PIECEWISE
        if wanted and compilation.mode == CompilationMode.NONE:
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def _configure(config: Any) -> None:
    """vLLM calls this again whenever it copies a configuration."""
    if config.model_config is None:
        return
    worker = _WORKERS.get(config.device_config.device_type)
    refusals.check_settings(config)
    refusals.check_execution(config, worker)
    config.parallel_config.worker_cls = worker
    loading.take_over(config.load_config)
    if config.compilation_config.mode != CompilationMode.NONE:
        config.compilation_config.inductor_compile_config.update(EXACT_OPTIONS)
