"""Tensor, context and expert parallelism on torchtitan's meshes, with no sum that crosses ranks.

Every collective's backward pass is its transpose. So the gradient of whatever all "tp" ranks hold
is a share on each, and FSDP2 adds up the shares of a weight that they all hold.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from attnpin.distributed import tensor
from attnpin.distributed.groups import Group, Sizes, averaged
from attnpin.distributed.hooks import Call, Steps, around
from attnpin.invariance.weights import SPLIT_MARK
from attnpin.ops import routing


def split(model: Any, dims: Any, sequence_parallel: bool) -> None:
    """`dims` is torchtitan's `ParallelDims`. The model may be one stage of a pipeline."""
    tp, cp, ep, pp = (dims.get_optional_mesh(name) for name in ("tp", "cp", "ep", "pp"))
    vars(model)[SPLIT_MARK] = None  # a pin may let these DTensors through
    model.cp, model.pp = (None if mesh is None else Group(mesh.get_group()) for mesh in (cp, pp))
    model.world = Group(dims.world_mesh.get_group())
    for layer in model.layers.values():
        if model.cp is not None:
            around(layer.attention.inner_attention, partial(_on_own_heads, model.cp))
        # Without "ep", torchtitan would split each expert's sums over "tp".
        if hasattr(layer, "moe") and (mesh := tp if ep is None else ep) is not None:
            experts = layer.moe.routed_experts.inner_experts
            _distribute(experts, mesh, Shard(0))
            around(experts, partial(_at_their_experts, Group(mesh.get_group())))
    if tp is not None:
        _split_over_tp(model, tp, sequence_parallel)


@torch.no_grad()
def make_copies_agree(model: nn.Module) -> None:
    """On a CPU, ranks whose parts of one weight differ in size go on to draw different numbers."""
    for weight in model.parameters():
        if isinstance(weight, DTensor):
            for dim, placement in enumerate(weight.placements):
                if placement.is_replicate():
                    Group(weight.device_mesh.get_group(dim)).broadcast(weight.to_local())


def _split_over_tp(model: Any, mesh: DeviceMesh, sequence_parallel: bool) -> None:
    """Every linear layer but the routers is split by its outputs, and the embedding by its rows."""
    group, blocks = Group(mesh.get_group()), model.layers.values()
    mixtures = [block.moe for block in blocks if hasattr(block, "moe")]
    branches = [(block.attention, block.attention.wo) for block in blocks]
    branches += [(x.feed_forward, x.feed_forward.w2) for x in blocks if not hasattr(x, "moe")]
    routers = {mixture.router.gate for mixture in mixtures}
    for module in model.modules():
        if isinstance(module, (nn.Linear, nn.Embedding, nn.RMSNorm)):
            whole = isinstance(module, nn.RMSNorm) or module in routers
            _distribute(module, mesh, Replicate() if whole else Shard(0))
    if model.enable_weight_tying:
        model.tok_embeddings.weight = model.lm_head.weight

    if sequence_parallel:
        model.length_unit = group.size
        for module, steps in ((model.tok_embeddings, _keeping_own), (model.norm, _joining)):
            if module is not None:
                around(module, partial(steps, group))
    for mixture in () if sequence_parallel else mixtures:
        around(mixture, partial(_on_own_tokens, group))
    for branch, last in branches:
        if sequence_parallel:
            around(branch, partial(_on_all_tokens, group))
        around(last, partial(tensor.gathering_input, group, group.chunks(last.in_features)))
        columns = group.chunks(last.out_features)
        around(last, partial(_joining_columns, group, columns, sequence_parallel))
    if (table := model.tok_embeddings) is not None:
        around(table, partial(tensor.looking_up, group, group.chunks(table.num_embeddings)))
    if (head := model.lm_head) is not None:
        around(head, partial(_joining_logits, group, group.chunks(head.out_features)))


