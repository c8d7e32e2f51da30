"""Split a transformers model across ranks, without changing a bit of what it computes."""

from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from transformers import PreTrainedModel

from attnpin.distributed.agreement import check_same, check_same_call
from attnpin.distributed.groups import Group, averaged
from attnpin.distributed.hooks import Call, Steps, around
from attnpin.distributed.mesh import MARK, Ranks
from attnpin.distributed.weights import (
    WHOLE,
    Part,
    keep_own_parts,
    local_parameters,
    reads_parameters,
)
from attnpin.distributed.wrappers import unwrap
from attnpin.hf.parallel import buffers, internals
from attnpin.hf.parallel.context import split_tokens
from attnpin.hf.parallel.experts import is_experts, running_own_experts
from attnpin.hf.parallel.plans import Plan, is_layer
from attnpin.hf.parallel.refusals import check_model
from attnpin.hf.parallel.tensor import split_weights
from attnpin.invariance.refusals import describe

Model = TypeVar("Model", bound=nn.Module)

_KNOWN = "_attnpin_parameters"  # the names of a module's parameters when it was parallelized


def parallelize(model: Model, mesh: DeviceMesh) -> Model:
    """Split a transformers model over `mesh`, in place, so that it computes one process's bits.

    Call it on every rank, before or after `pin`, after adding adapters and before building the
    optimizer. Parameters become DTensors and keep their names. If this raises, it does so on
    every rank, and the model is as it was.

    Args:
        model: the model, bare or wrapped by PEFT. It may be on the meta device.
        mesh: its dimensions are named among "dp" (FSDP2), "tp" (heads, MLP columns, experts and
            vocabulary), "cp" (tokens) and "ep" (experts). The ranks of one "dp" replica must pass
            the same batch, and each gets the whole result.
    """
    ranks = Ranks(mesh)
    plan, computed = _agreed_plan(model, ranks)
    buffers.keep_buffers(computed, ranks.device)
    entries = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if ranks.replica is not None:
        passes = _Passes(model, ranks)
        for entry in entries:
            around(entry, passes.entering)
        keep_own_parts(model, plan.parts, ranks)
        _use_local_parameters(model, ranks)
        _follow(plan)
    for entry in entries:
        vars(entry)[MARK] = ranks
    if ranks.dp is not None:
        _fully_shard(model, mesh["dp"])
    return model


def shard_for_inference(model: nn.Module, process_group: Any) -> dict[str, Part]:
    """Tensor parallelism for an engine, which feeds its ranks alike and loads weights itself.

    Parameters become plain tensors, and get no right gradient. Returns, for each one's name, which
    part of the whole tensor this rank holds.
    """
    root, group = _root(model), Group(process_group)
    check_model(model, splits=group.size > 1)
    plan = Plan(root)
    if group.size > 1:
        split_weights(plan, root, group)
        _split_experts(plan, root, group, {"tp": group})
    named = model.named_parameters(remove_duplicate=False)
    parts = {name: plan.parts.get(parameter, WHOLE) for name, parameter in named}
    keep_own_parts(model, plan.parts, None)
    _follow(plan)
    return parts


def _root(model: nn.Module) -> Any:
    root = unwrap(model)
    if not isinstance(root, PreTrainedModel):
        raise TypeError(
            f"model is a {type(root).__name__}; it must be a transformers model, whose plan says "
            "how to split it. For any other, use torch.distributed.fsdp.fully_shard."
        )
    return root


def _agreed_plan(model: nn.Module, ranks: Ranks) -> tuple[Plan, buffers.Buffers]:
    try:
        planned = _plan(model, ranks)
    except Exception as error:  # raising at once would leave the other ranks waiting
        check_same(ranks, {"the error": str(error)}, "Build the same model on every rank.")
        raise
    shapes = [
        (n, p.shape, p.dtype, p.is_meta, p.requires_grad) for n, p in model.named_parameters()
    ]
    check_same(ranks, {"the parameters": shapes}, "Build the same model on every rank.")
    return planned


def _plan(model: nn.Module, ranks: Ranks) -> tuple[Plan, buffers.Buffers]:
    root = _root(model)
    check_model(model, splits=ranks.replica is not None)
    plan = Plan(root)
    if ranks.tp is not None:
        split_weights(plan, root, ranks.tp)
    if ranks.cp is not None:
        split_tokens(plan, root, ranks.cp)
    if "ep" in ranks.along and not any(map(is_experts, root.modules())):
        raise ValueError(
            f"{type(root).__name__} has no stack of experts in transformers' usual form, so "
            'there is nothing for "ep" to split. Use a mesh without it.'
        )
    if ranks.experts is not None:
        along = {name: group for name, group in ranks.along.items() if name != "cp"}
        _split_experts(plan, root, ranks.experts, along)
    on_meta = any(parameter.is_meta for parameter in model.parameters())
    return plan, buffers.computed_buffers(root) if on_meta else {}


def _split_experts(plan: Plan, root: nn.Module, group: Group, along: dict[str, Group]) -> None:
    for module in filter(is_experts, root.modules()):
        held = [len(module.get_parameter("down_proj"))]
        for dimension in along.values():
            held = [size for outer in held for size in dimension.chunks(outer)]
        for stack in module.parameters():
            plan.split(stack, 0, tuple(along), held, group.rank)
        plan.add(module, partial(running_own_experts, group, held))


def _follow(plan: Plan) -> None:
    for module, name, value in plan.settings:
        setattr(module, name, value)
    for module, steps in plan.steps:
        around(module, steps)


def _use_local_parameters(model: nn.Module, ranks: Ranks) -> None:
    head = unwrap(model).get_output_embeddings()
    for module in model.modules():
        vars(module)[_KNOWN] = _parameter_names(module)
        if reads_parameters(module):
            last = module is head and type(head) is nn.Linear
            around(module, partial(_with_local_parameters, ranks, last))


def _with_local_parameters(ranks: Ranks, last: bool, call: Call) -> Steps:
    scope = partial(local_parameters, call.module, ranks, last)
    with internals.also_when_recomputed(call.module, scope):
        yield


def _parameter_names(module: nn.Module) -> set[str]:
    return {name for name, parameter in module._parameters.items() if parameter is not None}


@dataclass
class _Passes:
    """Checks each pass once, wherever it enters the model."""

    model: nn.Module
    ranks: Ranks
    inside: bool = False

    def entering(self, call: Call) -> Steps:
        if self.inside:
            yield
            return
        arguments = call.arguments()
        modes = {"gradients": torch.is_grad_enabled(), "training": call.module.training}
        check_same_call(call.module, type(call.module).__name__, **arguments | modes)
        ids = arguments.get("input_ids")
        if ids is None or ids.shape[-1] > 1 or torch.is_grad_enabled():  # not while decoding
            self._check_unchanged()
        groups = list(self.ranks.along.values())
        assert self.ranks.replica is not None
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                call[name] = averaged(value, groups, self.ranks.replica.size)
        self.inside = True
        try:
            yield
        finally:
            self.inside = False

    def _check_unchanged(self) -> None:
        for name, module in self.model.named_modules():
            if _parameter_names(module) - vars(module).get(_KNOWN, set()):
                raise ValueError(
                    f"{describe(name, module)} got its parameters after attnpin.parallelize, so "
                    "they aren't split or kept alike. Add adapters and resize embeddings first."
                )


def _fully_shard(model: Any, mesh: DeviceMesh) -> None:
    for layer in reversed(list(filter(is_layer, model.modules()))):
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    if model is not unwrap(model) and hasattr(model, "generate"):  # PEFT's goes round its hooks
        register_fsdp_forward_method(model, "generate")
