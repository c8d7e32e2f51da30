"""The settings of an engine or a request under which logprobs could not equal `score`'s."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode

from attnpin.integrations.vllm.loading import ARCHITECTURES, LOAD_FORMATS
from attnpin.integrations.vllm.options import Options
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
# A request's settings, with the value at which each does nothing.
_EDITS = {
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": None,
    "thinking_token_budget": None,
}
_TRUNCATIONS = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "min_tokens": 0,
    "bad_words": None,
    "allowed_token_ids": None,
}


def check_settings(config: Any) -> None:
    _refuse(_unsafe_settings(config))
    Options.of(config)


def check_execution(config: Any, worker: str | None) -> None:
    _refuse([*_worker_objections(config, worker), *_compiler_objections(config)])


def needs_eager(config: Any) -> str | None:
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
    if (cause := needs_eager(config)) and not (
        eager and compilation.cudagraph_mode == CUDAGraphMode.NONE
    ):
        yield f"compilation_config asks for compiling or CUDA graphs, but {cause} runs eagerly"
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


def check_request(model_config: Any, params: Any) -> None:
    """Sampling is free. Only logprobs that `score` could not reproduce are refused."""
    mode = model_config.logprobs_mode
    wanted = params.logprobs is not None or params.logprob_token_ids
    if not wanted or not mode.endswith("logprobs"):
        return
    # These two rule tokens out before even the raw logprobs are taken.
    cuts = ["structured_outputs"] if params.structured_outputs is not None else []
    cuts += ["masked_token_ids"] if model_config.masked_token_ids else []
    if mode == "processed_logprobs":
        if edits := _in_use(params, _EDITS):
            raise ValueError(
                f"This request has {', '.join(edits)}, which attnpin.score can't apply, and the "
                "engine's processed_logprobs would include it. Leave it out, ask for no logprobs, "
                "or start the engine with logprobs_mode='raw_logprobs'."
            )
        whole = not 0 < params.top_k < model_config.get_vocab_size()
        cuts += [name for name in _in_use(params, _TRUNCATIONS) if not (name == "top_k" and whole)]
    if cuts and not model_config.return_sampling_mask:
        raise ValueError(
            f"This request has {', '.join(cuts)}, so its logprobs are normalised over a part of "
            "the vocabulary, which attnpin.score must be told. Start the engine with "
            "return_sampling_mask=True and logprobs_mode='processed_logprobs', or ask for no "
            "logprobs."
        )


def _in_use(params: Any, neutral: dict[str, Any]) -> list[str]:
    return [name for name, idle in neutral.items() if getattr(params, name) not in (idle, [], {})]
