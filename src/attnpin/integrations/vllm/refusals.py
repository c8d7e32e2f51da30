"""The settings of an engine under which logprobs could not equal `score`'s."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from vllm.config import CompilationMode

from attnpin.engine.options import Options
from attnpin.integrations.vllm.loading import ARCHITECTURES, LOAD_FORMATS
from attnpin.invariance.compilers import EXACT_OPTIONS, INDUCTOR_CAN_BE_EXACT
from attnpin.records.errors import InvarianceError

_UNTESTED = "has not been shown to keep the bits"
# Each setting, the values that are known to be safe, and why any other is refused.
_SAFE: dict[str, tuple[tuple[Any, ...], str]] = {
    "model_config.quantization": ((None,), "rounds weights that the trainer doesn't"),
    "model_config.quantization_config": ((None,), "rounds weights that the trainer doesn't"),
    "model_config.model_impl": (("auto", "vllm"), "runs another definition of the model"),
    "model_config.architecture": (ARCHITECTURES, "runs another definition of the model"),
    "model_config.runner_type": (("generate",), "is not sampling"),
    "model_config.disable_sliding_window": ((False,), "changes the model"),
    "model_config.enable_prompt_embeds": ((False,), "takes inputs other than tokens"),
    "model_config.logits_processors": ((None, []), "edits logits in ways that score can't"),
    "cache_config.cache_dtype": (("auto",), "rounds keys that the trainer doesn't"),
    "cache_config.mamba_cache_dtype": (("auto",), "rounds states that the trainer doesn't"),
    "cache_config.mamba_ssm_cache_dtype": (("auto", "float32"), "rounds states likewise"),
    "cache_config.kv_sharing_fast_prefill": ((False,), "skips layers"),
    "load_config.load_format": (LOAD_FORMATS, "doesn't load through transformers"),
    "attention_config.backend": ((None,), "is another attention kernel"),
    "speculative_config": ((None,), "(speculative decoding) reports logprobs by other code"),
    "lora_config": (
        (None,),
        "(enable_lora) applies adapters by kernels of its own; send them with "
        "attnpin.integrations.vllm.update_weights",
    ),
    "watermark_config": ((None,), "edits logits in ways that score can't"),
    "kv_transfer_config": ((None,), "takes keys from engines that may not be pinned"),
    "parallel_config.pipeline_parallel_size": ((1,), _UNTESTED),
    "parallel_config.decode_context_parallel_size": ((1,), "merges partial softmaxes"),
    "parallel_config.prefill_context_parallel_size": ((1,), _UNTESTED),
    "parallel_config.enable_expert_parallel": ((False,), "sums experts across ranks"),
    "parallel_config.enable_batch_sharded_sampling": ((None, False), _UNTESTED),
    "parallel_config.use_ubatching": ((False,), _UNTESTED),
}


def check_settings(config: Any) -> None:
    _refuse(_unsafe_settings(config))
    Options.read(config.additional_config, "additional_config")


def check_execution(config: Any, worker: str | None) -> None:
    _refuse([*_worker_objections(config, worker), *_compiler_objections(config)])


def compiles_by_default(config: Any) -> bool:
    return INDUCTOR_CAN_BE_EXACT and not _needs_no_compiler(config)


def _needs_no_compiler(config: Any) -> str | None:
    if config.model_config.is_hybrid:
        return "a model with recurrent layers"
    return "tensor parallelism" if config.parallel_config.tensor_parallel_size > 1 else None


def _refuse(objections: Iterable[str]) -> None:
    if lines := "".join(f"  {objection}\n" for objection in objections):
        raise InvarianceError(
            f"ATTNPIN_VLLM is on, but this engine's logprobs could not equal a trainer's:\n{lines}"
            "Leave these out, or unset ATTNPIN_VLLM."
        )


def _unsafe_settings(config: Any) -> Iterator[str]:
    for path, (safe, why) in _SAFE.items():
        if (value := attrgetter(path)(config)) not in safe:
            shown = f"={value!r}" if isinstance(value, (str, int)) else ""
            yield f"{path.rpartition('.')[2]}{shown} {why}"


def _worker_objections(config: Any, worker: str | None) -> Iterator[str]:
    device = config.device_config.device_type
    if worker is None:
        yield f"attnpin has no kernels for {device}"
    elif config.parallel_config.worker_cls not in ("auto", worker):
        yield "worker_cls would displace attnpin's worker; worker_extension_cls is free"
    elif device == "cpu" and not _is_our_cpu_platform():
        yield "VLLM_TARGET_DEVICE=cpu or VLLM_PLUGINS has kept attnpin's CPU platform out"


def _is_our_cpu_platform() -> bool:
    from vllm.platforms import current_platform

    return type(current_platform).__module__.startswith("attnpin.")


def _compiler_objections(config: Any) -> Iterator[str]:
    compilation = config.compilation_config
    eager = compilation.mode == CompilationMode.NONE
    if (cause := _needs_no_compiler(config)) and not eager:
        yield f"compilation_config asks for compiling, but {cause} runs eagerly, with full graphs"
    if eager:
        return
    if compilation.mode != CompilationMode.VLLM_COMPILE:
        yield f"compilation mode {CompilationMode(compilation.mode).name} {_UNTESTED}; use 0 or 3"
    if compilation.backend not in ("inductor", "eager"):
        yield f"compilation backend {compilation.backend!r} {_UNTESTED}"
    if compilation.backend == "inductor" and not INDUCTOR_CAN_BE_EXACT:
        yield f"Inductor in torch {torch.__version__} drops roundings; pass enforce_eager=True"
    for name, needed in EXACT_OPTIONS.items():
        if (given := compilation.inductor_compile_config.get(name, needed)) != needed:
            yield f"inductor_compile_config sets {name} to {given!r}, which changes bits"
