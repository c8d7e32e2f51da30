"""vLLM as the sampler. The plug-in itself is switched on by ATTNPIN_VLLM=1."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnpin.integrations.vllm.clients import update_weights

__all__ = ["update_weights"]


def __getattr__(name: str) -> Any:
    # vLLM imports this package while it is itself half imported, to find its platform.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.clients"), name)
