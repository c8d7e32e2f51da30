"""Which of Megatron's settings an invariant model takes. Any other must keep its default."""

import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from torch.nn import functional

from attnpin.records.errors import InvarianceError

_FREE = re.compile(
    "|".join(
        (
            # Sizes, and the parts that some of the families have.
            r"num_(layers|attention_heads|query_groups|moe_experts)|(moe_)?(ffn_)?hidden_size",
            r"kv_channels|layernorm_epsilon|add_qkv_bias|qk_layernorm|fp16|bf16|params_dtype",
            r"moe_(layer_freq|router_topk|router_pre_softmax|aux_loss_coeff|z_loss_coeff)",
            # The mesh and the schedule.
            r"\w+_model_parallel_size|(expert_tensor|context)_parallel_size|sequence_parallel",
            r"(expert_)?tensor_parallel_num_weight_shards|cp_comm_type|variable_seq_lengths",
            r"pipeline_(dtype|model_parallel_(layout|comm_backend))|\w*p2p\w*|\w*microbatch\w*",
            r"deallocate_pipeline_outputs|num_layers_in_\w+_stage|account_for_\w+_split",
            r"recompute_(granularity|method|num_layers)|moe_layer_recompute",
            r"distribute_saved_activations|clone_scatter_output_in_embedding",
            # What happens before or after a forward pass.
            r"\w*init_method\w*|(perform|use_cpu)_initialization|hetereogenous_dist_checkpoint",
            r"\w+_(sync|scale|grads)_func|calculate_per_token_loss|deterministic_mode|_\w+",
            r"timers|barrier_with_L1_time|config_logger_dir|moe_per_layer_logging",
            # They choose among kernels of which none runs.
            r"attention_softmax_in_fp32|disable_bf16_reduced_precision_matmul",
            r"moe_grouped_gemm|async_tensor_model_parallel_allreduce|autocast_dtype",
        )
    )
)
# The first value is the one to suggest. Each item of a list must be one of them.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "gated_linear_unit": (True,),
    "activation_func": (functional.silu,),
    "add_bias_linear": (False,),
    "hidden_dropout": (0.0,),
    "attention_dropout": (0.0,),
    "transformer_impl": ("local", "transformer_engine"),  # the default, which the spec overrules
    "recompute_modules": ("core_attn", "layernorm", "mlp", "moe"),
    "moe_token_dispatcher_type": ("alltoall", "allgather"),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
}
_MODEL = {
    "position_embedding_type": "rope",
    "rotary_percent": 1.0,
    "fp16_lm_cross_entropy": False,
    "mtp_block_spec": None,
    "logit_dtype": None,
}
_REASONS = {
    r"fp[48]|quant|kitchen": "quantises",
    r"cuda_graph|offload|overlap|wgrad|recompute": "goes round the pinned layers",
    r"fus(ion|e)|persist|flash|^use_te_|tp_comm|_impl|backend|invariant": "picks another kernel",
    r"dropout|jitter|force_": "is random",
    r"capacity|dropping|load_balancing_type": "makes a token's experts depend on the batch",
    r"": "is not known to compute what transformers' Llama and Qwen do",
}


def check_config(config: Any) -> None:
    _refuse("TransformerConfig", list(_faults(config)))


def check_model(model: Any, vocab_size: int | None) -> None:
    """What `GPTModel` was given beside its config."""
    found = {name: getattr(model, name, wanted) for name, wanted in _MODEL.items()}
    lines = [_line(name, x, _MODEL[name]) for name, x in found.items() if x != _MODEL[name]]
    factor = getattr(getattr(model, "rotary_pos_emb", None), "seq_len_interpolation_factor", None)
    if factor is not None:
        lines.append(_line("seq_len_interpolation_factor", factor, None))
    if vocab_size is not None and not 0 < vocab_size <= model.vocab_size:
        lines.append(
            f"vocab_size is {model.vocab_size}, and {vocab_size} in invariant_spec. Give the model "
            "the padded size, and the spec the real one."
        )
    _refuse("GPTModel", lines)


def _faults(config: Any) -> Iterator[str]:
    from megatron.core.transformer import TransformerConfig

    if not isinstance(config, TransformerConfig):
        raise TypeError(f"config is a {type(config).__name__}; it must be a TransformerConfig.")
    plain = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    dtype = torch.float16 if config.fp16 else torch.bfloat16 if config.bf16 else config.params_dtype
    # A float32 router is what a float32 model has anyway.
    choices = _CHOICES | {"moe_router_dtype": (None, "fp32" if dtype == torch.float32 else None)}
    for name in (field.name for field in fields(plain)):
        value = getattr(config, name)
        if name in choices:
            for item in value if isinstance(value, list) else [value]:
                if item not in choices[name]:
                    yield _line(name, item, choices[name][0])
        elif not _FREE.fullmatch(name) and value != getattr(plain, name):
            yield _line(name, value, getattr(plain, name))
    if config.pipeline_model_parallel_size > 1 and config.pipeline_dtype != dtype:
        yield f"pipeline_dtype is {config.pipeline_dtype}, unlike the layers. Set it to {dtype}."
    split = config.tensor_model_parallel_size > 1
    if config.num_moe_experts and split and not config.sequence_parallel:
        yield "sequence_parallel is False, and experts need it under tensor parallelism. Set it."


def _line(name: str, value: Any, wanted: Any) -> str:
    reason = next(reason for pattern, reason in _REASONS.items() if re.search(pattern, name))
    value, wanted = (getattr(x, "__name__", None) or repr(x) for x in (value, wanted))
    return f"{name} is {value}, which {reason}. Set it to {wanted}."


def _refuse(subject: str, lines: list[str]) -> None:
    if lines:
        raise InvarianceError("\n  ".join([f"This {subject} can't be invariant:", *lines]))
