"""Which guards a decoding step may skip.

Watching costs a few microseconds an operator, which only decoding would notice. So one step is
watched in full, and later ones skip the guards that had nothing to do, if their code can't change.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from attnpin.hf.arguments import cache_in, tokens_in
from attnpin.hf.layout import KEYWORD, PLAIN
from attnpin.invariance.forwards import Guard
from attnpin.invariance.hooks import foreign_forward
from attnpin.invariance.trust import Snapshot, code_of, global_hooks, hooks_on, is_library_code


class Step(NamedTuple):
    """What sets a decoding step's path through the code."""

    entry: Guard
    shape: Any
    autocast: bool
    arguments: list[tuple[str, Any]]


class Audit(NamedTuple):
    """What one fully watched step showed."""

    step: Step
    idle: frozenset[Guard]
    snapshot: Snapshot

    def covers(self, step: Step | None) -> bool:
        return self.step == step and self.snapshot.holds()


def decoder_of(arguments: dict[str, Any]) -> Any:
    """What lasts from one step to the next: an engine or a cache."""
    engine = arguments.get(KEYWORD, PLAIN).engine
    return cache_in(arguments) if engine is None else engine


def step_of(entry: Guard, arguments: dict[str, Any]) -> Step | None:
    """None for a pass that is not a decoding step."""
    tokens, cache = tokens_in(arguments), cache_in(arguments)
    if tokens is None or torch.is_grad_enabled():
        return None
    if arguments.get(KEYWORD, PLAIN).engine is not None:
        shape: Any = tokens.shape[1] == 1  # its steps are all one row, of any length
    elif tokens.shape[1] == 1 and hasattr(cache, "get_seq_length"):
        shape = tokens.shape
    else:
        return None
    plain = (bool, str, type(None))
    settings = [(k, v if isinstance(v, plain) else type(v)) for k, v in arguments.items()]
    return Step(entry, shape, torch.is_autocast_enabled(tokens.device.type), settings)


def audit_of(step: Step, worked: dict[Guard, bool], cache: Any) -> Audit:
    caches = () if cache is None else (cache, *getattr(cache, "layers", ()))
    trusted = not global_hooks() and all(is_library_code(type(each)) for each in caches)
    idle = [guard for guard, needed in worked.items() if trusted and not needed and _fixed(guard)]
    return Audit(step, frozenset(idle), Snapshot(step.entry.module))


def _fixed(guard: Guard) -> bool:
    """Whether all that runs under this guard alone is a library's code."""
    return all(map(is_library_code, (*code_of(guard.module), *_hooks_beneath(guard.module))))


def _hooks_beneath(module: nn.Module) -> Iterator[Any]:
    """A child's hooks run before and after its own guard, and a new forward in its place."""
    for child in module.children():
        yield from (*hooks_on(child), *filter(None, [foreign_forward(child)]))
        if type(child).forward is nn.Module.forward:
            yield from _hooks_beneath(child)
