"""`attnpin.attention` as a vLLM attention backend. T counts a step's tokens, N its sequences."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
)

from attnpin.engine.step import Step
from attnpin.ops.decoding import store


class Builder(AttentionMetadataBuilder[Step]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Step:
        """Views of the runner's own buffers, so a CUDA graph that reads them stays valid."""
        common = common_attn_metadata
        return Step(
            common.max_query_len,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping[: common.num_actual_tokens],
        )


class PagedAttention(AttentionImpl[Step]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        *_: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, "auto"
        self.options: dict[str, Any] = {}  # the model's own keywords of `attention`

    def forward(
        self,
        layer: Any,
        q_THD: Tensor,
        k_THD: Tensor,
        v_THD: Tensor,
        cache: Tensor,
        step: Step | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        """`cache` is `[pages, heads, slots, key and value side by side]`."""
        if step is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        count, key_size, width = len(step.places_T), self.head_size, cache.shape[3]
        if cache.dtype != k_THD.dtype:  # under autocast, keys take half of a float32 cache
            cache = cache.view(k_THD.dtype)[..., :width]
        pages = cache.transpose(1, 2)
        keys, values = pages[..., :key_size], pages[..., key_size:]
        # Padding goes to page 0, which no sequence owns. Leaving it out would wait for the device.
        store(k_THD[:count], v_THD[:count], step.places_T.clamp(min=0), keys, values)
        output[:count] = step.attend(q_THD[:count], keys, values, self.options)
        return output


class Backend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **_: Any
    ) -> tuple[int, ...]:
        """vLLM 0.24 asks this and the next. Later releases lay every cache out so."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @classmethod
    def indexes_kv_by_block_stride(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
