"""Sleep mode on a CPU. As on a GPU, memory is given back and keeps its addresses."""

import ctypes
import mmap
from typing import Any

from torch import is_tensor


class Sleeping:
    """Level 1 frees the cache, since the weights have nowhere to go. Level 2 frees them too."""

    model_config: Any
    model_runner: Any

    def sleep(self, level: int = 1) -> None:
        if not self.model_config.enable_sleep_mode:
            return
        model = self.model_runner.get_model()
        for held in (layer.kv_cache for layer in model.body.caches.layers):
            for storage in (x.untyped_storage() for x in ([held] if is_tensor(held) else held)):
                _release(storage.data_ptr(), storage.nbytes())
        for weight in model.parameters() if level == 2 else ():
            if weight.is_contiguous():  # not its storage, which a mapped file shares with buffers
                _release(weight.data_ptr(), weight.nbytes)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """A page comes back when it is next touched, without what it held."""


def _release(start: int, size: int) -> None:
    """The whole pages within those bytes."""
    start, end = start + -start % mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
