"""The layers of a `GPTModel` that can be pinned whole: Megatron's own local ones, but for two."""

import copy
from typing import Any

import torch
from torch import nn

from attnpin.integrations.megatron.layers.attention import Core
from attnpin.integrations.megatron.pin import MegatronPin
from attnpin.integrations.megatron.settings import check_config
from attnpin.records.marks import PIN_MARK


def invariant_spec(
    config: Any,
    *,
    vocab_size: int | None = None,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
) -> Any:
    """This rank's layers, for `GPTModel`. The model runs once `attnpin.pin` has made it invariant.

    Its parameters have the names, shapes and shards of Megatron's local layers.

    Args:
        config: a `TransformerConfig`. Every setting that would break the guarantee is refused.
        vocab_size: the transformers model's, if `GPTModel` gets a padded one. The padding then
            has no probability.
        vp_stage: as `get_gpt_decoder_block_spec` takes it, and so is `pp_rank`.
    """
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    check_config(config)
    one_by_one = copy.copy(config)
    one_by_one.moe_grouped_gemm = False
    spec = get_gpt_decoder_block_spec(
        one_by_one, False, normalization="RMSNorm", vp_stage=vp_stage, pp_rank=pp_rank
    )
    spec.layer_norm = Norm
    for layer in spec.layer_specs:
        parts, attention = layer.submodules, layer.submodules.self_attention.submodules
        parts.input_layernorm = parts.pre_mlp_layernorm = Norm
        attention.q_layernorm = attention.k_layernorm = Norm if config.qk_layernorm else None
        attention.core_attention = Core
    vars(spec).update({PIN_MARK: MegatronPin, "vocab_size": vocab_size})
    return spec


class Norm(nn.RMSNorm):
    """Megatron's own wrapper of this refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        super().__init__(hidden_size, float(eps), device=device, dtype=config.params_dtype)
        # Megatron adds the gradient of such a weight over the ranks that share the sequence.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
