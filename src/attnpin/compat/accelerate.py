"""Where accelerate keeps what it does to a module."""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn


def is_placed(module: nn.Module) -> bool:
    """Whether a `device_map` moves its weights or inputs."""
    return "_hf_hook" in vars(module)


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds its forward beneath any such hook."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def unprepared_forward(module: nn.Module) -> Any:
    """What `Accelerator.prepare` put its autocast round, if it did."""
    return vars(module).get("_original_forward")


def prepared_autocast() -> AbstractContextManager[Any]:
    from accelerate.utils import get_mixed_precision_context_manager

    return get_mixed_precision_context_manager(native_amp=True)
