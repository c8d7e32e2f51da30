"""Fold the environment into a policy."""

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from attnpin.backends.registry import BACKENDS
from attnpin.compat.dynamo import constant
from attnpin.records.names import AUTO, BACKEND_NAMES, FAMILIES, members
from attnpin.records.policy import Policy, canonical, exclusions

BACKEND_NAMES.update(BACKENDS)

# TransformerEngine's switches, and what each rules out on CUDA when it is off.
NVTE_SWITCHES = {
    "NVTE_FLASH_ATTN": FAMILIES["flash"],
    "NVTE_FLASH_ATTN_V2": ("flash2",),
    "NVTE_FLASH_ATTN_V3": ("flash3",),
    "NVTE_FLASH_ATTN_V4": ("flash4",),
    "NVTE_FUSED_ATTN": ("cudnn",),
    "NVTE_UNFUSED_ATTN": ("reference",),
}
NONDETERMINISM = "NVTE_ALLOW_NONDETERMINISTIC_ALGO"
NO_AUTOTUNE = "DISABLE_TORCHTITAN_FLEX_MAX_AUTOTUNE"
_SWITCHES = (
    "ATTNPIN_DETERMINISTIC",
    "ATTNPIN_INVARIANT",
    *NVTE_SWITCHES,
    NONDETERMINISM,
    NO_AUTOTUNE,
)
VARIABLES = ("ATTNPIN_BACKEND", "ATTNPIN_EXCLUDE", *_SWITCHES)

_ENCODED = tuple(map(os.fsencode, VARIABLES))
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")
_warned: set[str] = set()


class Resolved(NamedTuple):
    """A policy with nothing left unset. Holds only plain values, which Dynamo guards by value."""

    backends: tuple[str, ...]  # names, families or "auto", in order of preference
    exclude: tuple[str, ...]  # by the code
    deterministic: bool
    invariant: bool
    autotune: bool
    from_variable: bool  # `backends` came from ATTNPIN_BACKEND
    # What variables rule out: (backend, the variable as set, device type or "" for all).
    switched_off: tuple[tuple[str, str, str], ...]

    @property
    def policy(self) -> Policy:
        """The same as a `Policy`, less what variables rule out."""
        return Policy(
            self.backends,
            exclude=self.exclude,
            deterministic=self.deterministic,
            invariant=self.invariant,
        )

    @property
    def pin(self) -> str:
        """What asked for these backends, for messages."""
        names = ",".join(self.backends)
        return f"ATTNPIN_BACKEND={names}" if self.from_variable else f"backend={names!r}"


PolicyLike = Policy | Resolved | str | Sequence[str] | None

_UNSAID = Policy()


def resolve(policy: PolicyLike = None) -> Resolved:
    """Read the environment now, and let it supply whatever `policy` leaves unset."""
    if isinstance(policy, Resolved):
        return policy
    said = as_policy(policy)
    if torch.compiler.is_dynamo_compiling():
        fields, error = _resolve_traced(
            said.backend, said.exclude, said.deterministic, said.invariant
        )
        if error:
            raise ValueError(error)
        return Resolved(*fields)
    return _fold(said, _values())


def as_policy(policy: PolicyLike) -> Policy:
    if policy is None:
        return _UNSAID
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, Resolved):
        return policy.policy
    if isinstance(policy, (str, list, tuple)):
        return Policy(policy)
    raise TypeError(
        f"policy is {policy!r}; it must be an attnpin.Policy, a backend's name, or a list of names."
    )


def variables_in_force() -> dict[str, str]:
    """The variables that selection reads and that are set."""
    return _cleaned(_values())


def ignored_switches() -> list[str]:
    """A message for each switch that is set to something other than on or off."""
    switches = {name: x for name, x in variables_in_force().items() if name in _SWITCHES}
    return [_ignored(name, x) for name, x in switches.items() if x.lower() not in _ON + _OFF]


def warn_once(message: str, detail: str = "") -> None:
    if message not in _warned:
        _warned.add(message)
        warn(message + detail)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=_callers_level())


