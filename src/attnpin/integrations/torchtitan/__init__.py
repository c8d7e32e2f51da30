"""Pin torchtitan's models: their attention alone, or all of them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

try:
    from torchtitan.config.override import derive, override
    from torchtitan.models.common.attention import VarlenAttention
except ImportError as error:
    raise ImportError(
        f"This integration needs torchtitan, which can't be imported ({error}). "
        "Install it with: pip install torchtitan==0.3.0 triton"
    ) from error

from attnpin.integrations.torchtitan.attention import (
    PinConverter,
    PinnedAttention,
    _Attention,  # noqa: F401 (released pickles name these two here)
    _pinning,  # noqa: F401
    pinned_spec,
)
from attnpin.records.policy import Policy

if TYPE_CHECKING:
    from attnpin.integrations.torchtitan.jobs import (
        invariant_config,
        invariant_spec,
        transformers_config,
    )

__all__ = [
    "PinConverter",
    "PinnedAttention",
    "invariant_config",
    "invariant_spec",
    "pinned",
    "pinned_spec",
    "transformers_config",
]


# torchtitan knows an override by the module that defines it.
@override(target=VarlenAttention.Config, description="Attention through attnpin")
def pinned(config: Any, **policy: Any) -> PinnedAttention.Config:
    """For `--override.imports attnpin.integrations.torchtitan.pinned`. Takes `Policy`'s fields."""
    return derive(config, PinnedAttention.Config, policy=Policy(**policy))


def __getattr__(name: str) -> Any:
    # These need transformers, which torchtitan doesn't.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.jobs"), name)
