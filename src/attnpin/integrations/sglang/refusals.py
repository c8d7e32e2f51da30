"""The settings and requests that are known to keep `score`'s bits. All others are refused."""

import json
from collections.abc import Iterator
from typing import Any

from msgspec import NODEFAULT, structs
from sglang.srt.arg_groups.fields import device, observability, schedule, serving
from sglang.srt.platforms import current_platform

from attnpin.engine.options import Options
from attnpin.records.errors import InvarianceError

# Whole groups that say when tokens run, and how they are logged and sent, but for a few settings.
_GROUPS = (device.Device, observability.Observability, schedule.Schedule, serving.Serving)
_EXCEPTIONS = """forward_hooks kv_canary msprobe_dump_config debug_tensor_dump_output_folder
    prefill_only_disable_kv_cache"""
_OTHERS = """model_path revision download_dir trust_remote_code dtype context_length
    json_model_override_args model_loader_extra_config custom_weight_loader enable_fp32_lm_head
    enable_memory_saver enable_weights_cpu_backup checkpoint_engine_wait_weights_before_ready
    engine_info_bootstrap_port tp_size nnodes node_rank nccl_port dist_init_addr dist_timeout
    disable_custom_all_reduce disable_radix_cache radix_eviction_policy disable_multimodal
    mm_attention_backend grammar_backend sampling_mask_max_tokens enable_custom_logit_processor
    disable_cuda_graph disable_decode_cuda_graph disable_prefill_cuda_graph
    disable_cuda_graph_padding cuda_graph_max_bs_decode cuda_graph_bs_decode"""
_FREE = {field.name for group in _GROUPS for field in structs.fields(group)}
_FREE = _FREE - set(_EXCEPTIONS.split()) | set(_OTHERS.split())
_ALSO_SAFE = {
    "load_format": ("safetensors", "pt", "dummy"),
    "sampling_backend": ("pytorch", "flashinfer"),
    "mamba_radix_cache_strategy": ("no_buffer",),
    "mamba_ssm_dtype": ("float32",),
    "enable_lora": (False,),
}
_CAUSES = {
    "quantization": "rounds weights that the trainer doesn't",
    "kv_cache_dtype": "rounds keys that the trainer doesn't",
    "mamba_ssm_dtype": "rounds states that the trainer doesn't",
    "load_format": "doesn't load through transformers",
    "model_impl": "runs another definition of the model",
    "attention_backend": "is another attention kernel",
    "speculative_algorithm": "reports logprobs by other code",
    "enable_lora": "applies adapters by kernels of its own; send them with update_weights",
    "enable_deterministic_inference": "replaces torch's operators; the pinned model needs none",
    "enable_torch_compile": "fuses operators, which changes their bits",
    "ep_size": "sums experts across ranks",
    "disaggregation_mode": "takes keys from engines that may not be pinned",
}

# What a request may not have: other inputs than tokens, other attention, or other logprobs.
_NEVER = """input_embeds mm_inputs token_type_ids positional_embed_overrides lora_id
    multi_item_delimiter_indices token_indices_to_pool decision_layout"""
# What changes the distribution in ways that `score` can't, and the value at which it doesn't.
_EDITS = {
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    **dict.fromkeys(["logit_bias", "json_schema", "regex", "ebnf", "structural_tag"]),
}


def options_of(given: str | dict[str, Any]) -> Options:
    extras = json.loads(given) if isinstance(given, str) else given
    return Options.read(extras, "model_loader_extra_config")


def check_settings(settings: Any) -> None:
    if lines := "".join(f"  {objection}\n" for objection in _unsafe_settings(settings)):
        raise InvarianceError(
            "ATTNPIN_SGLANG is on, but this engine's logprobs could not equal a trainer's:\n"
            f"{lines}Leave these out, or unset ATTNPIN_SGLANG."
        )
    options_of(settings.model_loader_extra_config)


def _unsafe_settings(settings: Any) -> Iterator[str]:
    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        yield "attnpin needs an NVIDIA GPU, or SGLANG_USE_CPU_ENGINE=1 before SGLang is imported"
    for field in structs.fields(settings):
        name, value = field.name, getattr(settings, field.name)
        default = field.default if field.default_factory is NODEFAULT else field.default_factory()
        if name not in _FREE and value not in (default, *_ALSO_SAFE.get(name, ())):
            shown = f"={value!r}" if isinstance(value, (str, int)) and "key" not in name else ""
            yield f"{name}{shown} {_CAUSES.get(name, 'has not been shown to keep the bits')}"


def objection_to(request: Any) -> str | None:
    """Sampling is free. Only logprobs that `score` could not reproduce are refused."""
    params = request.sampling_params
    found = [name for name in _NEVER.split() if getattr(request, name) is not None]
    found += ["bidir_prefix_len"] * (request.bidir_prefix_len >= 0)
    found += ["beam_width"] * ((params.beam_width or 1) > 1)
    found += ["sampling_logprobs_mode"] * (request.sampling_logprobs_mode != "selected")
    if found:
        return f"This request has {', '.join(found)}, which ATTNPIN_SGLANG doesn't serve."
    edits = [name for name, idle in _EDITS.items() if getattr(params, name) not in (idle, {})]
    edits += ["custom_logit_processor"] * bool(request.custom_logit_processor)
    if edits and (request.return_logprob or request.return_sampling_mask):
        return (
            f"This request has {', '.join(edits)}, which attnpin.score can't apply, and SGLang's "
            "logprobs would include it. Leave it out, or ask for no logprobs."
        )
    return None
