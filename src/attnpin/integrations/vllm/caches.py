"""What a pinned model's layers call in vLLM, in place of a transformers cache."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from attnpin.compat.vllm import cached_sizes
from attnpin.engine.pages import Layer
from attnpin.engine.step import widened
from attnpin.hf.masks import Visibility
from attnpin.hf.mixers import MixerStates, state_shapes
from attnpin.integrations.vllm.attention import Backend
from attnpin.integrations.vllm.states import StateLayer
from attnpin.records.errors import InvarianceError

_INDEX = "_attnpin_cache_index"  # on a layer, since Dynamo can't look a module up in a dict


class Caches(nn.Module):
    """One vLLM layer for each of the model's that remembers earlier tokens."""

    def __init__(self, found: list[Layer]) -> None:
        super().__init__()
        self.sizes = list(map(_sizes, found))
        self.layers: Any = nn.ModuleList()
        for index, layer in enumerate(found):
            name = f"layers.{index}.cache"
            shapes = state_shapes(layer.module, current_platform.device_type)
            self.layers.append(_paged(layer, name) if shapes is None else StateLayer(shapes, name))

    def serve(self, found: list[Layer], dtype: torch.dtype) -> None:
        """Take over the layers of the model, which may have been built anew."""
        if list(map(_sizes, found)) != self.sizes:
            raise InvarianceError(
                "With these adapters the model's layers need other caches than the engine was "
                "started with. Give it the adapter at start-up, in additional_config['attnpin']."
            )
        for index, layer in enumerate(found):
            if objection := _objection(layer, found[:index], dtype):
                raise InvarianceError(
                    f"{type(layer.module).__name__} {objection}, which vLLM's paged cache can't "
                    "follow. Sample from this model with attnpin.rollout, or unset ATTNPIN_VLLM."
                )
            vars(layer.module)[_INDEX] = index
            if layer.heads:
                self.layers[index].impl.options = layer.options

    def heads(self) -> list[int]:
        """How many key heads this rank caches, in each kind of attention layer."""
        return sorted({layer.num_kv_heads for layer in self.layers if isinstance(layer, Attention)})

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seen: Visibility,
        options: dict[str, Any],
    ) -> Tensor:
        layer = self.layers[getattr(module, _INDEX)]
        key_size, value_size = layer.head_size, layer.head_size_v
        out = layer(widened(q[0], key_size), widened(k[0], key_size), widened(v[0], value_size))
        return out.view(*q.shape[:3], value_size)[..., : v.shape[3]]

    def mixer_states(self, module: nn.Module) -> MixerStates | None:
        return self.layers[getattr(module, _INDEX)]()


def _sizes(layer: Layer) -> Any:
    return layer.heads, [x.shape[1:] for x in layer.held if x is not None]


def _objection(layer: Layer, earlier: list[Layer], dtype: torch.dtype) -> str | None:
    if any(other.module is layer.module for other in earlier):
        return "runs more than once in a pass"
    for name, value in (layer.options or {}).items():
        # The engine keeps these, so a tensor must be one that updates reach.
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return f"computes a `{name}` for its attention in each pass"
    keys, values = layer.held
    if layer.heads and {keys.dtype, values.dtype} != {dtype}:
        return f"has {keys.dtype} keys and {values.dtype} values in a {dtype} model"
    return None


def _paged(layer: Layer, name: str) -> Attention:
    """With no `cache_config`, whose model-wide window would reach the full layers too."""
    window, (keys, values) = layer.options["window_size"], layer.held
    key_size, value_size = cached_sizes(keys.shape[3], values.shape[3])
    return Attention(
        layer.heads,
        key_size,
        layer.options["scale"],
        keys.shape[2],
        head_size_v=value_size,
        per_layer_sliding_window=None if window is None else window[0] + 1,
        prefix=name,
        attn_backend=Backend,
    )
