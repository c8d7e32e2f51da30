"""Expert parallelism. T tokens, C choices per token, R rows.

A replica's ranks hold the same tokens, so each picks out the rows that chose its own experts. An
all-to-all sends the results to each token's owner, which adds them as one process would.
"""

from functools import partial, reduce
from typing import Any

import torch
from torch import nn

from attnpin.distributed.groups import Group, Sizes, owners
from attnpin.distributed.hooks import Call, Steps
from attnpin.hf import experts
from attnpin.hf.parallel import internals
from attnpin.hf.parallel.plans import Plan

_STACKS = {
    name + suffix for name in ("gate_up_proj", "up_proj", "down_proj") for suffix in ("", "_bias")
}


def is_experts(module: nn.Module) -> bool:
    """Whether it is one of transformers' stacks of experts, and holds nothing else."""
    routed = "has_gate" in vars(module) and not vars(module).get("has_post_expert_norm")
    if not (routed or _runs_every_expert(module)):
        return False
    names = {name for name, _ in module.named_parameters()}
    return "down_proj" in names and names <= _STACKS


def split_experts(plan: Plan, root: nn.Module, group: Group, along: dict[str, Group]) -> None:
    """`group` holds the ranks of all the dimensions in `along`."""
    for module in filter(is_experts, root.modules()):
        held = [len(module.get_parameter("down_proj"))]
        for dimension in along.values():
            held = [size for outer in held for size in dimension.chunks(outer)]
        if _runs_every_expert(module) and min(held) == 0:
            raise ValueError(
                f"{type(module).__name__} has {sum(held)} experts, which would leave one of "
                f"{group.size} ranks with none. Use a number of ranks that divides them."
            )
        for stack in module.parameters():
            plan.split(stack, 0, tuple(along), held, group.rank)
        steps = _running_own_blocks if _runs_every_expert(module) else _running_own_experts
        plan.add(module, partial(steps, group, held))


def _runs_every_expert(module: nn.Module) -> bool:
    return type(module).forward.__qualname__ == "Llama4TextExperts.forward"


def _running_own_blocks(group: Group, held: Sizes, call: Call) -> Steps:
    """Llama 4 hands over a block of rows for each expert, and adds the results itself."""
    rows = [len(call.input) // sum(held) * count for count in held]
    call.input = group.own(call.input, 0, rows)
    yield
    call.output = group.gather(call.output, 0, rows)


def _running_own_experts(group: Group, held: Sizes, call: Call) -> Steps:
    names = call.names[:3]
    hidden_TD, chosen_TC, weights_TC = (call[name] for name in names)
    tokens, choices = chosen_TC.shape
    owned = group.balanced(tokens)
    holder_TC = owners(held, chosen_TC.contiguous())
    mine_R = (holder_TC.flatten() == group.rank).nonzero()[:, 0]
    # Copy, then select: taking a row twice would add its gradients in no fixed order.
    rows_RD = hidden_TD[:, None].expand(-1, choices, -1).flatten(0, 1).index_select(0, mine_R)
    # As tokens with one choice and a weight of 1, which the experts hand back unrounded.
    call[names[0]] = rows_RD.to(_widest(call.module, hidden_TD))
    call[names[1]] = chosen_TC.flatten()[mine_R, None] - group.start(held)
    call[names[2]] = weights_TC.new_ones((len(mine_R), 1))
    # transformers' own loop skips idle experts, so ranks' backward passes would differ.
    with internals.mixing_by(call.module, experts.register()):
        yield
    source_R = group.own(holder_TC, 0, owned).flatten()
    sent = torch.bincount(owners(owned, mine_R // choices), minlength=group.size)
    received = torch.bincount(source_R, minlength=group.size)
    rows_RD = group.all_to_all(call.output, *torch.stack([sent, received]).tolist())
    rows_RD = rows_RD.index_select(0, source_R.argsort(stable=True).argsort())
    rows_TCD = rows_RD.unflatten(0, (owned[group.rank], choices))
    mixed_TD = experts.add_choices(rows_TCD, group.own(weights_TC, 0, owned))
    call.output = group.gather(mixed_TD.to(hidden_TD.dtype), 0, owned)


def _widest(module: Any, hidden: torch.Tensor) -> torch.dtype:
    dtypes = [hidden.dtype, *(p.dtype for p in module.parameters())]
    if torch.is_autocast_enabled(hidden.device.type):
        dtypes.append(torch.get_autocast_dtype(hidden.device.type))
    return reduce(torch.promote_types, dtypes)
