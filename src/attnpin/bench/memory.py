"""Peak memory as the operating system sees it, which includes the C++ core's scratch space."""

import ctypes
import gc
import re
from pathlib import Path

from attnpin.bench.work import Run


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    if found is None:
        raise OSError(f"/proc/self/status has no {field}")
    return 1024 * int(found[1])


def peak_bytes(run: Run) -> int | None:
    """How far one run raises resident memory, results included. None without Linux and glibc."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the run would reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status_bytes("VmRSS")
    except (OSError, AttributeError):
        return None
    run()
    return max(0, _status_bytes("VmHWM") - before)
