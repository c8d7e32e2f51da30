"""Split a transformers model across ranks, without changing a bit of what it computes."""

from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from attnpin.compat import transformers as internals
from attnpin.distributed.agreement import Peers
from attnpin.distributed.groups import Group
from attnpin.distributed.hooks import Call, Steps, around
from attnpin.distributed.mesh import Ranks
from attnpin.distributed.weights import (
    WHOLE,
    Part,
    keep_own_parts,
    local_parameters,
    reads_parameters,
)
from attnpin.distributed.wrappers import unwrap
from attnpin.hf.parallel import buffers
from attnpin.hf.parallel.context import split_tokens
from attnpin.hf.parallel.data import shard_over
from attnpin.hf.parallel.experts import is_experts, split_experts
from attnpin.hf.parallel.passes import Passes
from attnpin.hf.parallel.plans import Plan, is_layer
from attnpin.hf.parallel.refusals import check_model, check_prompts
from attnpin.hf.parallel.tensor import split_weights
from attnpin.invariance.weights import SPLIT_MARK
from attnpin.records import settings

Model = TypeVar("Model", bound=nn.Module)

_SAME_MODEL = "Build the same model on every rank."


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
    buffers.move_buffers(model, ranks.device)
    entries = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if ranks.replica is not None:
        passes = Passes(model, ranks, [module for module, _ in plan.steps])
        for entry in entries:
            around(entry, passes.entering)
        keep_own_parts(model, plan.parts, ranks)
        _use_local_parameters(model, ranks)
        _follow(plan)
    for entry in entries:
        vars(entry)[SPLIT_MARK] = ranks
    if ranks.dp is not None:
        shard_over(model, mesh["dp"])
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
        split_experts(plan, root, group, {"tp": group})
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
    own: dict[str, Any] = {}
    common: dict[str, Any] = {}
    with Peers(ranks.replica, ranks.dp, ranks.device, _SAME_MODEL).together(own, common):
        plan, computed = _plan(model, ranks)
        named = model.named_parameters()
        own["the parameters"] = [
            (n, p.shape, p.dtype, p.is_meta, p.requires_grad) for n, p in named
        ]
        common.update(settings.from_config(unwrap(model).config))
        for name, module in model.named_modules():
            for key in internals.unsaved_buffers(module):  # which no checkpoint will put right
                common[f"{name}.{key}"] = computed.get(module, module._buffers)[key]
    return plan, computed


def _plan(model: nn.Module, ranks: Ranks) -> tuple[Plan, buffers.Buffers]:
    root = _root(model)
    check_model(model, splits=ranks.replica is not None)
    check_prompts(model, splits_heads=ranks.tp is not None)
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
        split_experts(plan, root, ranks.experts, along)
    on_meta = any(parameter.is_meta for parameter in model.parameters())
    return plan, buffers.computed_buffers(root) if on_meta else {}


def _follow(plan: Plan) -> None:
    for module, name, value in plan.settings:
        setattr(module, name, value)
    for module, steps in plan.steps:
        around(module, steps)


def _use_local_parameters(model: nn.Module, ranks: Ranks) -> None:
    head = unwrap(model).get_output_embeddings()
    for module in model.modules():
        if reads_parameters(module) or is_layer(module):
            last = module is head and type(head) is nn.Linear
            around(module, partial(_with_local_parameters, ranks, last))


def _with_local_parameters(ranks: Ranks, last: bool, call: Call) -> Steps:
    scope = partial(local_parameters, call.module, ranks, last, bucket=is_layer(call.module))
    with internals.also_when_recomputed(call.module, scope) if is_layer(call.module) else scope():
        yield
