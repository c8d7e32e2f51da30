"""Read a checkpoint for an engine as a trainer does: with none of the engine's conversions."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from attnpin.hf.mixers import state_shapes


def objection(config: Any) -> str | None:
    """Why no engine serves this checkpoint. It completes "NAME ..."."""
    if getattr(config, "quantization_config", None):
        return (
            "is a quantised checkpoint, and quantised layers are not invariant. Use float32, "
            "bfloat16 or float16 weights."
        )
    return "is an encoder-decoder; it serves only decoders." if config.is_encoder_decoder else None


def load(
    name: str, config: Any, dtype: torch.dtype, dummy: bool, with_images: bool, **source: Any
) -> Any:
    """The model, on the CPU. `source` is for `from_pretrained`, and has `trust_remote_code`."""
    auto = _auto_class(config, with_images)
    with _torchs_defaults():
        if dummy:
            trust = source["trust_remote_code"]
            return auto.from_config(config, dtype=dtype, trust_remote_code=trust)
        model, report = auto.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **source
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name} lacks {len(missing)} of a {type(model).__name__}'s tensors, such as "
            f"{missing[0]}. Give the engine the checkpoint of a whole causal language model."
        )
    return model


def kinds_of_states(config: Any, trust_remote_code: bool, device_type: str) -> list[Any]:
    """The shapes for each kind of layer that mixes tokens without attention."""
    with torch.device("meta"):
        model = _auto_class(config).from_config(
            copy.deepcopy(config), trust_remote_code=trust_remote_code
        )
    shapes = (state_shapes(module, device_type) for module in model.modules())
    return list(dict.fromkeys(filter(None, shapes)))


def overridden(config: Any, overrides: Any) -> Any:
    if callable(overrides):
        return overrides(config)
    for name, value in overrides.items():
        owner = config if hasattr(config, name) else config.get_text_config()
        if isinstance(getattr(owner, name, None), PreTrainedConfig):
            overridden(getattr(owner, name), value)
        else:
            setattr(owner, name, value)
    return config


def _auto_class(config: Any, with_images: bool = False) -> Any:
    with_images = with_images or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if with_images and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@contextmanager
def _torchs_defaults() -> Iterator[None]:
    """Tables that a model computes as it is built, such as rotary ones, depend on these."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(before)
