"""Which backend runs a request: a pure function of the request, the policy and the machine."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from attnpin.backends.base import Backend, Installation
from attnpin.backends.limits import show
from attnpin.backends.registry import BACKENDS, order
from attnpin.dispatch.environment import Resolved
from attnpin.records.names import AUTO, members
from attnpin.records.request import Request

_NO_DROPOUT = "no dropout under an invariant policy: a token's random draws depend on its batch"
_NOT_INVARIANT = "not invariant: its order of sums depends on the batch"


class Machine(Protocol):
    """What selection needs to know that no record says. Asked only when it matters."""

    def installation(self, backend: Backend) -> Installation: ...

    def self_test(self, backend: Backend, request: Request) -> str | None:
        """What the invariance self-test found wrong, if anything."""


@dataclass(frozen=True)
class Decision:
    """Which backend runs a call, and why the others don't. Prints as a table."""

    backend: str | None  # None if no permitted backend fits
    rejected: dict[str, list[str]]
    alternatives: tuple[str, ...]  # others that would run it if pinned, given a passed self-test
    request: Request

    def __str__(self) -> str:
        width = max(map(len, BACKENDS)) + 2
        lines = [summary(self.request), ""]
        for name in order(self.request):
            verdict = (
                "chosen"
                if name == self.backend
                else "rejected"
                if name in self.rejected
                else "fits"
            )
            reasons = "\n".join(self.rejected.get(name, ()))
            reasons = textwrap.indent(reasons, " " * (width + 10)).lstrip()
            lines.append(f"{name:<{width}}{verdict:<10}{reasons}".rstrip())
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Decision {self.backend}: {summary(self.request)}>"

    def as_json(self) -> dict[str, Any]:
        request = self.request._asdict()
        request |= {"device": self.request.device._asdict(), "dtype": show(self.request.dtype)}
        return {
            "backend": self.backend,
            "rejected": self.rejected,
            "alternatives": list(self.alternatives),
            "request": request,
        }


def summary(request: Request) -> str:
    """One line, such as "cpu, float32, dense, head_dim 64, causal, training"."""
    words = [request.device.name or request.device.type, show(request.dtype), request.layout]
    words.append(f"head_dim {request.head_dim}")
    if request.value_dim != request.head_dim:
        words.append(f"value_dim {request.value_dim}")
    flags = request._asdict().items()
    return ", ".join(words + [name for name, on in flags if on is True and name != "autotune"])


def choose(request: Request, policy: Resolved, machine: Machine) -> str | None:
    """The first permitted backend with no objection. Looks at no backend further than it must."""
    # An invariant choice must be the same in sampling and training, whatever their layouts.
    basis = request.steady() if request.invariant else request
    for name in wanted(request, policy):
        if not exclusions(name, request, policy) and _fits(name, basis, machine):
            return name if basis is request or _fits(name, request, machine) else None
    return None


def decide(request: Request, policy: Resolved, machine: Machine) -> Decision:
    """`choose`, with every backend's reasons."""
    chosen, asked_for = choose(request, policy, machine), wanted(request, policy)
    tried = asked_for if chosen is None else asked_for[: asked_for.index(chosen)]
    rejected, alternatives = {}, []
    for name in order(request):
        if name == chosen:
            continue
        reasons = exclusions(name, request, policy)
        # A self-test takes seconds, so it is spared a backend that selection never reached.
        reached = name in tried and not reasons
        reasons += _objections(BACKENDS[name], request, machine, tested=reached)
        if not reasons:
            alternatives.append(name)
            if name not in asked_for:
                reasons.append(f"fits, but {policy.pin} doesn't ask for it")
            elif chosen is None:
                reasons.append("fits, but an invariant policy never changes backend for one call")
        if reasons:
            rejected[name] = reasons
    return Decision(chosen, rejected, tuple(alternatives), request)


def refusal(decision: Decision, policy: Resolved) -> str:
    """The message of the `BackendError` for a decision with no backend."""
    subject = "No backend" if policy.backends == (AUTO,) else f"Nothing that {policy.pin} permits"
    lines = [f"{subject} can run this call ({summary(decision.request)})."]
    for name in wanted(decision.request, policy):
        lines += [f"  {name}: {reason}" for reason in decision.rejected[name]]
    if decision.alternatives:
        lines.append(f"Backends that would work, if pinned: {', '.join(decision.alternatives)}.")
    else:
        lines.append("No other backend would work. Change the call, or relax the policy.")
    return "\n".join(lines)


def wanted(request: Request, policy: Resolved) -> list[str]:
    """The backends that the policy names, most preferred first."""
    ranked = order(request)
    names = (
        name
        for asked in policy.backends
        for name in ranked
        if asked == AUTO or name in members(asked)
    )
    return list(dict.fromkeys(names))


def exclusions(name: str, request: Request, policy: Resolved) -> list[str]:
    reasons = [f"excluded by exclude={item!r}" for item in policy.exclude if name in members(item)]
    return reasons + [
        f"excluded by {setting}"
        for backend, setting, device_type in policy.switched_off
        if backend == name and device_type in ("", request.device.type)
    ]


def _fits(name: str, request: Request, machine: Machine) -> bool:
    return next(_objections(BACKENDS[name], request, machine), None) is None


def _objections(
    backend: Backend, request: Request, machine: Machine, tested: bool = True
) -> Iterator[str]:
    """Cheapest first: looking for a backend imports its package, and a self-test runs it."""
    limits = backend.objections(request) or _invariance_limits(backend, request)
    yield from limits
    installation = machine.installation(backend)
    if installation.problem:
        remedy = f" ({installation.remedy})" if installation.remedy else ""
        yield f"unavailable: {installation.problem}{remedy}"
    elif tested and not limits and request.invariant and backend.invariance == "probed":
        failure = machine.self_test(backend, request)
        if failure:
            yield f"failed the invariance self-test: {failure}"


def _invariance_limits(backend: Backend, request: Request) -> list[str]:
    """What holds for every backend, whether or not its own limits say so."""
    if request.invariant and backend.invariance == "never":
        return [_NOT_INVARIANT]
    return [_NO_DROPOUT] if request.invariant and request.dropout else []
