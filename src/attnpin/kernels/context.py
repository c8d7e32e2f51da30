"""What the kernels know of the pass that this thread is running."""

from typing import Any

from attnpin.records.threads import PerThread, Setting


class _Context(PerThread):
    kernels: str | None = None  # the set that a pin chose in place of the device's default
    indices: dict[Any, Any] | None = None  # see `fixed_indices`
    core: Any = None  # stands in for the CPU core while a replay is recorded
    rows: Any = None  # inside `attnpin.accumulating`, the tokens of this part of the pass
    watched = False  # by `graphs.capture`


context = _Context()


def fixed_indices() -> Setting:
    """Lets the layers of one pass share what a kernel works out from lengths, masks and pages.

    The caller promises one stream, and no write to a tensor that attention takes as an index.
    Open it inside the function that a CUDA graph captures, so that each replay builds them anew.
    """
    return Setting(context, indices={})
