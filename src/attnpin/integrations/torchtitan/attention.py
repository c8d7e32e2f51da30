"""torchtitan's models with our attention, and with the rest of their own arithmetic."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import spmd_types  # type: ignore[import-untyped]
from spmd_types.runtime import get_partition_spec  # type: ignore[import-untyped]
from torch import Tensor
from torchtitan.config.override import derive
from torchtitan.distributed.utils import is_in_batch_invariant_mode
from torchtitan.models.common.attention import FlexAttention, VarlenAttention, VarlenMetadata
from torchtitan.protocols.model import ModelConfigConverter
from torchtitan.protocols.module import Module

from attnpin.dispatch.api import Attention
from attnpin.dispatch.environment import as_policy, resolve
from attnpin.pinning import pin
from attnpin.records.errors import InvarianceError
from attnpin.records.policy import Policy

_Policy = Policy | str | list[str] | None


class _Attention(Attention, Module):
    """torchtitan wants every submodule to be one of its own."""


class PinnedAttention(Module):
    """`attnpin.attention` over packed documents, in the dtype that it is given.

    Only the config derives from `VarlenAttention`'s, which tells the decoder what masks to make.
    That module's constructor would switch FlashAttention for the whole process.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(VarlenAttention.Config):
        policy: _Policy = None

    def __init__(self, config: Config) -> None:
        super().__init__()
        left, right = config.window_size
        causal = right == 0
        window = None if left == -1 and right in (-1, 0) else (left, right)
        self.attention = _Attention(_completed(config.policy), causal=causal, window_size=window)

    # Tensor parallelism finds these three arguments by name. L is the length and N the heads.
    def forward(
        self,
        q_BLNH: Tensor,
        k_BLNH: Tensor,
        v_BLNH: Tensor,
        *,
        attention_masks: VarlenMetadata,
        scale: float | None = None,
        enable_gqa: bool = False,  # the shapes say as much
        out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
        **others: Any,
    ) -> Tensor:
        _check(attention_masks, others)
        tokens = q_BLNH.shape[:-2]  # later releases pack them into one dimension
        with spmd_types.no_typecheck():
            result = self.attention(
                *(x.flatten(0, -3) for x in (q_BLNH, k_BLNH, v_BLNH)),
                cu_seqlens_q=attention_masks.cu_seq_q,
                cu_seqlens_k=attention_masks.cu_seq_k,
                max_seqlen_q=attention_masks.max_q,
                max_seqlen_k=attention_masks.max_k,
                scale=scale,
                return_lse=out_transform is not None,
            )
            results = [result] if out_transform is None else [result[0], result[1].T]
            results = [x.unflatten(0, tokens) for x in results]
        if spmd_types.is_type_checking():
            _shard_like(q_BLNH, results)
        return results[0] if out_transform is None else out_transform(*results)


class PinConverter(ModelConfigConverter):
    """For `model_registry(flavor, attn_backend="varlen", converters=[PinConverter.Config()])`."""

    @dataclass(kw_only=True, slots=True)
    class Config(ModelConfigConverter.Config):
        policy: _Policy = None

    def __init__(self, config: Config) -> None:
        self.policy = as_policy(config.policy)

    def convert(self, model_config: Any) -> Any:
        for name, *_ in model_config.traverse(FlexAttention.Config):
            raise ValueError(
                f"{name} is FlexAttention, whose config doesn't say what its masks hide. "
                "Build the model's config with attn_backend='varlen'."
            )
        found = list(model_config.traverse(VarlenAttention.Config))
        if not found:
            raise ValueError(f"{type(model_config).__qualname__} has no attention to pin.")
        for _, config, parent, field in found:
            setattr(parent, field, derive(config, PinnedAttention.Config, policy=self.policy))
        return model_config


def pinned_spec(spec: Any, policy: _Policy = None) -> Any:
    """A copy of a `ModelSpec` whose whole model the trainer pins, once it has sharded it."""
    model = PinConverter.Config(policy=policy).build().convert(copy.deepcopy(spec.model))
    return replace(spec, model=model, parallelize_fn=partial(_pinning, spec.parallelize_fn, policy))


def _pinning(parallelize: Callable[..., Any], policy: _Policy, model: Any, **settings: Any) -> Any:
    resolved = resolve(_completed(policy))
    for name in ("tp", "cp", "ep"):
        if resolved.invariant and getattr(settings["parallel_dims"], name) > 1:
            raise InvarianceError(
                f"torchtitan's {name} degree is above 1, and its sums then cross ranks. Use data "
                "parallelism alone, or invariant_config in place of pinned_spec."
            )
    if resolved.invariant and settings["parallelism"].spmd_backend == "full_dtensor":
        raise InvarianceError(
            "spmd_backend 'full_dtensor' computes on DTensors, which the invariant operators don't "
            "take. Use 'partial_dtensor'."
        )
    return pin(parallelize(model, **settings), resolved)


def _completed(given: _Policy) -> Policy:
    policy = as_policy(given)
    if is_in_batch_invariant_mode() and policy.invariant is None:
        return replace(policy, invariant=True)
    return policy


def _check(masks: Any, others: dict[str, Any]) -> None:
    if not isinstance(masks, VarlenMetadata):
        raise TypeError(
            f"attention_masks is a {type(masks).__name__}; it must be the VarlenMetadata that "
            "model.get_attention_masks(positions) returns."
        )
    for name, value in others.items():
        if value is not None:
            raise TypeError(f"PinnedAttention got {name}, which it can't honour. Leave it out.")


def _shard_like(q: Tensor, results: list[Tensor]) -> None:
    """torchtitan's type checker can't see into a kernel, so it is told how the results lie."""
    local, spec = spmd_types.get_local_type(q), get_partition_spec(q)
    for x in results:
        part = None if spec is None else spmd_types.PartitionSpec(*spec[: x.ndim])
        spmd_types.assert_type(x, local, part)
