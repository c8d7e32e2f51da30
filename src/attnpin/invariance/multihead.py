"""`nn.MultiheadAttention`, whose own code hands attention to one opaque function."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnpin.invariance.forwards import Guard
from attnpin.records.errors import BackendError


class Multihead(Guard):
    """Needs a `policy`, which its call of SDPA is then run with."""

    module: Any
    weights_are_unused = False  # by a caller that asks for them only because that is the default

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.watch(self._attend, args, kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # only a hint that `attn_mask` is
    ) -> tuple[Tensor, None]:
        module = self.module
        if need_weights and not self.weights_are_unused:
            raise BackendError(
                f"{self.label} is asked for attention weights, which fused kernels never form. "
                "Call it with need_weights=False."
            )
        tokens_first = query.ndim == 3 and not module.batch_first
        q, k, v = (
            functional.linear(x.transpose(0, 1) if tokens_first else x, weight, bias)
            .unflatten(-1, (module.num_heads, -1))
            .transpose(-2, -3)
            for x, (weight, bias) in zip((query, key, value), self._projections(), strict=True)
        )
        if is_causal and attn_mask is None:
            raise ValueError(f"{self.label} needs an attn_mask along with is_causal=True.")
        causal = is_causal and key_padding_mask is None
        bias = None if causal else _bias(attn_mask, key_padding_mask, q)
        dropout = module.dropout if module.training else 0.0
        mixed = functional.scaled_dot_product_attention(q, k, v, bias, dropout, causal)
        out_proj = module.out_proj
        out = functional.linear(mixed.transpose(-2, -3).flatten(-2), out_proj.weight, out_proj.bias)
        return (out.transpose(0, 1) if tokens_first else out), None

    def _projections(self) -> Any:
        module = self.module
        weights = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
        if module.in_proj_weight is not None:
            weights = module.in_proj_weight.chunk(3)
        biases = (None,) * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
        return zip(weights, biases, strict=True)


def is_plain(module: Any) -> bool:
    """Whether `Multihead` does all that this `nn.MultiheadAttention` does."""
    stock = type(module).forward is torch.nn.MultiheadAttention.forward
    return stock and module.bias_k is None and not module.add_zero_attn


def _bias(mask: Tensor | None, padding: Tensor | None, q: Tensor) -> Tensor | None:
    """Here, unlike in SDPA, a mask is true for the keys that it hides."""
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, q.shape[:-2])
    parts = [
        x for x in (mask, None if padding is None else padding[..., None, None, :]) if x is not None
    ]
    parts = [
        x if x.is_floating_point() else q.new_zeros(x.shape).masked_fill(x, -torch.inf)
        for x in parts
    ]
    return sum(parts[1:], parts[0]) if parts else None
