"""verl's settings that are known to keep the bits. Any other is refused before Ray starts."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from attnpin.engine.setup import shortened
from attnpin.records.errors import InvarianceError

SAMPLE = "attnpin_sample"  # a sampling parameter: the step, and which of the prompt's samples

_ROLLOUT = "actor_rollout_ref.rollout."
_DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "16": "float16",
    "32": "float32",
}
_COLDEST = 0.01  # vLLM raises any lower temperature to this

# Patterns are matched against the ends of dotted names. The other sections only choose the data,
# rewards, advantages and logs.
_CHECKED = r"(actor_rollout_ref|critic|distillation|skip|attnpin)\..*"

_UNTESTED = "has not been shown to keep the bits"
# The values that are safe, the best first, and why any other is refused.
_Limits = dict[str, tuple[tuple[Any, ...], str]]
_LIMITS: _Limits = {
    r"(actor|ref|critic)\.strategy": (("fsdp2",), "is not FSDP2, the only trainer that we pin"),
    r"rollout\.name": (("vllm",), "is not vLLM, the only sampler that we pin"),
    r"trainer\.use_v1": ((True,), "runs the legacy trainer"),
    r"v1\.trainer_mode": (("sync", "colocate_async"), "sends weights without our proof"),
    r"hybrid_engine": ((True,), "sends weights without our proof"),
    r"checkpoint_engine\.backend": (("naive",), "sends weights without our proof"),
    r"rollout\.calculate_log_probs": ((True,), "leaves nothing to check the trainer against"),
    r"rollout\.logprobs_mode": (("processed_logprobs", "raw_logprobs"), "gives no logprobs"),
    r"rollout\.repetition_penalty": ((1.0,), "edits logits as the trainer doesn't"),
    r"rollout\.full_determinism": ((False,), "uses vLLM's kernels; see attnpin.reproducible"),
    r"rollout\.mode": (("async",), _UNTESTED),
    r"rollout\.load_format": (("dummy", "auto", "hf", "safetensors"), "bypasses transformers"),
    r"rollout\.(data|pipeline_model)_parallel_size": ((1,), _UNTESTED),
    r"rollout\.expert_parallel_size": ((1,), "sums experts across ranks"),
    r"rollout\.quantization": ((None,), "rounds weights that the trainer doesn't"),
    r"rollout\.disaggregation\.enabled": ((False,), "takes keys from another engine"),
    r"enable_rollout_routing_replay": ((False,), "is needless, since both sides route alike"),
    r"moe_load_balance_metrics_interval": ((0,), "needs routing replay"),
    r"qat\.enable": ((False,), "quantises weights"),
    r"mtp\.enable": ((False,), "(multi-token prediction) reports logprobs by other code"),
    r"lora\.merge": ((False,), "changes the bits; adapters are sent unmerged"),
    r"lora\.rank": ((0,), "is Megatron's, and FSDP2 reads model.lora_rank"),
    r"use_liger|tiled_mlp\.enabled|use_prefix_grouper": ((False,), "replaces the model's code"),
    r"enable_activation_offload": ((False,), _UNTESTED),
    r"distillation\.enabled": ((False,), _UNTESTED),
    r"skip\.\w+\.enable": ((False,), "replays samples that other weights drew"),
    r"attnpin\.on_mismatch": (("raise", "warn", "log"), "is not a choice"),
    r"attnpin\.reproducible": ((False, True), "is not a choice"),
}

_BY_BATCH = "weighs a token by its micro-batch, which attnpin.reproducible can't cover"
_BY_TIME = "chooses samples as they arrive, which attnpin.reproducible can't cover"
_REPRODUCIBLE: _Limits = {
    r"v1\.trainer_mode": (("sync",), _BY_TIME),
    r"filter_groups\.enable|sync_refill_failed_groups": ((False,), _BY_TIME),
    r"custom_sampler\.path|data\.gen_batch_size": ((None,), _BY_TIME),
    r"(actor|critic)\.shuffle": ((False,), "shuffles within each rank, and isn't reproducible"),
    r"actor\.policy_loss\.loss_mode": (("vanilla", "gpg", "cispo"), _BY_BATCH),
    r"(actor|critic)\.loss_agg_mode": (
        ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean"),
        _BY_BATCH,
    ),
    r"param_dtype": (("bf16", "bfloat16", "fp32", "float32"), "scales gradients out of range"),
    r"reward\.reward_model\.enable|use_pf_ppo": ((False,), "isn't reproducible"),
    r"agent_loop_manager_class": ((None,), "would displace the one that seeds samples"),
}

# Any value of these is safe, or is checked below.
_FREE = (
    r"_target_|nccl_timeout|(profiler|optim|checkpoint|policy_loss)\..*",
    # The options of what a limit keeps switched off.
    r"(qat|mtp|lora|tiled_mlp|turbo_config|disaggregation|distillation|skip)\..*",
    # Batches and losses.
    r"rollout_n|(ppo|log_prob|forward)_\w+|use_dynamic_bsz|shuffle|data_loader_seed|critic\.enable",
    r"clip\w+|tau_(pos|neg)|loss_\w+|entropy_\w+|calculate_\w+|use_kl_loss|kl_loss_\w+|grad_clip",
    # The model. Padding is always removed, and the head always runs a chunk at a time.
    r"model\.((hf_config_|tokenizer_|lora_adapter_)?path|use_shm|trust_remote_code|external_lib)",
    r"model\.(custom_chat_template|override_config(\..*)?|enable_gradient_checkpointing)",
    r"model\.(lora_(rank|alpha)|(target|exclude)_modules|target_parameters)|freeze_vision_tower",
    r"use_remove_padding|pad_to_length\w*|use_fused_kernels|fused_kernel_options\..*",
    # Sharding.
    r"ulysses_sequence_parallel_size|use_torch_compile",
    r"fsdp(_config)?\.((param|optimizer)_offload|offload_policy|reshard_after_forward|fsdp_size)",
    r"fsdp(_config)?\.(forward_(only|prefetch)|use_orig_params|use_no_sync_\w+|seed|full_determinism)",
    r"fsdp(_config)?\.(strategy|(model_)?dtype|(wrap_policy|mixed_precision)\.\w+)",
    # The sampler.
    r"rollout\.(n|seed|temperature|top_[kp]|do_sample|ignore_eos|dtype|(prompt|response)_length)",
    r"rollout\.(nnodes|n_gpus_per_node|tensor_model_parallel_size|over_sample_rate)",
    r"rollout\.(free_cache_engine|enable_sleep_mode|multi_stage_wake_up|layered_summon)",
    r"rollout\.(skip_tokenizer_init|quantization_config_file|router_config_path)",
    r"rollout\.(val_kwargs|multi_turn|agent|trace|prometheus|server|custom|checkpoint_engine)\..*",
    r"engine_kwargs\.(sglang|trtllm)\..*",
    r"(rollout|vllm)\.(gpu_memory_utilization|enforce_eager|max_num_\w+|max_model_len)",
    r"(rollout|vllm)\.(enable_(chunked_prefill|prefix_caching)|scheduling_policy|disable_log_stats)",
    r"(rollout|vllm)\.((max_)?cudagraph_capture_sizes?|kv_cache_memory_bytes|block_size)",
    r"vllm\.(compilation_config(\..*)?|async_scheduling|disable_custom_all_reduce)",
    r"vllm\.additional_config\.attnpin\.lock",
)


class Options(NamedTuple):
    """Our own, given as `+attnpin.NAME=VALUE`."""

    on_mismatch: Any = "raise"
    reproducible: bool = False


def check(config: dict[str, Any]) -> None:
    """`config` is verl's whole config, resolved."""
    given = dict(_flat(config))
    if not _has_critic(given):
        given = {name: x for name, x in given.items() if not name.startswith("critic.")}
    # Another trainer's or sampler's settings are unknown by the hundred, so these come first.
    own = {k: x for k, x in given.items() if re.fullmatch(rf"{_CHECKED}|trainer\..*", k)}
    objections = list(_beyond(_LIMITS, own)) or [*_unknown(given), *_inconsistent(given)]
    if given.get("attnpin.reproducible"):
        objections += _beyond(_REPRODUCIBLE, given)
        if given["data.shuffle"] and given["data.seed"] is None:
            objections.append("data.seed=None isn't reproducible; set it to an integer")
    if objections:
        start = "ATTNPIN_VERL is on, but this run's logprobs could not be exact:"
        lines = shortened([f"  {line}" for line in objections])
        raise InvarianceError("\n".join([start, *lines, "Change these, or unset ATTNPIN_VERL."]))