def _callers_level() -> int:
    """The `stacklevel` that blames the nearest line that is neither attnpin's nor torch's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    return 1 + sum(1 for _ in takewhile(("attnpin", "torch").__contains__, packages))


def _values() -> tuple[str | bytes | None, ...]:
    """Each variable's value. Read at every bare call."""
    # os.environ.get raises and catches two KeyErrors for an unset variable, which for all of
    # these costs more than the rest of the call. The dictionary behind it answers at once.
    stored = getattr(os.environ, "_data", None)
    if stored is None or not os.supports_bytes_environ:
        return tuple(map(os.environ.get, VARIABLES))
    return tuple(map(stored.get, _ENCODED))


@constant
def _resolve_traced(
    backend: Any, exclude: Any, deterministic: bool | None, invariant: bool | None
) -> tuple[tuple[Any, ...], str]:
    # An error raised here would surface as Dynamo's own, so it travels back as a value.
    try:
        policy = Policy(backend, exclude=exclude, deterministic=deterministic, invariant=invariant)
        return tuple(resolve(policy)), ""
    except ValueError as error:
        return (), str(error)


@lru_cache(maxsize=256)
def _fold(policy: Policy, values: tuple[str | bytes | None, ...]) -> Resolved:
    variables = _cleaned(values)
    backends = canonical(policy.backend or variables.get("ATTNPIN_BACKEND", ()), "ATTNPIN_BACKEND")
    deterministic, invariant = _promises(policy, variables)
    return Resolved(
        backends=backends or (AUTO,),
        exclude=tuple(policy.exclude),
        deterministic=deterministic,
        invariant=invariant,
        autotune=not _switch(variables, NO_AUTOTUNE),
        from_variable=policy.backend is None and bool(backends),
        switched_off=_switched_off(variables),
    )


def _cleaned(values: tuple[str | bytes | None, ...]) -> dict[str, str]:
    stripped = (os.fsdecode(value or "").strip(" \t\r\n'\"") for value in values)
    return {name: value for name, value in zip(VARIABLES, stripped, strict=True) if value}


def _switch(variables: dict[str, str], name: str) -> bool | None:
    value = variables.get(name)
    if value is None:
        return None
    if value.lower() not in _ON + _OFF:
        warn_once(_ignored(name, value))
        return None
    return value.lower() in _ON


def _ignored(name: str, value: str) -> str:
    return (
        f"{name}={value} is neither on nor off, so it is ignored. "
        "Use 1/0, true/false, yes/no or on/off."
    )


def _promises(policy: Policy, variables: dict[str, str]) -> tuple[bool, bool]:
    """Whether the policy is deterministic, and whether invariant."""
    deterministic = _switch(variables, "ATTNPIN_DETERMINISTIC")
    invariant = _switch(variables, "ATTNPIN_INVARIANT")
    demanded = _switch(variables, NONDETERMINISM) is False
    if policy.invariant is not None:
        invariant = policy.invariant
    elif invariant and policy.deterministic is False:
        warn_once("ATTNPIN_INVARIANT is on, but the code says deterministic=False, which wins.")
        invariant = False
    elif invariant and policy.deterministic is None and deterministic is False:
        raise ValueError(
            "ATTNPIN_INVARIANT is on, which implies determinism, but ATTNPIN_DETERMINISTIC is off. "
            "Unset one of the two."
        )
    if policy.deterministic is not None:
        return policy.deterministic, bool(invariant)
    return bool(deterministic or demanded or invariant), bool(invariant)


def _switched_off(variables: dict[str, str]) -> tuple[tuple[str, str, str], ...]:
    listed = variables.get("ATTNPIN_EXCLUDE", "")
    everywhere = [
        (backend, f"ATTNPIN_EXCLUDE={listed}", "")
        for name in exclusions(listed, "ATTNPIN_EXCLUDE")
        for backend in members(name)
    ]
    on_cuda = [
        (backend, f"{name}={variables[name]}", "cuda")
        for name, backends in NVTE_SWITCHES.items()
        if _switch(variables, name) is False
        for backend in backends
    ]
    return (*everywhere, *on_cuda)
