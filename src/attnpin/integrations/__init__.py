"""Adapters for other libraries. Each imports its library only when used."""

from importlib import import_module
from types import ModuleType

_ADAPTERS = ("flash_attn", "megatron", "torchtitan", "transformers", "trl", "vllm")


def __getattr__(name: str) -> ModuleType:
    if name not in _ADAPTERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")


ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}  # each package, and its host's name
