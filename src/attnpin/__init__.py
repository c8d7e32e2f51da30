"""One attention call for PyTorch: explained, pinned, bit-identical in training and inference."""

from importlib import import_module
from typing import Any

from attnpin.dispatch.api import Attention, attention, explain
from attnpin.dispatch.recording import record
from attnpin.dispatch.selection import Decision
from attnpin.padding import pad, unpad
from attnpin.records.errors import BackendError, InvarianceError
from attnpin.records.policy import Policy

# Imported on first use, so that `import attnpin` loads no optional package.
_LAZY = {
    "compile": "attnpin.integrations.transformers",
    "logprobs": "attnpin.invariant.logprobs",
    "pin": "attnpin.integrations.transformers",
    "unpin": "attnpin.integrations.transformers",
    "verify": "attnpin.parity.verify",
}

__all__ = [
    "Attention",
    "BackendError",
    "Decision",
    "InvarianceError",
    "Policy",
    "attention",
    "explain",
    "pad",
    "record",
    "unpad",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'attnpin' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
