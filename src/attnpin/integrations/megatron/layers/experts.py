"""MLPs, and mixtures of them. C choices for each token, X experts, R rows of N values."""

from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnpin.integrations.megatron.layers.stand_in import StandIn, group_of, joined, unwatched
from attnpin.ops import routing
from attnpin.ops.activations import gated
from attnpin.ops.products import linear

Counts = list[list[int]]


class MLP(StandIn):
    def compute(self, hidden_states: Tensor, padding_mask: Tensor | None = None) -> Any:
        gate, up = self.module.linear_fc1(hidden_states)[0].chunk(2, -1)
        return self.module.linear_fc2(unwatched(gated)(gate, up, "silu"))


class Router(StandIn):
    @unwatched
    def compute(self, x_SBN: Tensor, **for_losses: Any) -> tuple[Tensor, Tensor]:
        """Each token's weights and its choices, `[T, C]`."""
        router, config = self.module, self.module.config
        logits = linear(x_SBN, router.weight)
        # A softmax over the chosen logits is the whole one, normalised over them.
        weights_TC, chosen_TC = routing.route(
            logits.flatten(0, 1), router.topk, not config.moe_router_pre_softmax, logits.dtype
        )
        has_losses = router.is_aux_loss_enabled() or config.moe_z_loss_coeff is not None
        if has_losses and router.training and torch.is_grad_enabled():
            # Megatron hangs its losses on its own weights, which need only be in the graph.
            theirs_TX = router.routing(logits, **for_losses)[0]
            weights_TC = weights_TC + theirs_TX[:, :1].to(logits.dtype) * 0
        return weights_TC, chosen_TC


class Mixture(StandIn):
    """Rows go to their experts' ranks and come back unweighted, to be added where the token is."""

    def compute(self, hidden_states: Tensor, padding_mask: Any = None, **for_losses: Any) -> Any:
        from megatron.core.tensor_parallel import checkpoint

        padding_SB = None if padding_mask is None else padding_mask.transpose(0, 1).bool()
        mix = partial(self.watch, partial(self._mix, padding_mask=padding_SB, **for_losses))
        if self.module.moe_layer_recompute and self.module.training:
            return checkpoint(lambda x: mix((x,), {}), False, hidden_states), None
        return mix((hidden_states,), {}), None

    def _mix(self, x_SBN: Tensor, **for_losses: Any) -> Tensor:
        layer, ep = self.module, group_of(self.module.ep_group)
        weights_TC, chosen_TC = layer.router(x_SBN, **for_losses)
        rows, places_TC, counts_X = _sorted(x_SBN, chosen_TC, layer.config.num_moe_experts)
        if ep is None:
            rows = self._run_own(rows, [counts_X.tolist()])
        else:
            # By the rank that sends, the rank that receives, and its expert.
            table = joined(ep, counts_X.view(1, ep.size, -1), 0).tolist()
            counts = [by_rank[ep.rank] for by_rank in table]
            sent, received = list(map(sum, table[ep.rank])), list(map(sum, counts))
            rows = self._run_own(unwatched(ep.all_to_all)(rows, sent, received), counts)
            rows = unwatched(ep.all_to_all)(rows, received, sent)
        mixed_TN = unwatched(routing.combine)(rows, places_TC, weights_TC, x_SBN.dtype)
        return mixed_TN.view_as(x_SBN)

    def _run_own(self, rows: Tensor, counts: Counts) -> Tensor:
        """The rows are in order of the rank that sent them, and then of their expert."""
        experts, tp = self.module.experts.local_experts, group_of(self.module.experts.tp_group)
        pieces, by_expert = rows.split(list(chain(*counts))), list(zip(*counts, strict=True))
        lengths = most = list(map(sum, by_expert))
        if tp is not None:  # ranks that share an expert must bring it as many rows each
            most = joined(tp, torch.tensor([lengths], device=rows.device), 0).amax(0).tolist()
        results = []
        # Idle experts run too: DDP waits for every weight's gradient.
        for index, expert in enumerate(experts):
            own = torch.cat(pieces[index :: len(experts)])
            spare = most[index] - lengths[index]
            out = expert(functional.pad(own, (0, 0, 0, spare)) if spare else own)[0]
            results.append(out.split([*by_expert[index], spare])[:-1])
        return torch.cat(list(chain(*zip(*results, strict=True))))


@unwatched
def _sorted(x_SBN: Tensor, chosen_TC: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    places_TC, ends_X = routing.sort_choices(chosen_TC, experts)
    counts_X = ends_X.diff(prepend=ends_X.new_zeros(1))
    return routing.spread(x_SBN.flatten(0, 1), places_TC), places_TC, counts_X