def _distribute(module: nn.Module, mesh: DeviceMesh, placement: Any) -> None:
    for name, whole in list(module.named_parameters(recurse=False)):
        part = distribute_tensor(whole.detach(), mesh, [placement])
        module.register_parameter(name, nn.Parameter(part, whole.requires_grad))
    around(module, _with_local_weights)


def _with_local_weights(call: Call) -> Steps:
    table = call.module._parameters
    held = {name: weight for name, weight in table.items() if isinstance(weight, DTensor)}
    for name, weight in held.items():
        shares = [Partial() if one.is_replicate() else one for one in weight.placements]
        table[name] = weight.to_local(grad_placements=shares)
    try:
        yield
    finally:
        table.update(held)


def _equal_parts(group: Group, x_BLD: Tensor) -> Sizes:
    return [x_BLD.shape[1]] * group.size


def _keeping_own(group: Group, call: Call) -> Steps:
    yield
    call.output = group.own(call.output, 1, group.balanced(call.output.shape[1])).clone()


def _joining(group: Group, call: Call) -> Steps:
    yield
    call.output = group.gather(call.output, 1, _equal_parts(group, call.output))


def _on_all_tokens(group: Group, call: Call) -> Steps:
    call.input = group.gather(call.input, 1, _equal_parts(group, call.input))
    yield


def _on_own_tokens(group: Group, call: Call) -> Steps:
    tokens = group.balanced(call.input.shape[1])
    call.input = group.own(call.input, 1, tokens)
    yield
    call.output = group.gather(call.output, 1, tokens)


def _joining_columns(group: Group, columns: Sizes, of_own_tokens: bool, call: Call) -> Steps:
    yield
    if of_own_tokens:
        tokens = group.balanced(call.output.shape[1])
        call.output = group.exchange(call.output, (1, tokens), (2, columns))
    else:
        call.output = group.gather(call.output, 2, columns)


def _joining_logits(group: Group, columns: Sizes, call: Call) -> Steps:
    """Each rank goes on to compute the whole loss, so each one's counts for a share."""
    yield
    (own,) = averaged([call.output], [], group.size)
    call.output = group.gather(own, -1, columns, last=True)


def _on_own_heads(group: Group, call: Call) -> Steps:
    """Attention trades this rank's tokens of all heads for all tokens of some."""
    q, k, v = call.args
    tokens, heads = _equal_parts(group, q), group.balanced(q.shape[2])
    sharing = q.shape[2] // k.shape[2]
    kept = math.gcd(sharing, *heads)  # a key head whose queries fall on two ranks goes to both
    if kept < sharing:
        k, v = (x.repeat_interleave(sharing // kept, 2) for x in (k, v))
    keys = [count // kept for count in heads]
    dealt = ((q, heads), (k, keys), (v, keys))
    call.args = [group.exchange(x, (2, sizes), (1, tokens)) for x, sizes in dealt]
    yield
    call.output = group.exchange(call.output, (1, tokens), (2, heads))


def _at_their_experts(group: Group, call: Call) -> Steps:
    """Rows come sorted by expert, and so by rank. N ranks hold E of the X experts each."""
    rows_RD, ends_X = call.args
    counts_NE = ends_X.diff(prepend=ends_X.new_zeros(1)).view(group.size, -1)
    arriving_NE = group.all_to_all(counts_NE, [1] * group.size, [1] * group.size)
    sent, received = torch.stack([counts_NE.sum(1), arriving_NE.sum(1)]).tolist()
    held = counts_NE.shape[1]
    expert_R = torch.arange(held, device=ends_X.device).repeat(group.size)
    expert_R = expert_R.repeat_interleave(arriving_NE.flatten(), output_size=sum(received))
    places_R1, ends_E = routing.sort_choices(expert_R[:, None], held)
    call.args = [routing.spread(group.all_to_all(rows_RD, sent, received), places_R1), ends_E]
    yield
    call.output = group.all_to_all(call.output.index_select(0, places_R1[:, 0]), received, sent)
