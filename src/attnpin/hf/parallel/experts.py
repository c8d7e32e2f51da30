"""Expert parallelism. T tokens, C choices per token, R rows.

A replica's ranks hold the same tokens, so each picks out the rows that chose its own experts. An
all-to-all sends the results to each token's owner, which adds them as one process would.
"""

from functools import reduce
from typing import Any

import torch
from torch import nn

from attnpin.distributed.groups import Group, Sizes, owners
from attnpin.distributed.hooks import Call, Steps
from attnpin.hf import experts
from attnpin.hf.parallel import internals

_STACKS = {
    name + suffix for name in ("gate_up_proj", "up_proj", "down_proj") for suffix in ("", "_bias")
}


def is_experts(module: nn.Module) -> bool:
    """Whether it is one of transformers' stacks of experts, and holds nothing else."""
    names = {name for name, _ in module.named_parameters()}
    plain = "has_gate" in vars(module) and not vars(module).get("has_post_expert_norm")
    return plain and "down_proj" in names and names <= _STACKS


def running_own_experts(group: Group, held: Sizes, call: Call) -> Steps:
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
