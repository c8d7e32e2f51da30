"""What a function computes, found by running it on symbols.

One run shows that for every input, if the code has no branch and reads nothing but its arguments.
"""

import dis
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


class Symbol:
    """Stands for a tensor or a module. Whatever it doesn't note as a step, it refuses."""

    __slots__ = ("_steps", "_text")
    __bool__ = __eq__ = __iadd__ = __imul__ = None  # type: ignore[assignment]

    def __init__(self, text: str, steps: list[str]) -> None:
        self._text, self._steps = text, steps

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> "Symbol":
        return self._step(f"{self}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> "Symbol":
        return self._step(f"{self}({args}, {sorted(kwargs.items())})")

    def __iter__(self) -> Iterator["Symbol"]:
        return iter([self._step(f"{self}[0]"), self._step(f"{self}[1]")])

    def __add__(self, other: Any) -> "Symbol":
        return self._step(f"add{sorted(map(repr, (self, other)))}")

    def __mul__(self, other: Any) -> "Symbol":
        return self._step(f"mul{sorted(map(repr, (self, other)))}")

    def _step(self, text: str) -> "Symbol":
        self._steps.append(text)
        return Symbol(text, self._steps)


def steps_of(method: Callable[..., Any], keywords: tuple[str, ...] = ()) -> list[str]:
    """The result of a call with one input and these keywords, then its steps in no order."""
    steps: list[str] = []
    named = {name: Symbol(f"<{name}>", steps) for name in keywords}
    result = method(Symbol("self", steps), Symbol("x", steps), **named)
    return [repr(result), *sorted(steps)]


def proven_steps(method: FunctionType, keywords: tuple[str, ...] = ()) -> list[str] | None:
    """The same for code that is not ours. None unless it takes those steps whatever it is given."""
    code = method.__code__
    if code.co_exceptiontable or any(step.opcode in _JUMPS for step in dis.get_instructions(code)):
        return None
    try:
        return steps_of(FunctionType(code, {"__builtins__": {}}), keywords)
    except Exception:  # it reads a global, or does something else to a symbol
        return None
