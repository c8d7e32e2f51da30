"""Expert parallelism. T tokens, C choices per token, R rows.

A replica's ranks hold the same tokens, so each picks out the rows that chose its own experts. The
results are then brought together, and added as one process would.
"""

from collections.abc import Callable, Generator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from attnpin.compat import transformers as internals
from attnpin.distributed.groups import Group, Sizes, owners
from attnpin.distributed.hooks import Call, Steps
from attnpin.hf import experts
from attnpin.hf.parallel.plans import Plan
from attnpin.kernels.context import context
from attnpin.ops import routing
from attnpin.records.threads import Setting

Mixing = Generator[None, None, Tensor]

_FEW_TOKENS = 512  # for which a collective's latency counts for more than its size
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
    hidden_TD, chosen_TC, weights_TC = (call[name] for name in call.names[:3])
    # Copy, then select: taking a row twice would add its gradients in no fixed order.
    if group.completes:  # which adds them as one process does
        places_TC = torch.arange(chosen_TC.numel(), device=chosen_TC.device).view(chosen_TC.shape)
        rows_RD = group.picked_from(routing.spread(hidden_TD, places_TC))
    else:
        rows_RD = hidden_TD[:, None].expand(-1, chosen_TC.shape[1], -1).flatten(0, 1)
    holder_TC, expert_R = owners(held, chosen_TC), chosen_TC.flatten() - group.start(held)
    few = len(hidden_TD) <= _FEW_TOKENS or is_tracing(hidden_TD)
    mix = _in_fixed_shapes if few and not torch.is_grad_enabled() else _by_exchange
    run = partial(_as_single_choices, call, _widest(call.module, hidden_TD))
    call.output = yield from mix(group, held, run, rows_RD, expert_R, holder_TC, weights_TC)


def _as_single_choices(call: Call, dtype: torch.dtype, rows_RD: Tensor, expert_R: Tensor) -> Mixing:
    """As tokens with one choice and a weight of 1, which the experts hand back unrounded."""
    weights_R1 = call[call.names[2]].new_ones((len(expert_R), 1))
    given = (rows_RD.to(dtype), expert_R[:, None], weights_R1)
    for name, value in zip(call.names[:3], given, strict=True):
        call[name] = value
    # transformers' own loop skips idle experts, so ranks' backward passes would differ.
    with internals.mixing_by(call.module, experts.register()):
        yield
    return call.output


def _in_fixed_shapes(
    group: Group,
    held: Sizes,
    run: Callable[[Tensor, Tensor], Mixing],
    rows_RD: Tensor,
    expert_R: Tensor,
    holder_TC: Tensor,
    weights_TC: Tensor,
) -> Mixing:
    """Sends more, but reads nothing on the host, so a decoding step can be captured."""
    others_R, count = holder_TC.flatten() != group.rank, held[group.rank]
    kept = len(rows_RD) if count else 0
    out_RD = yield from run(rows_RD[:kept], expert_R.masked_fill(others_R, count)[:kept])
    out_RD = out_RD if count else out_RD.new_zeros(len(rows_RD), out_RD.shape[1])
    rows_TCD = group.overlay(out_RD.masked_fill(others_R[:, None], 0)).unflatten(0, holder_TC.shape)
    return experts.add_choices(rows_TCD, weights_TC).to(rows_RD.dtype)


def _by_exchange(
    group: Group,
    held: Sizes,
    run: Callable[[Tensor, Tensor], Mixing],
    rows_RD: Tensor,
    expert_R: Tensor,
    holder_TC: Tensor,
    weights_TC: Tensor,
) -> Mixing:
    """Sends each row only to its token's owner, whose sizes the host must read once."""
    owned, ranks_N = group.balanced(len(holder_TC)), torch.arange(group.size, device=rows_RD.device)
    is_mine_TC, source_R = holder_TC == group.rank, group.own(holder_TC, 0, owned).flatten()
    counts_N = torch.stack([part.sum() for part in is_mine_TC.split(owned)])
    sent, received = torch.stack([counts_N, (source_R == ranks_N[:, None]).sum(1)]).tolist()
    mine_R = is_mine_TC.flatten().nonzero_static(size=sum(sent))[:, 0]
    tokens = context.rows and context.rows.matching(holder_TC.shape[:1])
    tokens = tokens and tokens.only(tokens.places.flatten()[mine_R // holder_TC.shape[1]])
    with Setting(context, rows=tokens):
        out_RD = yield from run(rows_RD.index_select(0, mine_R), expert_R[mine_R])

    out_RD = group.all_to_all(out_RD, sent, received)
    out_RD = out_RD.index_select(0, source_R.argsort(stable=True).argsort())
    rows_TCD = out_RD.unflatten(0, (owned[group.rank], holder_TC.shape[1]))
    mixed_TD = experts.add_choices(rows_TCD, group.own(weights_TC, 0, owned))
    return group.gather(mixed_TD.to(rows_RD.dtype), 0, owned)


def _widest(module: Any, hidden: torch.Tensor) -> torch.dtype:
    dtypes = [hidden.dtype, *(p.dtype for p in module.parameters())]
    if torch.is_autocast_enabled(hidden.device.type):
        dtypes.append(torch.get_autocast_dtype(hidden.device.type))
    return reduce(torch.promote_types, dtypes)