def _flat(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _ends_with(pattern: str, name: str) -> bool:
    return re.search(rf"(^|\.)({pattern})$", name) is not None


def _has_critic(given: dict[str, Any]) -> bool:
    chosen = given["critic.enable"]
    return given["algorithm.adv_estimator"] == "gae" if chosen is None else chosen


def _beyond(limits: _Limits, given: dict[str, Any]) -> Iterator[str]:
    for pattern, (safe, why) in limits.items():
        for name, value in given.items():
            if _ends_with(pattern, name) and value not in safe:
                yield f"{name}={value} {why}; set it to {' or '.join(map(_as_typed, safe))}"


def _as_typed(value: Any) -> str:
    return "null" if value is None else str(value)


def _unknown(given: dict[str, Any]) -> Iterator[str]:
    known = "|".join([*_LIMITS, *_FREE])
    for name, value in given.items():
        if value is not None and re.fullmatch(_CHECKED, name) and not _ends_with(known, name):
            yield f"{name} is not known to keep the bits; leave it out"


def _inconsistent(given: dict[str, Any]) -> Iterator[str]:
    cast = "actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype"
    trained, sampled = str(given.get(cast, "bf16")), given[f"{_ROLLOUT}dtype"]
    if (trained := _DTYPES.get(trained, trained)) != sampled:
        yield (
            f"{_ROLLOUT}dtype={sampled}, but the actor computes in {trained}; set it to {trained}, "
            f"or set +{cast}"
        )
    temperature, mode = given[f"{_ROLLOUT}temperature"], f"{_ROLLOUT}logprobs_mode"
    if temperature < _COLDEST:
        yield f"{_ROLLOUT}temperature={temperature} is too low for vLLM; set at least {_COLDEST}"
    if given[mode] == "raw_logprobs":
        if temperature != 1:
            yield f"{mode}=raw_logprobs ignores the temperature; set it to processed_logprobs"
    elif truncates(given[f"{_ROLLOUT}top_k"], given[f"{_ROLLOUT}top_p"]):
        yield (
            f"{_ROLLOUT}top_k or top_p normalises over tokens that verl doesn't record; set them "
            f"to -1 and 1, or at temperature 1 set {mode}=raw_logprobs"
        )


def truncates(top_k: int, top_p: float) -> bool:
    return top_k > 0 or top_p < 1
