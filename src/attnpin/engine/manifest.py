"""What a trainer says of an update before it sends any tensor, and the names that both use."""

import re
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnpin.compat.torch import WRAPPED

# What wrappers add to a tensor's name, and what a vision model puts before its text model's.
_WRAPPING = re.compile(
    r"^base_model\.model\.|(?<![^.])("
    # Adapters on two stacks of one layer's experts differ only in how deep they are wrapped.
    r"base_layer(?!(\.base_layer)*\.lora_)|"
    + "|".join(("original_module", "token_adapter", "language_model", *WRAPPED))
    + r")\."
)
_ADAPTED = re.compile(r"\.(?:lora_\w+|modules_to_save|trainable_tokens_\w+)\.([^.]+)")


class Manifest(NamedTuple):
    dtype: str  # of the weights in the body of the model
    autocast: str | None
    float32_head: bool
    adapters: dict[str, dict[str, Any]]  # see `adapters.described`
    parameters: dict[str, tuple[str, list[int]]]  # dtype and shape, of those left unsent too
    buffers: dict[str, tuple[str, list[int]]]
    settings: dict[str, Any]  # of the text model's config
    setup: dict[str, Any]  # see `setup.computed_with`; empty if the trainer isn't invariant
    unsent: dict[str, int]  # the checksum of each parameter that the engine should have already
    banned_tokens: list[int] | None = None  # those that the trainer's logprobs leave out
    version: str | None = None  # what marks the tokens that these weights draw

    def stating(self, banned_tokens: Any, version: int | str | None) -> "Manifest":
        """With what a trainer says apart from its model."""
        if isinstance(version, bool) or not isinstance(version, (int, str, type(None))):
            raise TypeError(f"version is {version!r}. Pass a string, or the number of the step.")
        try:
            ids = None if banned_tokens is None else sorted(set(map(index, banned_tokens)))
        except TypeError:
            raise TypeError("banned_tokens must be a list, range or tensor of integers.") from None
        return self._replace(banned_tokens=ids, version=None if version is None else str(version))

    @property
    def sent(self) -> dict[str, tuple[str, list[int]]]:
        return self.buffers | {k: x for k, x in self.parameters.items() if k not in self.unsent}

    def check_dtype(self, engines: str) -> None:
        computes = self.autocast or self.dtype
        if self.dtype not in (computes, "torch.float32"):
            raise ValueError(
                f"The trainer runs {self.dtype} weights under {self.autocast} autocast, which no "
                "engine can match. Load the trainer's model in float32, or turn autocast off."
            )
        if engines not in (computes, self.dtype):
            masters = f", or keep float32 weights and run it under {engines} autocast"
            raise ValueError(
                f"The trainer computes in {computes}, and the engine in {engines}. Load the engine "
                f"in {computes}, or the trainer's model in {engines}"
                f"{masters * (engines != 'torch.float32')}."
            )


def plain_name(name: str) -> str:
    return _WRAPPING.sub("", name)


def adapter_of(name: str) -> str | None:
    """The name of the PEFT adapter that a tensor belongs to."""
    found = _ADAPTED.search(name)
    return found[1] if found else None


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


def text_modules(root: Any) -> set[nn.Module]:
    """Those that text goes through."""
    parts = [root]
    if root.config.get_text_config() is not root.config:
        parts = [root.get_decoder(), root.get_output_embeddings()]
    return {module for part in parts for module in part.modules()}


def text_tensors(root: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Their parameters and buffers. A tied one has its first name."""
    tables = [table for m in text_modules(root) for table in (m._parameters, m._buffers)]
    used = {id(x) for table in tables for x in table.values()}
    parameters, buffers = (
        {plain_name(name): x for name, x in named(root) if id(x) in used}
        for named in (nn.Module.named_parameters, nn.Module.named_buffers)
    )
    return parameters, buffers
