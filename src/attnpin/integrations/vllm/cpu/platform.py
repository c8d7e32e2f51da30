"""vLLM's CPU platform, without the compiled code that only a CPU build has."""

import os
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform

from attnpin.compat.vllm import is_unset

_CACHE_BYTES = 2 * 2**30  # vLLM would take most of the machine's memory
_VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM finds an address by connecting to a public one
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # OpenMP's threads don't survive a fork
}


def is_interpreted() -> bool:
    from vllm.triton_utils import HAS_TRITON

    return HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"


class Platform(CpuPlatform):
    simple_compile_backend = "eager"  # for the sampler's small functions

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """With float32 first, dtype="auto" keeps a float32 checkpoint as it is."""
        return [torch.float32, torch.bfloat16, torch.float16]

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        """The other runner is the one that a GPU uses. Triton's interpreter can run it here."""
        return not is_interpreted()

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Only a compiler needs the operator, and calling it costs time."""
        from vllm.config import CompilationMode, get_current_vllm_config

        return get_current_vllm_config().compilation_config.mode != CompilationMode.NONE

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        if is_unset(vllm_config.compilation_config.mode):  # compiling a real model takes minutes
            vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        for name, value in _VARIABLES.items():
            os.environ.setdefault(name, value)
        cache = vllm_config.cache_config
        if space := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            cache.kv_cache_memory_bytes = int(space) * 2**30
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or _CACHE_BYTES
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.compilation_config.compile_sizes = []

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """A GPU's small pages, which share more of a prefix than vLLM's CPU kernels allow."""
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)
