"""The names in vLLM that it doesn't offer to plug-ins, and every patch that is made to it.

Its base classes for models, loaders, attention backends, platforms and workers are imported where
they are extended. Importing this module imports nothing of vLLM. `vllm_serving` has the front
end's patches, and `vllm_0_24` what only that release needs.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

from torch import Tensor, nn

# The modules that hold a `compute_token_logprobs(logits_RV, tokens_RK)`, by sampler.
_LOGPROB_MODULES = {
    "vllm.v1.worker.cpu.sampler": ("vllm.v1.worker.cpu.logprob",),
    "vllm.v1.worker.gpu.sample.sampler": (
        "vllm.v1.worker.gpu.sample.logprob",
        "vllm.v1.worker.gpu.sample.prompt_logprob",
    ),
}


@cache
def is_0_24() -> bool:
    return metadata.version("vllm").startswith("0.24.")


def adapt_engine() -> None:
    if is_0_24():
        import_module(f"{__name__}_0_24").adapt_engine()


def adapt_runner(runner: Any) -> None:
    if is_0_24():
        import_module(f"{__name__}_0_24").adapt_runner(runner)


def compiled(model: Any, **options: Any) -> Any:
    """Ahead-of-time compiling would skip the trace, in which the pin checks every operator."""
    from vllm.compilation.decorators import support_torch_compile

    no_aot = {} if is_0_24() else {"use_aot_compile": False}
    return support_torch_compile(**options, **no_aot)(model)


def cached_sizes(key_size: int, value_size: int) -> tuple[int, int]:
    """0.24 tells a backend only one of them, when it asks for a cache's shape."""
    return (max(key_size, value_size),) * 2 if is_0_24() else (key_size, value_size)


def has_sampling_masks() -> bool:
    return not is_0_24()


def replace(owner: Any, name: str, new: Any) -> Any:
    """Returns what was there. Fails if nothing was, since the patch would then do nothing."""
    old = getattr(owner, name)
    setattr(owner, name, new)
    return old


def is_unset(setting: Any) -> bool:
    """0.36 has a mark of its own for that."""
    return setting is None or type(setting).__name__ == "_RuntimeDefault"


def before_defaults(architecture: str, configure: Callable[[Any], None]) -> None:
    """Have `configure` see an engine's configuration before vLLM fills in what was left unset."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    class Hook(VerifyAndUpdateConfig):
        verify_and_update_config = staticmethod(configure)

    MODELS_CONFIG_MAP[architecture] = Hook


def before_platform_checks(configure: Callable[[Any], None]) -> None:
    """The one call that every engine's configuration passes through, on any device."""
    from vllm.platforms import current_platform

    def check(config: Any) -> None:
        configure(config)
        stock(config)

    stock = replace(current_platform, "check_and_update_config", check)


def replace_logprob_kernel(sampler: Any, kernel: Callable[[Tensor, Tensor], Tensor]) -> None:
    """For sampled and prompt logprobs alike."""
    # In 0.24, prompt logprobs go through the first module too.
    for name in _LOGPROB_MODULES[type(sampler).__module__][: 1 if is_0_24() else None]:
        replace(import_module(name), "compute_token_logprobs", kernel)


def watch_processed_logits(sampler: Any, watch: Callable[[Tensor], None]) -> None:
    """They are the logits that a token is drawn from: -inf for each one that was ruled out."""

    def sample(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        tokens_R, processed_RV = stock(*args, **kwargs)
        watch(processed_RV)
        return tokens_R, processed_RV

    stock = replace(sampler, "sample", sample)


def temperatures(sampler: Any, batch: Any) -> Tensor:
    """One for each row of logits, on their device. 0 is greedy."""
    held = sampler.sampling_states.temperature
    return (held if isinstance(held, Tensor) else held.gpu)[batch.expanded_idx_mapping]


def keep_tensors_in_place(model: nn.Module) -> None:
    """vLLM's reload would swap each layer's tensors for empty ones, and lose a plain copy."""
    for module in model.modules():
        vars(module)["_skip_layerwise_reload"] = True


def stop_compiled_code(runner: Any, compiled: nn.Module) -> bool:
    """And drop any CUDA graphs. Returns whether there was compiled code."""
    if (graphs := getattr(runner, "cudagraph_manager", None)) is not None:
        if is_0_24():
            graphs.graphs.clear()
            replace(graphs, "_graphs_captured", False)
        else:
            graphs.release_graphs()
    return not replace(compiled, "do_not_compile", True)


def capture_decoding(runner: Any) -> None:
    """If the engine had full graphs, capture them again. The piecewise kind needs compiled code."""
    from vllm.config import CUDAGraphMode

    old = getattr(runner, "cudagraph_manager", None)
    if old is not None and old.needs_capture() and old.cudagraph_mode.has_full_cudagraphs():
        mode = CUDAGraphMode.FULL_DECODE_ONLY
        last = old.decode_query_len if is_0_24() else old.decode_max_reqs
        runner.cudagraph_manager = type(old)(old.vllm_config, old.device, mode, last)
        runner.capture_model()


def shares_process(llm: Any) -> bool:
    """Whether an `LLM`'s only worker is in this process, so that a call can pass it tensors."""
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    return isinstance(getattr(llm.llm_engine, "model_executor", None), UniProcExecutor)


def supply_cpu_operators(operators: ModuleType, interpreted: bool) -> None:
    """Stand in for the compiled code that vLLM's CPU worker and its runner call."""
    import torch
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    def truncate(logits_RV: Tensor, k_R: Tensor | None, p_R: Tensor | None, **_: Any) -> Tensor:
        return apply_top_k_top_p_pytorch(logits_RV, k_R, p_R)

    if is_0_24():
        import_module(f"{__name__}_0_24_cpu").supply(operators, truncate, interpreted)
    else:
        from vllm import _cpu_ops
        from vllm.v1.worker.cpu import logprob

        for name in operators.__all__:
            replace(_cpu_ops, f"{name}_cpu", getattr(operators, name))
        replace(logprob, "_compute_token_ranks", operators.token_ranks)
        for name in _LOGPROB_MODULES:  # vLLM's Triton kernel for this fails in the interpreter
            replace(import_module(name), "apply_top_k_top_p", truncate)
    replace(FixFunctionalizationPass, "__call__", lambda *_: None)  # it looks for CUDA operators
    if not hasattr(torch.ops._C, "init_cpu_memory_env"):  # it binds memory to a NUMA node
        torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
        torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)
