"""Which guards a decoding step may skip.

Watching costs a few microseconds an operator, which only decoding would notice. So one step is
watched in full, and later ones skip the guards that had nothing to do, if their code can't change.
"""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from attnpin.hf.arguments import cache_in, tokens_in
from attnpin.hf.layout import KEYWORD, PLAIN
from attnpin.invariance.forwards import Guard
from attnpin.invariance.hooks import hook_tables
from attnpin.invariance.trust import is_library_code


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
    tables: list[dict[Any, Any]]  # every module's attributes, submodules and hooks, live
    tables_then: list[dict[Any, Any]]

    def covers(self, step: Step | None) -> bool:
        try:
            return self.step == step and self.tables == self.tables_then
        except RuntimeError:  # one tensor has been put in another's place
            return False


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
    shared = (all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks)
    tables: list[dict[Any, Any]] = list(shared)
    for module in step.entry.module.modules():
        tables += [vars(module), module._modules, *hook_tables(module)]
    caches = () if cache is None else (cache, *getattr(cache, "layers", ()))
    trusted = not any(shared) and all(is_library_code(type(each)) for each in caches)
    idle = [guard for guard, needed in worked.items() if trusted and not needed and _fixed(guard)]
    return Audit(step, frozenset(idle), tables, [dict(table) for table in tables])


def _fixed(guard: Guard) -> bool:
    """Whether all that runs under this guard alone is a library's code."""
    module = guard.module
    held = [value for key, value in vars(module).items() if callable(value) and key != "forward"]
    code = [type(module), type(module).forward, *held, *_hooks_beneath(module)]
    wrapped = guard.previous is not None and getattr(guard.previous, "__self__", None) is not module
    return not wrapped and all(map(is_library_code, code))


def _hooks_beneath(module: nn.Module) -> list[Any]:
    """A child's hooks run before and after its own guard."""
    found = []
    for child in module.children():
        hooks = [hook for table in hook_tables(child) for hook in table.values()]
        found += [getattr(hook, "hook", hook) for hook in hooks]
        if type(child).forward is nn.Module.forward:
            found += _hooks_beneath(child)
    return found
