"""verl has no platform for a CPU. It imports this one by VERL_USE_EXTERNAL_MODULES."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from verl.plugin.platform import PlatformRegistry
from verl.plugin.platform.platform_cuda import PlatformCUDA

from attnpin.compat import verl as internals


def _nothing(*_: Any, **__: Any) -> int:
    return 0


_IDLE = ("empty_cache", "synchronize", "set_device", "memory_allocated", "memory_reserved")
_IDLE += ("max_memory_allocated", "max_memory_reserved")  # type: ignore[assignment]


@PlatformRegistry.register("cpu")
class Platform(PlatformCUDA):
    """Ray is told that each rank has a GPU, and nothing uses it."""

    device_name = "cpu"
    device_module = SimpleNamespace(
        **dict.fromkeys(_IDLE, _nothing),
        is_available=lambda: False,
        mem_get_info=lambda: (0, 0),
        get_device_name=lambda: "CPU",
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
    )
    set_allocator_settings = is_ipc_supported = _nothing

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"

    def nvtx_range(self, message: str) -> Any:
        return nullcontext()


internals.do_without_accelerator()
