"""Small random models that have mixers as well as attention."""

from contextlib import contextmanager

import pytest
import torch
from support.models import INVARIANT, tiny

import attnpin
from attnpin.compat.transformers import is_before

_TWO_KINDS = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {
    **_TWO_KINDS,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_QWEN3_5 = {**_DELTA, "rope_parameters": {**_ROPE, "mrope_section": [2, 1, 1]}}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 18, "mamba_d_state": 6, "mamba_n_groups": 2}
_MAMBA |= {"mamba_chunk_size": 4}
HYBRIDS = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": {**_QWEN3_5, **_EXPERTS},
    "qwen3_next": {**_DELTA, **_EXPERTS},
    "olmo_hybrid": _DELTA,
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 10,
        "ssm_state_size": 6,
        "n_groups": 2,
        "chunk_size": 4,
    },
    "granitemoehybrid": {
        **_MAMBA,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 24,
    },
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 144, "ssm_in_multiplier": 0.7},
}
if is_before(5, 15):
    HYBRIDS["nemotron_h"]["chunk_size"] = 64  # the stock layer loses its state between chunks
if is_before(5, 13):
    HYBRIDS["granitemoehybrid"]["num_local_experts"] = 0  # they were of a kind that is refused
# One for each kind of mixer.
KINDS = ("qwen3_5_text", "lfm2", "nemotron_h")
# One for each kind of scan, with few heads, since the interpreter takes them one at a time.
IN_CHUNKS = {
    "qwen3_5_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "nemotron_h": {"mamba_num_heads": 2, "n_groups": 1},
}


def hybrid(family="qwen3_5_text", dtype=torch.float32, **changes):
    model = tiny(family, **(HYBRIDS[family] | changes))
    generator = torch.Generator().manual_seed(4)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, most heads would forget all at once
            parameter.data.uniform_(-3, 0, generator=generator)
        elif name.endswith("dt_bias") or parameter.shape[1:2] == (1,):
            parameter.data.normal_(0, 0.5, generator=generator)
    return model.to(dtype)


def pinned_hybrid(family="qwen3_5_text", dtype=torch.float32, **changes):
    return attnpin.pin(hybrid(family, dtype, **changes), INVARIANT)


@contextmanager
def scans_in_chunks():
    """On a CPU, pinned models scan as on a GPU, in Triton's interpreter. All else stays native."""
    from support.interpreter import interpreted

    from attnpin.kernels.triton import chunked

    with pytest.MonkeyPatch.context() as patch, interpreted():
        patch.setattr("attnpin.kernels.recurrent.CHUNKED_DEVICES", ("cpu",))
        patch.setattr("attnpin.kernels.cpu.recurrent.chunked", chunked, raising=False)
        # A CPU's replay would leave the interpreter's work out.
        patch.setattr("attnpin.kernels.replay.record", lambda step, *_: (step(), None))
        yield
