"""What one transformers model does with its arguments, as far as its code and layers show."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from attnpin.compat import transformers as internals
from attnpin.hf import layers, mixers
from attnpin.hf.mixers.older import outline_of
from attnpin.hf.refusals import uses_registry
from attnpin.invariance.forwards import forward_of
from attnpin.invariance.refusals import WITHOUT_GUARANTEE, describe
from attnpin.records.errors import InvarianceError

# Kinds of layer in which tokens meet only through the attention function.
_ATTENTION_ONLY = frozenset(
    {"full_attention", "sliding_attention", "chunked_attention", "attention", "moe", "mlp"}
)
_INDEXED = frozenset({"indexed_attention", "deepseek_sparse_attention"})


class Traits(NamedTuple):
    """From `innermost` on, these describe its own layers, and not those of a model inside it."""

    parameters: frozenset[str]  # that its forward names
    takes_any_keyword: bool
    reads_tokens: bool  # False for an encoder-decoder, whose halves each read their own
    placed_by_images: bool  # works out positions from images' grids, as Qwen-VL does
    first_position: int
    padding_id: int | None  # if it counts positions by skipping this token, as RoBERTa does
    is_decoder: bool
    innermost: bool
    makes_masks: bool
    forwards_keywords: bool  # says that they go all the way to its layers
    uses_keywords: bool  # its code, and that of each module on the way to them, hands them on
    has_mixers: bool  # that take a layout
    has_indexer: bool
    has_unknown_indexer: bool  # which may take each row to end at the last slot, as Kolibri's does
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
    padding_id = getattr(counting[0], "padding_idx", None) if counting else None
    two_halves = getattr(model.config, "is_encoder_decoder", False)
    used = internals.names_used(type(model).forward)
    makes_masks = innermost or any(n.startswith("create_") and "mask" in n for n in used)
    stand_ins = [forward_of(module) for _, module in own]
    has_mixers = any(is_mixer(module) and forward_of(module) is not None for _, module in own)
    has_indexer = any(layers.is_indexer(module) for _, module in own)
    return Traits(
        parameters=names,
        takes_any_keyword=len(names) < len(parameters),
        reads_tokens=innermost or ("position_ids" in names and not two_halves),
        placed_by_images=any(hasattr(m, "get_rope_index") for m in inside),
        first_position=_first_position(inside, padding_id),
        padding_id=padding_id,
        is_decoder=any(getattr(m, "is_causal", False) is True for m in inside),
        innermost=innermost,
        makes_masks=makes_masks,
        forwards_keywords=internals.forwards_keywords(model),
        uses_keywords=_hands_keywords_down(model),
        has_mixers=has_mixers,
        has_indexer=has_indexer,
        has_unknown_indexer=innermost and not has_indexer and bool(_INDEXED & _layer_types(model)),
        has_temperature=any(isinstance(each, layers.Temperature) for each in stand_ins),
        blind_layer=_blind_layer(model, own, has_indexer) if innermost and not has_mixers else None,
    )


def is_mixer(module: nn.Module) -> bool:
    return mixers.state_shapes(module) is not None


def check_mixers(name: str, model: Any) -> None:
    """Refuse a decoder with a convolution or a recurrence that is no part of a known mixer."""
    if {"cache", "past_key_values"}.isdisjoint(inspect.signature(type(model).forward).parameters):
        return
    own = list(_own_modules(model, f"{name}." if name else ""))
    known = {inner for _, module in own if is_mixer(module) for inner in module.modules()}
    for path, module in own:
        if _mixes_tokens(module) and module not in known:
            raise InvarianceError(
                f"{describe(path, module)} mixes tokens in a kind of layer that has no invariant "
                "form. More kinds have one with transformers 5.25 or later. "
                f"Otherwise, {WITHOUT_GUARANTEE}."
            )


def _mixes_tokens(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) or (
        isinstance(module, nn.Conv1d) and module.kernel_size != (1,)
    )


def _first_position(inside: list[nn.Module], padding_id: int | None) -> int:
    if padding_id is not None:
        return padding_id + 1
    return int(any(type(module).__name__ == "PaliGemmaModel" for module in inside))


def _own_modules(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    for key, child in module.named_children():
        if not isinstance(child, PreTrainedModel):
            yield f"{name}{key}", child
            yield from _own_modules(child, f"{name}{key}.")


def _blind_layer(model: Any, own: list[tuple[str, nn.Module]], has_indexer: bool) -> str | None:
    for name, module in own:
        if _mixes_tokens(module):
            return describe(name, module)
    known = _ATTENTION_ONLY | _INDEXED if has_indexer else _ATTENTION_ONLY
    unknown = sorted(_layer_types(model) - known)
    return f"a layer of the type {unknown[0]!r}" if unknown else None


def _layer_types(model: Any) -> set[str]:
    return set(getattr(model.config, "layer_types", None) or ())


def _hands_keywords_down(module: nn.Module) -> bool:
    """To every layer beneath it that mixes tokens."""
    if outline_of(type(module)) is not None:  # the layer round it relays them
        return True
    if uses_registry(module) or is_mixer(module):
        return _uses_its_keywords(type(module).forward)
    own = (child for child in module.children() if not isinstance(child, PreTrainedModel))
    mixing = [child for child in own if _mixes(child)]
    return _uses_its_keywords(type(module).forward) and all(map(_hands_keywords_down, mixing))


def _mixes(module: nn.Module) -> bool:
    return any(uses_registry(inner) or is_mixer(inner) for inner in module.modules())


@cache
def _uses_its_keywords(forward: Any) -> bool:
    if forward is nn.Module.forward:  # a container
        return True
    bare = inspect.unwrap(forward)
    name = inspect.getfullargspec(bare).varkw
    return name is not None and any(
        "LOAD" in step.opname and name in str(step.argval) for step in dis.get_instructions(bare)
    )
