"""Lets a recorder see the calls that go straight to the CPU core, past torch's dispatcher."""

import threading
from typing import Any


class _Recorder(threading.local):
    core: Any = None  # stands in for the core while this thread records


recorder = _Recorder()

# The operators whose Python reads no tensor's values, so that its calls of the core can be repeated
# as they are. A recorder runs any other afresh each time.
REPEATABLE = frozenset(
    {"linear", "batched_matmul", "norm", "activation", "row_sum"}
    | {"cpu_attention", "scan", "causal_conv1d"}
)
