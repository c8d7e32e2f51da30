"""What the user asks of selection."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from attnpin.compat.dynamo import constant
from attnpin.records.names import AUTO, members, spelling, unknown_name

_spelling = constant(spelling)
_unknown_name = constant(unknown_name)


@dataclass(frozen=True)
class Policy:
    """Which backends may run, and what they must promise. `None` leaves it to the environment.

    Args:
        backend: a backend, a family ("flash", "sdpa"), "auto", or a list in order of preference.
        exclude: backends or families that must not run.
        deterministic: the same bits on every run, backward included.
        invariant: a token's bits depend only on the tokens it sees. Implies `deterministic`.
    """

    backend: str | Sequence[str] | None = None
    _: KW_ONLY
    exclude: str | Sequence[str] = ()
    deterministic: bool | None = None
    invariant: bool | None = None

    def __post_init__(self) -> None:
        _check_switch("deterministic", self.deterministic)
        _check_switch("invariant", self.invariant)
        if self.invariant and self.deterministic is False:
            raise ValueError(
                "invariant=True implies determinism, so it contradicts deterministic=False. "
                "Leave deterministic out."
            )
        excluded = exclusions(() if self.exclude is None else self.exclude, "exclude")
        object.__setattr__(self, "exclude", excluded)
        if isinstance(self.backend, (set, frozenset)):
            raise TypeError("backend is a set, which has no order of preference. Pass a list.")
        if self.backend is not None:
            wanted = canonical(self.backend, "backend")
            _check_something_is_left(wanted, excluded)
            object.__setattr__(self, "backend", wanted[0] if len(wanted) == 1 else wanted)


def canonical(names: str | Sequence[str], source: str) -> tuple[str, ...]:
    """Our own spelling of one name, a list of them, or a string of several, in order."""
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    if not isinstance(names, (list, tuple, set, frozenset)):
        raise TypeError(f"{source} is {names!r}; it must be a backend's name or a list of names.")
    found: list[str] = []
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{source} holds {name!r}; a backend's name must be a string.")
        ours = _spelling(name)
        if ours is None:
            raise ValueError(_unknown_name(name.strip(), source))
        if ours not in found:
            found.append(ours)
    return tuple(found)


def exclusions(names: str | Sequence[str], source: str) -> tuple[str, ...]:
    found = canonical(names, source)
    if AUTO in found:
        raise ValueError(f"{source} holds 'auto', which would leave nothing. Name backends.")
    return tuple(sorted(found))


def _check_switch(name: str, value: object) -> None:
    if value is not None and not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True, False or None.")


def _check_something_is_left(wanted: tuple[str, ...], excluded: tuple[str, ...]) -> None:
    if not wanted:
        raise ValueError("backend is empty. Name a backend, or pass None to leave it unset.")
    banned = [member for name in excluded for member in members(name)]
    if all(member in banned for name in wanted for member in members(name)):
        raise ValueError(
            f"backend asks for {', '.join(wanted)} and exclude rules out {', '.join(excluded)}, "
            "which leaves nothing. Drop one of the two."
        )
