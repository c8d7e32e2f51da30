"""Self-attention. The batch is folded into the heads, so that every call is a packed one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.dispatch.api import Attention
from attnpin.integrations.megatron.layers.documents import (
    Documents,
    check_mask,
    documents_of,
    seen_by_runs,
)
from attnpin.integrations.megatron.layers.stand_in import StandIn, group_of, joined, unwatched
from attnpin.invariance.refusals import Refusal
from attnpin.ops.rotary import rotate
from attnpin.records.errors import InvarianceError


class Core(nn.Module):
    """The spec's `core_attention`. Megatron's own `SelfAttention` calls it only if unpinned."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.attention = Attention()

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        raise InvarianceError(
            "This model was built from invariant_spec, but isn't pinned. Call "
            "attnpin.pin(model, attnpin.Policy(invariant=True))."
        )


class Attend(StandIn):
    def compute(self, q_SHD: Tensor, k_SHD: Tensor, v_SHD: Tensor, documents: Documents) -> Tensor:
        queries = keys = documents.bounds
        if documents.cp is not None:
            queries, keys, places_K = seen_by_runs(documents, documents.cp)
            both = joined(documents.cp, torch.stack([k_SHD, v_SHD], 1), 0)
            k_SHD, v_SHD = both.index_select(0, places_K).unbind(1)
        bounds = {"cu_seqlens_q": queries, "cu_seqlens_k": keys}
        longest = {"max_seqlen_q": documents.longest, "max_seqlen_k": documents.longest}
        return self.module.attention(q_SHD, k_SHD, v_SHD, causal=True, **bounds, **longest)


class Frequencies(StandIn):
    """In place of a table of angles: each layer knows its tokens' positions."""

    def compute(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.module.inv_freq


class SelfAttention(StandIn):
    def compute(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        *,
        rotary_pos_emb: Tensor,
        packed_seq_params: Any = None,
        **others: Any,
    ) -> tuple[Tensor, Tensor | None]:
        from megatron.core.tensor_parallel import checkpoint

        layer = self.module
        self._check(hidden_states, rotary_pos_emb, others)
        q, k, v = self._heads(layer.linear_qkv(hidden_states)[0])
        if layer.q_layernorm is not None:
            q, k = layer.q_layernorm(q), layer.k_layernorm(k)
        cp = group_of(layer.pg_collection.cp)
        documents = documents_of(len(q), packed_seq_params, cp, q.device)
        if attention_mask is not None:
            check_mask(attention_mask, documents, packed_seq_params is not None)
        slots, batch = q.shape[:2]
        q, k, v = (x.flatten(1, 2) for x in (q, k, v))
        attend = partial(layer.core_attention, documents=documents)
        if layer.checkpoint_core_attention and layer.training:
            attend = partial(checkpoint, attend, False)
        out = attend(*_rotated(q, k, documents.positions_S, rotary_pos_emb), v)
        return layer.linear_proj(out.reshape(slots, batch, -1))

    def _check(self, x: Tensor, frequencies: Any, others: dict[str, Any]) -> None:
        for name in (name for name, value in others.items() if value is not None):
            raise Refusal(f"got {name}, which an invariant model doesn't take. Leave it out.")
        if not isinstance(frequencies, Tensor) or frequencies.ndim != 1:
            raise Refusal("got a rotary table that isn't its pinned model's. Call the GPTModel.")
        if type(self.module.core_attention) is not Core:
            raise Refusal("has another core_attention than invariant_spec gave it. Keep that one.")
        if torch.is_autocast_enabled(x.device.type):
            raise Refusal("runs under autocast. Turn it off, and set the config's params_dtype.")

    def _heads(self, mixed: Tensor) -> tuple[Tensor, ...]:
        """`[S, B, H, D]` each. Megatron lays out each group's queries, then its key and value."""
        config, tp = self.module.config, group_of(self.module.tp_group)
        groups, each = (
            config.num_query_groups,
            config.num_attention_heads // config.num_query_groups,
        )
        sharers = 1 if tp is None else max(1, tp.size // groups)  # of one key head
        if tp is not None and sharers > 1:
            mixed = joined(tp, mixed, -1).chunk(groups, -1)[tp.rank // sharers]
        q, k, v = mixed.unflatten(-1, (-1, each + 2, config.kv_channels)).split([each, 1, 1], 3)
        if tp is not None and sharers > 1:
            q = q.chunk(sharers, 3)[tp.rank % sharers]
        return q.flatten(2, 3), k.squeeze(3), v.squeeze(3)


@unwatched
def _rotated(q_SHD: Tensor, k_SHD: Tensor, positions_S: Tensor, frequencies: Tensor) -> Any:
    angles = (positions_S[:, None].float() * frequencies)[None]
    q, k = (x.transpose(0, 1)[None] for x in (q_SHD, k_SHD))
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    return [
        x.squeeze(0).transpose(0, 1) for x in rotate(q, k, cos, sin, q.shape[3], False, q.dtype)
    ]
