"""What a pin does to code of the user's own: it takes over attention, and lets a loss through."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnpin.compat.dynamo import never_compile_alone
from attnpin.compat.torch import DisableTorchFunction
from attnpin.dispatch.enclosing import PinnedCode
from attnpin.dispatch.environment import PolicyLike, Resolved
from attnpin.invariance.mode import traceable
from attnpin.invariance.operators import LOSSES
from attnpin.invariance.recomputation import Reopens, follow_checkpoints, passed_on
from attnpin.invariance.sdpa import scaled_dot_product_attention
from attnpin.ops.logprobs import logprobs
from attnpin.records.errors import BackendError, InvarianceError

_UNREACHABLE = frozenset({"multi_head_attention_forward", "flex_attention", "varlen_attn"})
_TAKEN_OVER = ("scaled_dot_product_attention", "cross_entropy")


class OwnCode(PinnedCode, Reopens):
    """Lies above any `InvariantMode`, which sees whatever this passes on."""

    def again(self) -> "OwnCode":
        return OwnCode(self.policy)

    def policy_for(self, given: PolicyLike) -> Resolved:
        follow_checkpoints()
        return super().policy_for(given)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name in _TAKEN_OVER:
            follow_checkpoints()
        if name == "scaled_dot_product_attention":
            if not is_compiling():
                self.attended = True
            with DisableTorchFunction():
                return scaled_dot_product_attention(self.policy, *args, **kwargs)
        if name in _UNREACHABLE:
            raise (InvarianceError if self.policy.invariant else BackendError)(
                f"A pinned module calls {name}, which a pin can't reach. Use attnpin.Attention or "
                "torch.nn.functional.scaled_dot_product_attention."
            )
        if name in LOSSES and self.policy.invariant:
            with DisableTorchFunction():
                if kwargs.get("reduction") in ("mean", "sum", "batchmean"):
                    return func(*args, **kwargs)
                if name == "cross_entropy" and (each := _each_loss(*args, **kwargs)) is not None:
                    return each
        return traceable(func, name)(*passed_on(self, name, args), **kwargs)


never_compile_alone(OwnCode.__torch_function__.__code__)


def _each_loss(
    logits_RV: Tensor, targets_R: Tensor, *, ignore_index: int, reduction: str, **others: Any
) -> Tensor | None:
    """An unreduced cross-entropy is how many programs take logprobs."""
    if logits_RV.ndim != 2 or targets_R.ndim != 1:
        return None
    if any(isinstance(value, Tensor) or value for value in others.values()):
        return None
    scored_R = targets_R != ignore_index
    each_R = (-logprobs(logits_RV, targets_R * scored_R)).where(scored_R, 0.0)
    widened = torch.is_autocast_enabled(logits_RV.device.type)
    return each_R if widened else each_R.to(logits_RV.dtype)
