"""Limits as data. Selection, error messages and the docs' table all read the same rows."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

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


OFF = OneOf(False)


@dataclass(frozen=True)
class When:
    """The requests that a limit applies to, in words and as a test."""

    words: str
    holds: Callable[[Request], bool]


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
        scope = f" {self.when.words}" if self.when else ""
        if self.allowed is OFF:
            return f"no {self.field}{scope}: {self.why}"
        return f"{self.field} is {show(value)}, needs {self.allowed}{scope}: {self.why}"
