"""What a trainer says of an update before it sends any tensor, and the names that both use."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# What wrappers add to a tensor's name, and what a vision model puts before its text model's.
_WRAPPING = re.compile(
    r"^base_model\.model\.|(?<![^.])(base_layer|original_module|language_model|_orig_mod|"
    r"_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
_ADAPTED = re.compile(r"\.(?:lora_\w+|modules_to_save|trainable_tokens_\w+)\.([^.]+)")


class Manifest(NamedTuple):
    dtype: str  # that the body of the model computes in
    autocast: str | None
    float32_head: bool
    adapters: dict[str, dict[str, Any]]  # the config of each active one
    parameters: dict[str, tuple[str, list[int]]]  # dtype and shape
    buffers: dict[str, tuple[str, list[int]]]
    adapters_only: bool

    def check_dtype(self, engines: str) -> None:
        if self.autocast not in (None, self.dtype):
            raise ValueError(
                f"The trainer runs {self.dtype} weights under {self.autocast} autocast, which no "
                f"engine can match. Load the trainer's model and the engine in {self.autocast}, "
                f"or turn autocast off and load both in {self.dtype}."
            )
        if self.dtype != engines:
            raise ValueError(
                f"The trainer computes in {self.dtype}, and the engine in {engines}. Load the "
                f"trainer's model in {engines}, or the engine in {self.dtype}."
            )


def plain_name(name: str) -> str:
    return _WRAPPING.sub("", name)


def adapter_of(name: str) -> str | None:
    """The name of the PEFT adapter that a tensor belongs to."""
    found = _ADAPTED.search(name)
    return found[1] if found else None


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


def text_tensors(root: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and buffers that text goes through. A tied one has its first name."""
    parts = [root]
    if root.config.get_text_config() is not root.config:
        parts = [root.get_decoder(), root.get_output_embeddings()]
    used = {id(x) for part in parts for x in (*part.parameters(), *part.buffers())}
    parameters, buffers = (
        {plain_name(name): x for name, x in named(root) if id(x) in used}
        for named in (nn.Module.named_parameters, nn.Module.named_buffers)
    )
    return parameters, buffers
