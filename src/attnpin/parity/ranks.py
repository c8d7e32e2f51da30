"""`check_ranks`: did every rank end up with the same model, run the same way?"""

import os
from collections.abc import Callable
from typing import Any

from torch import distributed, nn

from attnpin.backends.limits import show
from attnpin.backends.registry import BACKENDS
from attnpin.compat.peft import adapter_state
from attnpin.dispatch.api import Attention
from attnpin.dispatch.environment import Resolved
from attnpin.dispatch.machines import installation
from attnpin.distributed.fsdp import compute_dtype
from attnpin.distributed.pins import policy_of
from attnpin.engine.setup import (
    flatten,
    machine_of,
    not_pinned,
    setup_of,
    shortened,
    transformers_model,
)
from attnpin.parity import digests
from attnpin.parity.lock_file import policy_as_json
from attnpin.parity.module_settings import from_modules
from attnpin.records.errors import InvarianceError
from attnpin.records.names import AUTO, members

_PROBLEM = "problem"


def check_ranks(model: nn.Module, group: Any = None, *, weights: bool = False) -> None:
    """Raise `InvarianceError` on every rank, naming the odd ones, unless all have the same setup.

    That is the policy, the backend and its version, dtype, device model, the numerics, torch and
    transformers versions, and a pinned model's settings and buffers. Every rank of `group` must
    call this.

    Args:
        model: a pinned model, or any model that holds `attnpin.Attention` modules.
        group: a process group; by default, all ranks.
        weights: compare every parameter too. Sharded ones are gathered, one at a time.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        if os.environ.get("WORLD_SIZE", "1").strip() not in ("", "1"):
            raise ValueError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group yet. "
                "Call torch.distributed.init_process_group before check_ranks."
            )
        _report(model, weights)  # one process agrees with itself, if it is pinned
        return
    if distributed.get_rank(group) < 0:
        return  # as with torch's own collectives, ranks outside the group have nothing to do
    remedy = "Give every rank the same policy, config, environment, packages and hardware."
    _compare(lambda: _report(model, weights), group, "kernels or settings", remedy)
    # Only now is it safe to gather: the ranks have agreed on what is sharded.
    remedy = "Load the same checkpoint in the same way on every rank, or broadcast one rank's."
    _compare(lambda: _tensors(model, weights), group, "tensors", remedy)


def _compare(report: Callable[[], dict[str, str]], group: Any, what: str, remedy: str) -> None:
    try:
        mine = report()
    except Exception as error:  # raising now would leave the other ranks waiting
        mine = {_PROBLEM: str(error)}
    everyone: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(everyone, (distributed.get_rank(), mine), group=group)
    if lines := shortened(disagreements(dict(everyone))):
        raise InvarianceError("\n".join([f"The ranks don't have the same {what}.", *lines, remedy]))


def disagreements(reports: dict[int, dict[str, str]]) -> list[str]:
    """A line for each problem and each field that differs, with the commonest value first."""
    problems = _by_value({r: one[_PROBLEM] for r, one in reports.items() if _PROBLEM in one})
    lines = [f"  {_named(ranks)} can't say: {problem}" for problem, ranks in problems]
    sound = {rank: report for rank, report in reports.items() if _PROBLEM not in report}
    for field in dict.fromkeys(field for report in sound.values() for field in report):
        values = _by_value({rank: report.get(field, "absent") for rank, report in sound.items()})
        if len(values) > 1:
            lines.append(f"  {field}: " + "; ".join(f"{v} on {_named(r)}" for v, r in values))
    return lines


def _by_value(values: dict[int, str]) -> list[tuple[str, list[int]]]:
    ranks: dict[str, list[int]] = {}
    for rank, value in sorted(values.items()):
        ranks.setdefault(value, []).append(rank)
    return sorted(ranks.items(), key=lambda item: -len(item[1]))


def _named(ranks: list[int]) -> str:
    """As "ranks 0-6, 9"."""
    present = set(ranks)
    starts = [rank for rank in ranks if rank - 1 not in present]
    ends = [rank for rank in ranks if rank + 1 not in present]
    runs = (str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(runs)}"


def _report(model: nn.Module, weights: bool) -> dict[str, str]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module.")
    pinned = policy_of(model)
    if pinned is not None and transformers_model(model) is not None:
        setup = setup_of(model) | {"policy": _policy(pinned)}
    else:
        setup = _setup_of_any(model, pinned)
    sharded = digests.sharded_names(model, weights) if weights or pinned else []
    if pinned is not None:
        setup["adapters"] = adapter_state(model) or None
    asked = {"weights": bool(weights), "gathered": dict.fromkeys(sharded, "sharded")}
    return flatten({**setup, **asked})


def _setup_of_any(model: nn.Module, pinned: Resolved | None) -> dict[str, Any]:
    own = {module.resolved for module in model.modules() if isinstance(module, Attention)}
    if pinned is not None:
        own.add(pinned)
    if not own:
        raise not_pinned(model)
    # Which backend runs follows from each call, given these.
    ordered = sorted(own, key=repr)
    policies = {f"policy{f' {n + 1}' * (n > 0)}": _policy(p) for n, p in enumerate(ordered)}
    setup = {**policies, "installed": _installed(own), **machine_of(model)}
    if pinned is None:  # it may be one stage of a pipeline, with layers of its own
        return setup
    if any(p.is_floating_point() for p in model.parameters()):
        setup["dtype"] = show(compute_dtype(model))
    return setup | {"settings": from_modules(model)}


def _tensors(model: nn.Module, weights: bool) -> dict[str, str]:
    buffers = digests.buffers_of(model) if weights or policy_of(model) else {}
    return flatten({"buffers": buffers, "weights": digests.weights_of(model) if weights else {}})


def _policy(policy: Resolved) -> dict[str, Any]:
    ruled_out = sorted({backend for backend, _, _ in policy.switched_off})
    return policy_as_json(policy.policy) | {"switched_off": ruled_out, "autotune": policy.autotune}


def _installed(policies: set[Resolved]) -> dict[str, str]:
    asked = {name for policy in policies for name in policy.backends}
    names = BACKENDS if AUTO in asked else sorted({m for name in asked for m in members(name)})
    found = {name: installation(BACKENDS[name]) for name in names}
    return {name: "absent" if one.problem else str(one.version) for name, one in found.items()}
