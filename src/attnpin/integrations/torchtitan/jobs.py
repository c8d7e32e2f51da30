"""A `Trainer`'s config and `ModelSpec` for the invariant model, and the settings that it takes."""

import copy
from dataclasses import replace
from typing import Any

from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.config.override import derive
from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC
from torchtitan.distributed.fsdp import apply_fsdp_to_decoder
from transformers import AutoConfig

from attnpin.dispatch.environment import as_policy
from attnpin.integrations.torchtitan.architectures import FAMILIES, family_of, settings_of
from attnpin.integrations.torchtitan.model import InvariantDecoder
from attnpin.integrations.torchtitan.parallel import split
from attnpin.records.errors import InvarianceError
from attnpin.records.policy import Policy


def invariant_config(config: Any, policy: Policy | str | list[str] | None = None) -> Any:
    """A copy of a `Trainer.Config` with `invariant_spec`'s model, and the settings that it needs.

    Those are the "partial_dtensor" backend, no load balancer for "cp", and no CUDA graphs.
    """
    config = copy.deepcopy(config)
    config.model_spec = invariant_spec(config.model_spec, policy)
    config.parallelism.spmd_backend = "partial_dtensor"
    config.parallelism.context_parallel_load_balancer = None
    config.training.disable_cuda_graphs = True
    return config


def invariant_spec(spec: Any, policy: Policy | str | list[str] | None = None) -> Any:
    """A copy of a `ModelSpec` whose model has the pinned transformers model's logits, on any mesh.

    Whatever would break that raises `InvarianceError` as the model is built or parallelized.

    Args:
        spec: one of torchtitan's Llama 3 or Qwen3 flavors, with or without experts.
        policy: what to pin the model to. It is made invariant.
    """
    chosen = as_policy(policy)
    if chosen.invariant is False:
        raise ValueError("policy has invariant=False. Leave that out, or use pinned_spec.")
    family = _family(spec.model)
    if spec.parallelize_fn not in (FAMILIES[family].parallelize, _parallelize):
        raise InvarianceError(
            f"parallelize_fn is {spec.parallelize_fn!r}, which ours would replace. Pass the spec "
            "that model_registry gives, and wrap the parallelize_fn of the one that this returns."
        )
    own = {"family": family, "policy": replace(chosen, invariant=True)}
    model = derive(copy.deepcopy(spec.model), InvariantDecoder.Config, **own)
    return replace(spec, model=model, parallelize_fn=_parallelize)


def transformers_config(spec: Any) -> Any:
    """The config of the transformers model that `invariant_spec(spec)` equals, for a sampler."""
    return AutoConfig.for_model(**settings_of(spec.model, _family(spec.model)))


def _family(config: Any) -> str:
    return config.family if isinstance(config, InvariantDecoder.Config) else family_of(config)


def _parallelize(
    model: Any,
    *,
    parallel_dims: Any,
    training: Any,
    parallelism: Any,
    compile_config: Any,
    ac_config: Any,
    dump_folder: str,
) -> Any:
    dims = parallel_dims
    _check_settings(dims, training, parallelism, compile_config, ac_config)
    settings = settings_of(model.config, model.config.family)
    _check_degrees(dims, settings)
    split(model, dims, parallelism.enable_sequence_parallel)
    if ac_config is not None:
        ac_config.build(dump_folder=dump_folder).apply(model)
    copies = ["dp_replicate"] if dims.dp_replicate_enabled else []
    ep = dims.ep if "num_experts" in settings else 1
    apply_fsdp_to_decoder(
        model,
        dims.get_mesh([*copies, "fsdp"]),
        param_dtype=TORCH_DTYPE_MAP[training.mixed_precision_param],
        reduce_dtype=TORCH_DTYPE_MAP[training.mixed_precision_reduce],
        pp_enabled=dims.pp_enabled,
        cpu_offload=training.enable_cpu_offload,
        reshard_after_forward_policy=parallelism.fsdp_reshard_after_forward,
        ep_degree=ep,
        edp_mesh=dims.get_mesh([*copies, "efsdp"]) if ep > 1 else None,
        enable_symm_mem=parallelism.enable_fsdp_symm_mem,
    )
    return model


def _check_settings(dims: Any, training: Any, parallelism: Any, compiling: Any, ac: Any) -> None:
    """The others choose data, meshes, dtypes and what FSDP2 keeps, none of which changes a bit."""
    balancer = parallelism.context_parallel_load_balancer if dims.cp_enabled else None
    rows = (
        ("compile.enable", compiling.enable, False, "the compiler rounds in other places"),
        (
            "parallelism.spmd_backend",
            parallelism.spmd_backend,
            "partial_dtensor",
            "the loss would take the logits for split ones",
        ),
        (
            "parallelism.context_parallel_load_balancer",
            balancer,
            None,
            "each rank attends over whole rows, and needs their tokens in order",
        ),
        (
            "training.disable_cuda_graphs",
            training.disable_cuda_graphs,
            True,
            "a graph would keep the first batch's documents",
        ),
    )
    for name, found, needed, reason in rows:
        if found != needed:
            raise InvarianceError(f"{name} is {found!r}, but {reason}. Set it to {needed!r}.")
    if ac is not None and not isinstance(ac, (FullAC.Config, SelectiveAC.Config)):
        raise InvarianceError(
            f"activation_checkpoint is a {type(ac).__qualname__}, which is not known to recompute "
            "the same bits. Use 'full', 'selective' or 'none'."
        )


def _check_degrees(dims: Any, settings: dict[str, Any]) -> None:
    heads, keys = settings["num_attention_heads"], settings["num_key_value_heads"]
    if keys % dims.tp:
        raise ValueError(f"tensor_parallel_degree is {dims.tp}; it must divide {keys} key heads.")
    if heads // dims.tp < dims.cp:
        raise ValueError(
            f"context_parallel_degree is {dims.cp}, and its ranks share out attention's heads, but "
            f'"tp" leaves only {heads // dims.tp}. Make either degree smaller.'
        )
    name, ranks = ("expert", dims.ep) if dims.ep_enabled else ("tensor", dims.tp)
    if (experts := settings.get("num_experts", 0)) % ranks:
        raise ValueError(f"{name}_parallel_degree is {ranks}; it must divide {experts} experts.")
