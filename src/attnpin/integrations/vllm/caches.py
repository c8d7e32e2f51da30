"""What a pinned model's layers call in vLLM, in place of a transformers cache."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention

from attnpin.hf.masks import Visibility
from attnpin.hf.mixers import MixerStates
from attnpin.integrations.vllm.attention import Backend
from attnpin.integrations.vllm.detection import AttentionLayer, Detector
from attnpin.integrations.vllm.states import StateLayer

_INDEX = "_attnpin_cache_index"  # on a layer, since Dynamo can't look a module up in a dict


class Caches(nn.Module):
    """One vLLM layer for each of the model's that remembers earlier tokens."""

    def __init__(self, found: Detector) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList()
        for index, layer in enumerate(found.layers.values()):
            make = _paged if isinstance(layer, AttentionLayer) else StateLayer
            self.layers.append(make(layer, f"layers.{index}.cache"))
        self.serve(found)

    def serve(self, found: Detector) -> None:
        """Take over the layers of a model like the first, which may have been built anew."""
        for index, (module, layer) in enumerate(found.layers.items()):
            vars(module)[_INDEX] = index
            if isinstance(layer, AttentionLayer):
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
        out = self.layers[getattr(module, _INDEX)](q[0], k[0], v[0])
        return out.view(*q.shape[:3], v.shape[3])

    def mixer_states(self, module: nn.Module) -> MixerStates | None:
        return self.layers[getattr(module, _INDEX)]()


def _paged(layer: Any, name: str) -> Attention:
    """With no `cache_config`, whose model-wide window would reach the full layers too."""
    window = layer.options["window_size"]
    return Attention(
        layer.heads,
        layer.key_size,
        layer.options["scale"] or layer.key_size**-0.5,
        layer.kv_heads,
        head_size_v=layer.value_size,
        per_layer_sliding_window=None if window is None else window[0] + 1,
        prefix=name,
        attn_backend=Backend,
    )
