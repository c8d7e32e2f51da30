"""A `core_attention` for Megatron's layer specs. Megatron is imported only to build or save one."""

import copy
from contextlib import AbstractContextManager, nullcontext
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.dispatch.api import Attention
from attnpin.dispatch.environment import PolicyLike, as_policy
from attnpin.integrations.megatron.launch import policy_from_args
from attnpin.records.policy import Policy

_REPLACEABLE = ("DotProductAttention", "TEDotProductAttention", "CoreAttention")
_UNSUPPORTED = {
    "qk_clip": "needs each head's largest score, which no backend reports",
    "log_max_attention_logit": "needs each head's largest score, which no backend reports",
    "fp8_dot_product_attention": "needs 8-bit attention, which no backend has",
    "fp8_multi_head_attention": "needs 8-bit attention, which no backend has",
    "flash_decode": "decodes with FlashAttention directly, whatever the policy",
}
_NO_CONTEXT_PARALLELISM = (
    "Megatron's context parallelism is on, and CoreAttention would see only this rank's tokens. "
    "Set context_parallel_size to 1."
)


def pinned_spec(spec: Any, policy: PolicyLike = None) -> Any:
    """A copy of a layer's or a block's spec, in which every `core_attention` is `CoreAttention`."""
    from megatron.core.transformer.spec_utils import ModuleSpec

    found = []

    def pinned(value: Any, field: str = "") -> Any:
        if field == "core_attention":
            name = getattr(getattr(value, "module", value), "__name__", repr(value))
            if name not in _REPLACEABLE:
                raise ValueError(
                    f"This spec's core_attention is {name}, which is not plain dot-product "
                    "attention. Give the other layers CoreAttention one by one."
                )
            found.append(name)
            return ModuleSpec(CoreAttention, params={"policy": policy})
        if isinstance(value, list):
            return [pinned(item) for item in value]
        if not is_dataclass(value) or isinstance(value, type):
            return value
        twin = copy.copy(value)
        vars(twin).update({key: pinned(inner, key) for key, inner in vars(value).items()})
        return twin

    if policy is not None:
        as_policy(policy)  # a misspelt name fails here, and not in each layer
    result = pinned(spec)
    if not found:
        raise ValueError(
            f"spec is a {type(spec).__name__} with no core_attention in it. Pass what "
            "get_gpt_layer_local_spec or get_gpt_decoder_block_spec returns."
        )
    return result


class CoreAttention(nn.Module):
    """`attnpin.attention` in the place of `DotProductAttention` or `TEDotProductAttention`.

    What `policy` leaves unset comes from Megatron's config, as `policy_from_args` reads it.
    """

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,  # the shapes say as much
        v_channels: int | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
        *,
        policy: PolicyLike = None,
    ) -> None:
        from megatron.core.transformer.utils import is_layer_window_attention

        super().__init__()
        _check_config(config)
        self.config, self.attn_mask_type = config, attn_mask_type
        self.tp_group = getattr(pg_collection, "tp", None)
        skipped = config.window_attn_skip_freq
        windowed = is_layer_window_attention(config.window_size, skipped, layer_number)
        # apply_query_key_layer_scaling divides the scores and multiplies them back.
        self.attention = Attention(
            _policy(policy, config),
            scale=softmax_scale,
            softcap=getattr(config, "attn_logit_softcapping", None),
            window_size=tuple(config.window_size) if windowed else None,
            dropout_p=config.attention_dropout if attention_dropout is None else attention_dropout,
        )
        self._add_softmax_offset()

    def _add_softmax_offset(self) -> None:
        """Attention sinks, under the name that Megatron's checkpoints give them."""
        config = self.config
        if config.softmax_type == "vanilla":
            self.softmax_offset: Tensor | None = None
            return
        ranks = config.tensor_model_parallel_size if self.tp_group is None else self.tp_group.size()
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        heads = config.num_attention_heads // ranks
        zeros = torch.zeros(heads, dtype=config.params_dtype, device=device)
        if config.softmax_type == "off-by-one":
            self.register_buffer("softmax_offset", zeros, persistent=False)
        elif config.softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(zeros)
            if config.perform_initialization:
                config.init_method(self.softmax_offset)
        else:
            raise ValueError(
                f"softmax_type is {config.softmax_type!r}; CoreAttention knows 'vanilla', "
                "'off-by-one' and 'learnable'."
            )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """From `[S, B, H, D]` to `[S, B, H * D]`, or if packed from `[T, H, D]` to `[T, H * D]`."""
        kind = (attn_mask_type or self.attn_mask_type).name
        # Megatron says no_mask once there is a cache, even if several new tokens follow it.
        causal = "causal" in (self.attn_mask_type.name if kind == "no_mask" else kind)
        options = {"sinks": self.softmax_offset, "bias": attention_bias}
        with self._random_stream(query):
            if packed_seq_params is not None:
                options |= _packing(packed_seq_params, causal)
                return self.attention(query, key, value, causal=causal, **options).flatten(1)
            options |= _masking(attention_mask, causal, len(query), len(key))
            q, k, v = (x.transpose(0, 1) for x in (query, key, value))
            return self.attention(q, k, v, **options).transpose(0, 1).flatten(2).contiguous()

    def _random_stream(self, query: Tensor) -> AbstractContextManager[Any]:
        """Ranks with different heads must drop different weights."""
        drops = self.training and self.attention.defaults.get("dropout_p")
        if not (drops and query.is_cuda) or self.config.sequence_parallel:
            return nullcontext()
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        return get_cuda_rng_tracker().fork()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> Any:
        from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=(metadata or {}).get("dp_cp_group"),
        )


