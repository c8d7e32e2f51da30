"""Sleep mode on a CPU. As on a GPU, memory is given back and keeps its addresses."""

import ctypes
import mmap
from collections.abc import Iterable
from typing import Any

from torch import Tensor


class Sleeping:
    """Level 1 frees the cache, since the weights have nowhere to go. Level 2 frees them too."""

    model_config: Any
    model_runner: Any

    def sleep(self, level: int = 1) -> None:
        if not self.model_config.enable_sleep_mode:
            return
        model = self.model_runner.get_model()
        for held in (layer.kv_cache for layer in model.body.caches.layers):
            _release([held] if isinstance(held, Tensor) else held)
        if level == 2:
            _release(model.parameters())

    def wake_up(self, tags: list[str] | None = None) -> None:
        """A page comes back when it is next touched, without what it held."""


def _release(tensors: Iterable[Tensor]) -> None:
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for storage in (x.untyped_storage() for x in tensors):
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE  # its whole pages
        if start < end:
            advise(start, end - start, mmap.MADV_DONTNEED)
