"""What every backend provides."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from attnpin.backends.limits import Limit
from attnpin.records.call import Call
from attnpin.records.request import Request


class Installation(NamedTuple):
    version: str | None = None
    problem: str | None = None  # why it can't be used here
    remedy: str | None = None


class Backend(ABC):
    """Stateless: one instance serves every model and thread."""

    name: ClassVar[str]
    summary: ClassVar[str]
    limits: ClassVar[tuple[Limit, ...]]
    # "probed": its settings allow invariance, and a self-test must pass on the device first.
    invariance: ClassVar[Literal["by construction", "probed", "never"]]
    # Device types on which the conformance suite has run it, on real hardware.
    run_on: ClassVar[tuple[str, ...]] = ()
    # True if `run` itself rejects bad index values; otherwise the dispatcher checks them first.
    checks_indices: ClassVar[bool] = False

    def installation(self) -> Installation:
        """Look for the kernel on this machine. May be slow; never raises."""
        return Installation(version=str(torch.__version__))

    def objections(self, request: Request) -> list[str]:
        """Why this backend can't run `request`. A pure function."""
        return [reason for limit in self.limits if (reason := limit.objection(request))]

    @abstractmethod
    def run(self, call: Call, request: Request) -> tuple[Tensor, Tensor | None]:
        """Return `out`, and `lse` if the call asks. Differentiable, and traceable by Dynamo."""
