"""One attention call for PyTorch: explained, pinned, bit-identical in training and inference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnpin import integrations
from attnpin.dispatch.api import Attention, attention, explain
from attnpin.dispatch.recording import record
from attnpin.dispatch.selection import Decision
from attnpin.padding import pad, unpad
from attnpin.records.errors import BackendError, InvarianceError
from attnpin.records.policy import Policy

if TYPE_CHECKING:
    from attnpin import ops as ops
    from attnpin.distributed.accumulating import accumulating as accumulating
    from attnpin.distributed.clipping import clip_grad_norm_ as clip_grad_norm_
    from attnpin.distributed.digest import weights_digest as weights_digest
    from attnpin.invariance.compiling import compile as compile
    from attnpin.ops.logprobs import logprobs as logprobs
    from attnpin.parity.lock import write_lock as write_lock
    from attnpin.parity.ranks import check_ranks as check_ranks
    from attnpin.parity.verify import verify as verify
    from attnpin.pinning import pin as pin
    from attnpin.pinning import unpin as unpin
    from attnpin.rl import rollout as rollout
    from attnpin.rl import score as score

# Imported on first use, so that `import attnpin` loads no optional package.
_LAZY = {
    "accumulating": "attnpin.distributed.accumulating",
    "check_ranks": "attnpin.parity.ranks",
    "clip_grad_norm_": "attnpin.distributed.clipping",
    "compile": "attnpin.invariance.compiling",
    "logprobs": "attnpin.ops.logprobs",
    "parallelize": "attnpin.hf.parallel",
    "pin": "attnpin.pinning",
    "rollout": "attnpin.rl",
    "score": "attnpin.rl",
    "unpin": "attnpin.pinning",
    "verify": "attnpin.parity.verify",
    "weights_digest": "attnpin.distributed.digest",
    "write_lock": "attnpin.parity.lock",
}

# Without the lazy names: `import *` would load transformers, and hide the built-in `compile`.
__all__ = [
    "Attention",
    "BackendError",
    "Decision",
    "InvarianceError",
    "Policy",
    "attention",
    "explain",
    "integrations",
    "pad",
    "record",
    "unpad",
]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("attnpin.ops")
    if name not in _LAZY:
        raise AttributeError(f"module 'attnpin' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY, "ops"})
