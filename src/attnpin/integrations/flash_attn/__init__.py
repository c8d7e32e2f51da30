"""FlashAttention 2's functions, with its signatures, on any backend and any device.

Change `from flash_attn import ...` to `from attnpin.integrations.flash_attn import ...`. The
signatures leave no room for a policy, so the environment (`ATTNPIN_BACKEND` and its like) decides.
"""

from attnpin.integrations.flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from attnpin.integrations.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from attnpin.integrations.flash_attn.layers.rotary import apply_rotary_emb

__all__ = [
    "apply_rotary_emb",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "index_first_axis",
    "pad_input",
    "unpad_input",
]
