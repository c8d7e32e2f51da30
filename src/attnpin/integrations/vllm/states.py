"""The states of layers that mix tokens without attention, in vLLM's state cache."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import MambaSpec

from attnpin.engine.step import Step
from attnpin.hf.mixers import MixerStates
from attnpin.integrations.vllm.attention import Backend, Builder

# For one sequence: the convolution's `[channels, slots]`, and any recurrent state's.
Shapes = tuple[Any, Any]
# How a sequence's two states move to its next page under prefix caching: each whole, as it is.
COPIERS = {MambaAttentionBackendEnum.CUSTOM: (get_temporal_copy_spec,) * 2}


def spec(shapes: Shapes, dtype: torch.dtype) -> MambaSpec:
    """Its size is all that is read."""
    stored, dtypes = _stored(shapes, dtype)
    return MambaSpec(shapes=stored, dtypes=dtypes, block_size=-1)


def _stored(shapes: Shapes, dtype: torch.dtype) -> tuple[tuple[Any, ...], tuple[torch.dtype, ...]]:
    """The convolution is fastest with its channels contiguous. An even number aligns the rest.

    `COPIERS` serves all layers alike, so one that only convolves gets a second state too.
    """
    (channels, slots), recurrent = shapes
    return ((slots, channels + channels % 2), tuple(recurrent or (2,))), (dtype, torch.float32)


class StateBuilder(Builder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = (
        AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        most = self.vllm_config.scheduler_config.max_num_batched_tokens
        # A CUDA graph goes on reading the memory that it captured.
        self.boundaries = torch.zeros(most + 1, dtype=torch.int32, device=self.device)
        self.pages_N1 = torch.zeros(most, 1, dtype=torch.int32, device=self.device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Step:
        """Keeps one page for each sequence: its last token's, to which vLLM has copied its state.

        A dummy step's sequences all have page 0. None may share a state, so empty them.
        """
        step = super().build(common_prefix_len, common_attn_metadata)
        last_N = (step.lengths_N - 1).clamp(min=0) // self.kv_cache_spec.block_size
        pages_N1 = self.pages_N1[: len(last_N)]
        torch.gather(step.pages_NP, 1, last_N[:, None].long(), out=pages_N1)
        boundaries = self.boundaries[: len(step.boundaries)]
        boundaries.copy_(step.boundaries * pages_N1[:1].any())
        return step._replace(boundaries=boundaries, pages_NP=pages_N1)


class StateBackend(Backend):
    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return StateBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class StateLayer(nn.Module, MambaBase):
    mamba_type = MambaAttentionBackendEnum.CUSTOM
    is_kv_cache_tp_replicated = True  # a mixer has all its heads on every rank

    def __init__(self, shapes: Shapes, name: str) -> None:
        super().__init__()
        config = get_current_vllm_config()
        self.name, (self.shapes, self.dtypes) = name, _stored(shapes, config.model_config.dtype)
        self.channels = shapes[0][0]
        self.kv_cache: tuple[Tensor, ...] = ()
        config.compilation_config.static_forward_context[name] = self

    def get_state_shape(self) -> tuple[Any, ...]:
        return self.shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self.dtypes

    def get_attn_backend(self) -> type[Backend]:
        return StateBackend

    def forward(self) -> MixerStates | None:
        step = (get_forward_context().attn_metadata or {}).get(self.name)
        if step is None:  # vLLM is measuring memory, or tuning other layers' kernels
            return None
        conv, recurrent = self.kv_cache
        return step.mixer_states(step.pages_NP[:, 0], conv[..., : self.channels].mT, recurrent)
