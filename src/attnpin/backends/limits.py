"""Limits as data. Selection, error messages and the docs' table all read the same rows."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

import torch

from attnpin.records.request import Request


def show(value: Any) -> str:
    if isinstance(value, tuple):
        return ".".join(map(str, value))
    return str(value).removeprefix("torch.")


class Allowed(Protocol):
    def __contains__(self, value: Any) -> bool: ...


class OneOf:
    def __init__(self, *values: Any) -> None:
        self.values = values

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def __str__(self) -> str:
        return " or ".join(map(show, self.values))


@dataclass(frozen=True)
class Between:
    """Inclusive at both ends."""

    low: Any
    high: Any

    def __contains__(self, value: Any) -> bool:
        return bool(self.low <= value <= self.high)

    def __str__(self) -> str:
        return f"{show(self.low)} to {show(self.high)}"


@dataclass(frozen=True)
class AtLeast:
    low: Any

    def __contains__(self, value: Any) -> bool:
        return bool(value >= self.low)

    def __str__(self) -> str:
        return f"at least {show(self.low)}"


OFF = OneOf(False)
HALF_FLOATS = OneOf(torch.float16, torch.bfloat16)
FLOATS = OneOf(torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class When:
    """The requests that a limit applies to, in words and as a test."""

    words: str
    holds: Callable[[Request], bool]

    def __and__(self, other: "When") -> "When":
        return When(f"{self.words} {other.words}", lambda r: self.holds(r) and other.holds(r))


IN_TRAINING = When("in training", lambda r: r.training)
IF_DETERMINISTIC = When("when deterministic", lambda r: r.deterministic)
IF_INVARIANT = When("when invariant", lambda r: r.invariant)
WITH_DROPOUT = When("with dropout", lambda r: r.dropout)
ON_CPU = When("on a CPU", lambda r: r.device.type == "cpu")
ON_GPU = When("on a GPU", lambda r: r.device.type == "cuda")


@dataclass(frozen=True)
class Limit:
    field: str  # of Request; dots reach into its device
    allowed: Allowed
    why: str
    when: When | None = None

    def objection(self, request: Request) -> str | None:
        value = attrgetter(self.field)(request)
        if value in self.allowed or (self.when and not self.when.holds(request)):
            return None
        if self.field in _OF_GPUS and request.device.type != "cuda":
            return None
        if self.allowed is OFF:
            return f"{self.rule}: {self.why}"
        return f"{self.field} is {show(value)}, needs {self.allowed}{self._scope}: {self.why}"

    @property
    def rule(self) -> str:
        """The limit in words, without its reason."""
        if self.allowed is OFF:
            return f"{'not' if self.field in _ADJECTIVES else 'no'} {self.field}{self._scope}"
        return f"{self.field} {self.allowed}{self._scope}"

    @property
    def _scope(self) -> str:
        return f" {self.when.words}" if self.when else ""


_ADJECTIVES = ("deterministic", "invariant", "grouped", "causal")
_OF_GPUS = ("device.capability", "device.cudnn_version")


def widths(most: int, why: str, when: When | None = None) -> tuple[Limit, Limit]:
    """One bound on both the head dimension and the value dimension."""
    allowed = Between(1, most)
    return Limit("head_dim", allowed, why, when), Limit("value_dim", allowed, why, when)