def _policy(given: PolicyLike, config: Any) -> Policy:
    ours, megatrons = as_policy(given), policy_from_args(config)
    unset = [key for key in ("backend", "deterministic", "invariant") if getattr(ours, key) is None]
    return replace(ours, **{key: getattr(megatrons, key) for key in unset})


def _check_config(config: Any) -> None:
    if config.context_parallel_size > 1:
        raise ValueError(_NO_CONTEXT_PARALLELISM)
    for name, reason in _UNSUPPORTED.items():
        if getattr(config, name, False):
            raise ValueError(f"{name} is on, which {reason}. Turn it off to use CoreAttention.")


def _masking(hidden: Any, causal: bool, queries: int, keys: int) -> dict[str, Any]:
    """Megatron's masks are true where a key is hidden."""
    if isinstance(hidden, tuple):  # cross-attention's padding: of the queries, then of the keys
        hidden = hidden[1]
    if hidden is None:
        return {"causal": causal}
    if hidden.dtype != torch.bool or hidden.ndim != 4:
        raise ValueError(
            f"attention_mask is {hidden.dtype}{list(hidden.shape)}; it must be boolean, and "
            "[batch, 1, 1, keys] or [batch, 1, queries, keys]."
        )
    if hidden.shape[1:3] == (1, 1) and queries > 1:
        return {"causal": causal, "key_mask": ~hidden[:, 0, 0]}
    # Megatron's data loader spells out the causal mask, and most backends take no dense one.
    later = torch.ones(queries, keys, dtype=torch.bool, device=hidden.device)
    if hidden.shape[2:] == later.shape and (hidden == later.triu(keys - queries + 1)).all():
        return {"causal": True}
    return {"causal": causal, "mask": ~hidden}


def _packing(packed: Any, causal: bool) -> dict[str, Any]:
    if packed.qkv_format != "thd":
        raise ValueError(
            f"packed_seq_params.qkv_format is {packed.qkv_format!r}; it must be 'thd'."
        )
    group = getattr(packed, "cp_group", None)
    if group is not None and group.size() > 1:
        raise ValueError(_NO_CONTEXT_PARALLELISM)
    options = {}
    for ours, theirs in (("q", "q"), ("k", "kv")):
        real, padded = (getattr(packed, f"cu_seqlens_{theirs}{end}") for end in ("", "_padded"))
        if padded is None or padded is real:
            options[f"max_seqlen_{ours}"] = getattr(packed, f"max_seqlen_{theirs}")
        elif not (causal or torch.equal(real, padded)):
            raise ValueError(
                f"cu_seqlens_{theirs}_padded puts padding between sequences, which only causal "
                "attention hides. Pack them end to end."
            )
        # Padding follows its sequence, so no real token sees it.
        options[f"cu_seqlens_{ours}"] = real if padded is None else padded
    return {name: int(x) if "max" in name and x is not None else x for name, x in options.items()}
