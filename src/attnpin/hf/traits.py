"""What one transformers model does with its arguments, as far as its code and layers show."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from attnpin.hf import internals, layers
from attnpin.invariance.forwards import forward_of
from attnpin.invariance.refusals import describe

# Kinds of layer in which tokens meet only through the attention function.
_ATTENTION_ONLY = frozenset(
    {"full_attention", "sliding_attention", "chunked_attention", "attention", "moe", "mlp"}
)
_INDEXED = frozenset({"indexed_attention", "deepseek_sparse_attention"})


class Traits(NamedTuple):
    """All but the first five describe its own layers, and not those of a model inside it."""

    parameters: frozenset[str]  # that its forward names
    takes_any_keyword: bool
    reads_tokens: bool  # False for an encoder-decoder, whose halves each read their own
    placed_by_images: bool  # works out positions from images' grids, as Qwen-VL does
    padding_id: int | None  # if it counts positions by skipping this token, as RoBERTa does
    innermost: bool
    makes_masks: bool
    forwards_keywords: bool  # all the way to its layers
    has_mixers: bool  # that take a layout
    has_indexer: bool
    has_temperature: bool
    blind_layer: str | None  # one that mixes tokens and can't be told of documents or padding

    @property
    def takes_positions(self) -> bool:
        return "position_ids" in self.parameters

    @property
    def takes_cache(self) -> bool:
        return "cache" in self.parameters or "past_key_values" in self.parameters


def traits_of(model: Any) -> Traits:
    parameters = inspect.signature(forward_of(model)).parameters.values()  # type: ignore[arg-type]
    names = frozenset(p.name for p in parameters if p.kind != p.VAR_KEYWORD)
    inside, own = list(model.modules()), list(_own_modules(model, ""))
    innermost = not any(isinstance(m, PreTrainedModel) for m in inside[1:])
    counting = [m for m in inside if hasattr(m, "create_position_ids_from_input_ids")]
    two_halves = getattr(model.config, "is_encoder_decoder", False)
    used = internals.names_used(type(model).forward)
    makes_masks = innermost or any(n.startswith("create_") and "mask" in n for n in used)
    stand_ins = [forward_of(module) for _, module in own]
    has_mixers = any(type(each).__module__.startswith("attnpin.hf.mixers") for each in stand_ins)
    has_indexer = any(layers.is_indexer(module) for _, module in own)
    return Traits(
        parameters=names,
        takes_any_keyword=len(names) < len(parameters),
        reads_tokens=innermost or ("position_ids" in names and not two_halves),
        placed_by_images=any(hasattr(m, "get_rope_index") for m in inside),
        padding_id=getattr(counting[0], "padding_idx", None) if counting else None,
        innermost=innermost,
        makes_masks=makes_masks,
        forwards_keywords=internals.forwards_keywords(model),
        has_mixers=has_mixers,
        has_indexer=has_indexer,
        has_temperature=any(isinstance(each, layers.Temperature) for each in stand_ins),
        blind_layer=_blind_layer(model, own, has_indexer) if innermost and not has_mixers else None,
    )


def _own_modules(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    for key, child in module.named_children():
        if not isinstance(child, PreTrainedModel):
            yield f"{name}{key}", child
            yield from _own_modules(child, f"{name}{key}.")


def _blind_layer(model: Any, own: list[tuple[str, nn.Module]], has_indexer: bool) -> str | None:
    for name, module in own:
        if isinstance(module, nn.RNNBase) or (
            isinstance(module, nn.Conv1d) and module.kernel_size != (1,)
        ):
            return describe(name, module)
    known = _ATTENTION_ONLY | _INDEXED if has_indexer else _ATTENTION_ONLY
    unknown = sorted(set(getattr(model.config, "layer_types", None) or ()) - known)
    return f"a layer of the type {unknown[0]!r}" if unknown else None
