"""A plug-in's own settings, which a host carries as `{"attnpin": {...}}`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from attnpin.distributed.pins import policy_of
from attnpin.records.errors import InvarianceError
from attnpin.records.policy import Policy

_TYPES: dict[str, type] = {"lock": str, "adapter": str, "autocast": bool}
_TYPES |= {"banned_tokens": list, "require_proof": bool}


class Options(NamedTuple):
    lock: str | None = None  # a lock file that the engine must match
    adapter: str | None = None  # a saved LoRA adapter, which is applied unmerged
    autocast: bool = False  # to the model's own dtype
    banned_tokens: list[int] | None = None
    require_proof: bool = False  # of every change to the weights, before the engine samples again

    def check_dtypes(self, dtype: torch.dtype, head_dtype: torch.dtype) -> None:
        if head_dtype not in (dtype, torch.float32):
            raise ValueError(f"head_dtype is {head_dtype}; it must be float32 or the model's own.")
        if self.autocast and dtype == torch.float32:
            raise ValueError("attnpin's options ask for autocast, which needs a 16-bit dtype.")

    def pin_with(self, pin: Callable[..., nn.Module], model: nn.Module) -> None:
        """`pin` is `attnpin.pin`, which lies above this layer."""
        policy = policy_of(
            pin(model, None if self.lock else Policy(invariant=True), lock=self.lock)
        )
        if policy is None or not policy.invariant:
            raise InvarianceError(
                f"{self.lock} was written without invariant=True, so no engine can equal its "
                "model. Pin the model with Policy(invariant=True), and write the lock file again."
            )

    @staticmethod
    def read(extras: Any, setting: str) -> "Options":
        """`setting` is the host's name for `extras`."""
        given = extras.get("attnpin", {}) if isinstance(extras, dict) else {}
        if not isinstance(given, dict) or not all(
            isinstance(value, _TYPES.get(name, ())) for name, value in given.items()
        ):
            raise ValueError(
                f"{setting}['attnpin'] is {given!r}. It takes a dict with any of 'lock' "
                "and 'adapter' (paths, as strings), 'banned_tokens' (a list of ids), and "
                "'autocast' and 'require_proof' (true or false)."
            )
        return Options(**given)
