"""Find what a model's layers need from a cache, and test that they need nothing else."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnpin.dispatch.api import attention
from attnpin.hf.masks import Visibility
from attnpin.hf.mixers import MixerStates, state_shapes
from attnpin.records.errors import InvarianceError

# Runs `[T]` tokens at `[T]` positions under an engine, and gives `[T, V]` logits.
Run = Callable[[Any, Tensor, Tensor], Tensor]

_CHUNKS = (3, 1, 2)
_INSTEAD = "Sample from this model with attnpin.rollout, or unset ATTNPIN_VLLM."


class AttentionLayer(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    options: dict[str, Any]  # keywords of `attnpin.attention`


class Detector:
    """An engine for one sequence, with the plainest of caches."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.boundaries = torch.zeros(2)  # of the tokens that are being fed
        self.layers: dict[nn.Module, Any] = {}  # an `AttentionLayer`, or a mixer's state shapes
        self.states: dict[nn.Module, list[Any]] = {}
        self.keys: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seen: Visibility,
        options: dict[str, Any],
    ) -> Tensor:
        if objection := seen.beyond_pages() or self._objection(k, v, options):
            raise InvarianceError(
                f"{type(module).__name__} {objection}, which vLLM's paged cache can't follow. "
                + _INSTEAD
            )
        options = {**options, "causal": True, "window_size": seen.window}
        self.layers[module] = AttentionLayer(
            q.shape[2], k.shape[2], k.shape[3], v.shape[3], options
        )
        if module in self.keys:
            k, v = (torch.cat(pair, 1) for pair in zip(self.keys[module], (k, v), strict=True))
        self.keys[module] = k, v
        return attention(q, k, v, **options)

    def mixer_states(self, module: nn.Module) -> MixerStates:
        if module not in self.layers:
            shapes = self.layers[module] = state_shapes(module)
            self.states[module] = [
                shape and self.boundaries.new_zeros(1, *shape, dtype=dtype)
                for shape, dtype in zip(shapes or (), (self.dtype, torch.float32), strict=True)
            ]
        return MixerStates(self.boundaries, None, None, *self.states[module])

    def _objection(self, k: Tensor, v: Tensor, options: dict[str, Any]) -> str | None:
        for name, value in options.items():
            # The engine keeps these, so a tensor must be one that updates reach.
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                return f"computes a `{name}` for its attention in each pass"
        if k.dtype != self.dtype or v.dtype != self.dtype:
            return f"has {k.dtype} keys and {v.dtype} values in a {self.dtype} model"
        return None


@torch.no_grad()
def detect(model: Any, run: Run, dtype: torch.dtype) -> Detector:
    """Refuses a model whose tokens, fed a few at a time, don't get the bits of one whole pass."""
    positions_T = torch.arange(sum(_CHUNKS), device=model.device)
    ids_T = (7919 * (positions_T + 1)) % model.config.get_text_config().vocab_size
    whole_TV = model(input_ids=ids_T[None], use_cache=False).logits[0]
    detector, chunks = Detector(dtype), []
    for chunk in zip(ids_T.split(_CHUNKS), positions_T.split(_CHUNKS), strict=True):
        detector.boundaries = ids_T.new_tensor([0, len(chunk[0])], dtype=torch.int32)
        chunks.append(run(detector, *chunk))
    chunked_TV = torch.cat(chunks)
    if not torch.equal(chunked_TV.float(), whole_TV.float()):
        cause = (
            "gives NaNs"
            if whole_TV.isnan().any()
            else "mixes tokens by means that vLLM can't cache, or counts positions its own way"
        )
        raise InvarianceError(
            f"This {type(model).__name__} {cause}, so vLLM's logits would differ from a "
            f"trainer's. {_INSTEAD}"
        )
    return detector
