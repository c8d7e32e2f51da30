"""A block in which gradients depend on nothing but the set of documents."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from attnpin.compat import torch as internals
from attnpin.distributed import marks
from attnpin.distributed.agreement import Peers, peers_of, ranks_of
from attnpin.distributed.fsdp import compute_device, is_unit, reshard
from attnpin.distributed.groups import Group
from attnpin.distributed.hooks import around
from attnpin.distributed.ledger import Account, Ledger
from attnpin.distributed.pins import holds_transformers
from attnpin.distributed.weights import split_over
from attnpin.distributed.wrappers import unwrap
from attnpin.invariance.refusals import describe
from attnpin.invariance.state import pins_in
from attnpin.ops.sums import OPEN
from attnpin.records.errors import InvarianceError

_TOGETHER = "Every rank must open and leave the block together, with the same parameters to train."


@contextmanager
def accumulating(model: nn.Module) -> Iterator[None]:
    """Add up the gradients of the block's backward passes so that no batching or mesh shows.

    When it ends, each `.grad` gains the sum, not the mean, over documents, micro-batches and
    data-parallel ranks. Until then, and if it raises, they are left as they are. A gradient that
    isn't finite, or reaches 65,536, makes all of that parameter's NaN on every rank.

    Open it on every rank. Weigh each token by something that the batching doesn't change, such as
    the count of the whole step's tokens.

    Args:
        model: a transformers model with an invariant pin, in all its wrappers: PEFT, DDP, FSDP2 or
            `attnpin.parallelize`.
    """
    unwrap(model)  # which refuses what isn't a module
    reshard(model)
    shardings = internals.fsdp_shardings(model)
    wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    replicas = [m.process_group for m in wrappers] + [s.replicas for s in shardings.values()][:1]
    copies = [Group(group) for group in replicas if group is not None]
    trained = _trained(model)
    with _on_all_ranks(model, copies, {"the block": "opening", "trained": list(trained)}):
        _check(model, shardings)
    ledger = _ledger(model, trained, shardings, copies)
    peers = peers_of(model)
    everyone = [group for group in (peers.replica, peers.sharers, *copies) if group is not None]
    try:
        with _on_all_ranks(model, copies, {"the block": "closing"}), _diverted(model, ledger):
            yield
            if _trained(model).keys() != trained.keys():
                raise ValueError(
                    "Which parameters need gradients changed inside attnpin.accumulating. Freeze "
                    "layers and switch adapters between blocks."
                )
        ledger.settle(everyone)
    finally:
        ledger.close()


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


@contextmanager
def _on_all_ranks(model: nn.Module, copies: list[Group], common: dict[str, Any]) -> Iterator[None]:
    """If any rank raises, all do."""
    said: dict[str, Any] = {}  # nothing after an error, which says more than a difference would
    with ExitStack() as stack:
        for peers in (*(Peers(None, x, compute_device(model)) for x in copies), peers_of(model)):
            peers.remedy = _TOGETHER
            stack.enter_context(peers.together(None, said))
        yield
        said.update(common)


def _check(model: nn.Module, shardings: dict[nn.Parameter, internals.Sharding]) -> None:
    root = unwrap(model)
    if not holds_transformers(model):
        _refuse(
            type(root).__name__, "isn't a transformers model, whose documents can be told apart"
        )
    pins = pins_in(model)
    if not pins or not all(pin.policy.invariant for pin in pins):
        raise InvarianceError(
            "attnpin.accumulating needs a model with an invariant pin. Call "
            "attnpin.pin(model, attnpin.Policy(invariant=True)) first."
        )
    configs = (getattr(module, "config", None) for module in root.modules())
    if any(getattr(config, "is_encoder_decoder", False) for config in configs):
        _refuse(type(root).__name__, "has an encoder and a decoder, each with its own tokens")
    if internals.is_compiled(model):
        _refuse(type(root).__name__, "is compiled, and a graph has its own backward pass")
    if any(ledger.modules & set(root.modules()) for ledger in OPEN):
        raise RuntimeError("attnpin.accumulating is open for this model already. Open it once.")
    for name, module in model.named_modules():
        if isinstance(module, nn.DataParallel) or getattr(module, "static_graph", False):
            _refuse(describe(name, module), "adds its replicas' gradients in a way of its own")
        if reason := vars(module).get(marks.OBJECTION):
            _refuse(describe(name, module), reason)
    for name, parameter in _trained(model).items():
        if reason := _objection(parameter, shardings, is_split=ranks_of(model) is not None):
            _refuse(name, reason)


def _objection(parameter: nn.Parameter, shardings: dict[Any, Any], is_split: bool) -> str | None:
    if internals.is_flattened(parameter):
        return "is sharded by FSDP1 or DeepSpeed, and not by FSDP2"
    if shardings and (parameter not in shardings or shardings[parameter].group is None):
        return "is left out of the sharding by FSDP2"
    if hasattr(parameter, "to_local") and not (shardings or is_split):
        return "is sharded by a wrapper that the block wasn't given"
    if internals.has_gradient_hooks(parameter):
        return "has a hook on its gradient, which would never see one"
    return None


def _refuse(what: str, reason: str) -> None:
    raise InvarianceError(
        f"{what} {reason}, so attnpin.accumulating can't cover it. Change that, or train without "
        "the block."
    )


def _marked(model: nn.Module, mark: str) -> dict[nn.Module, Any]:
    return {module: vars(module)[mark] for module in model.modules() if mark in vars(module)}


def _ledger(
    model: nn.Module,
    trained: dict[str, nn.Parameter],
    shardings: dict[nn.Parameter, internals.Sharding],
    copies: list[Group],
) -> Ledger:
    ranks = ranks_of(model)
    along = {} if ranks is None else ranks.along
    ledger = Ledger(model, next(iter(_marked(model, marks.TOKENS).values()), None))
    by_heads = {
        parameter: counts
        for module, counts in _marked(model, marks.HEADS).items()
        for parameter in module.parameters()
    }
    for name, parameter in trained.items():
        alike = {axis: group for axis, group in along.items() if axis not in split_over(parameter)}
        counts = all(
            by_heads[parameter] if axis == "tp" and parameter in by_heads else group.rank == 0
            for axis, group in alike.items()
            if axis != "cp"
        )
        sharding, holders = shardings.get(parameter), [*alike.values(), *copies]
        ledger.accounts.append(Account(ledger, name, parameter, sharding, holders, counts))
    return ledger


@contextmanager
def _diverted(model: nn.Module, ledger: Ledger) -> Iterator[None]:
    """No wrapper adds floats across ranks meanwhile."""
    ranks = ranks_of(model)
    groups = [ledger.tokens, *((ranks.tp, ranks.experts) if ranks else ())]
    with ExitStack() as stack:
        OPEN.append(ledger)
        stack.callback(OPEN.remove, ledger)
        ledger.watch()
        for group in filter(None, groups):
            stack.enter_context(group.completing())
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                stack.enter_context(internals.ddp_silenced(module))
            elif is_unit(module):
                stack.enter_context(internals.fsdp_silenced(module))
        for module, steps in _marked(model, marks.STEPS).items():
            stack.callback(around(module, steps))
        try:
            yield
        except BaseException:
            internals.fsdp_abandon_pass(model)
            raise
        finally:
            reshard(model)


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Refuse one whose step may follow the sharding. For the trainers that use the block."""
    inner = getattr(optimizer, "optimizer", optimizer)  # accelerate's wrapper
    if type(inner) not in (torch.optim.AdamW, torch.optim.Adam):
        raise InvarianceError(
            f"{type(inner).__name__}'s step isn't known to be the same however the weights are "
            "sharded. Use torch.optim.AdamW."
        )
    for group in inner.param_groups:
        if group.get("fused") and any(parameter.is_cpu for parameter in group["params"]):
            raise InvarianceError(
                "On a CPU, torch's fused AdamW rounds the last elements of each shard differently. "
                'Pass fused=False, or in transformers optim="adamw_torch".'
            )
