"""Lets the layers of one pass share what a kernel works out from lengths, masks and pages."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Shared(threading.local):
    found: dict[Any, Any] | None = None


shared = _Shared()


@contextmanager
def fixed_indices() -> Iterator[None]:
    """The caller promises one stream, and no write to a tensor that attention takes as an index.

    Open it inside the function that a CUDA graph captures, so that each replay builds them anew.
    """
    outer, shared.found = shared.found, {}
    try:
        yield
    finally:
        shared.found = outer
