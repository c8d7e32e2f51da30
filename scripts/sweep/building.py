"""Build a small random model of any causal or image-text type."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from sweep.shrinking import WIDTH, small_config

CAUSAL, IMAGE_TEXT = "causal", "image-text"
TYPES = {
    CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    IMAGE_TEXT: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
MOST_VALUES = 12_000_000


def build(model_type: str, kind: str | None = None, **changes: Any) -> nn.Module:
    """A stock float32 model in evaluation mode, with eager attention and fixed random weights.

    Args:
        model_type: as in a config.
        kind: `CAUSAL` or `IMAGE_TEXT`. A type that has both is built with its images by default.
        changes: settings to apply after shrinking, such as `text_config={"sliding_window": 3}`.
    """
    kind = kind or (IMAGE_TEXT if model_type in TYPES[IMAGE_TEXT] else CAUSAL)
    auto = transformers.AutoModelForCausalLM
    if kind == IMAGE_TEXT:
        auto = transformers.AutoModelForImageTextToText
    config = small_config(model_type, **changes)

    def create() -> nn.Module:
        own = copy.deepcopy(config)
        return auto.from_config(own, attn_implementation="eager", dtype=torch.float32)

    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            _check_size(create())
        torch.manual_seed(0)
        model = create()
        _draw_weights(model)
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model.eval()


def _check_size(model: nn.Module) -> None:
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    total = sum(tensor.numel() for tensor in tensors.values())
    if total > MOST_VALUES:
        name = max(tensors, key=lambda name: tensors[name].numel())
        raise ValueError(
            f"The shrunk model still has {total:,} values; {name} is {list(tensors[name].shape)}."
        )


@torch.no_grad()
def _draw_weights(model: nn.Module) -> None:
    """Give every layer a say: default weights are tiny, and norms, biases and gates constant."""
    for parameter in model.parameters():
        if parameter.squeeze().ndim >= 2:
            parameter.normal_(std=WIDTH**-0.5)
        elif parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):  # DeepSeek-V4's table of each token's experts
            buffer.copy_(torch.rand(buffer.shape).argsort(-1) + torch.randint(4, (len(buffer), 1)))
        elif name in saved and buffer.is_floating_point() and not buffer.any():
            buffer.normal_(std=0.05)  # such as a router's bias
