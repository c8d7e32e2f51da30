"""Keys that several "tp" ranks share, inside `attnpin.accumulating`.

Their gradients are sums over heads, which one rank must then add as one process would.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from attnpin.compat import transformers as internals
from attnpin.compat.torch import DisableTorchFunction
from attnpin.distributed.groups import Group
from attnpin.distributed.hooks import Call, Steps
from attnpin.ops.reductions import row_sum

_NAME = "attnpin_shared_keys"


def attending_through(attend: Callable[..., Any], call: Call) -> Steps:
    """`attend` takes the layer's own attention function, and then that's arguments."""
    AttentionInterface.register(_NAME, _attend)
    inner = AttentionInterface()[internals.attention_name(call.module.config)]
    with internals.attending_by(call.module, _NAME, attend=partial(attend, inner)):
        yield


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    with DisableTorchFunction():
        return module.config.attend(module, *args, **kwargs)


def for_all_sharers(
    group: Group, keys: int, inner: Any, module: Any, q: Tensor, *args: Any, **extras: Any
) -> tuple[Tensor, None]:
    """With fewer key heads than ranks, each rank attends for all the queries of its own.

    Takes `[B, own heads, S, D]` and returns `[B, S, own heads, D]`.
    """
    heads = [q.shape[1]] * group.size
    count = sum(heads) // keys
    first = group.start(heads) // count * count
    q = group.gather(q, 1, heads).narrow(1, first, count)
    if extras.get("s_aux") is not None:
        extras["s_aux"] = group.gather(extras["s_aux"], 0, heads).narrow(0, first, count)
    out_BSHD, _ = inner(module, q, *args, **extras)
    return group.own(pad(out_BSHD, (0, 0, first, sum(heads) - first - count)), 2, heads), None


def with_one_rotary_key(
    group: Group, inner: Any, module: Any, q: Tensor, k: Tensor, *args: Any, **extras: Any
) -> Any:
    """In latent attention, every head's key ends in a copy of the same values."""
    return inner(module, q, _Copies.apply(k, group, module.qk_rope_head_dim), *args, **extras)


class _Copies(torch.autograd.Function):
    """The first copy gets the gradient of all the ranks' copies, and the others none."""

    @staticmethod
    def forward(ctx: Any, k_BHSD: Tensor, group: Group, width: int) -> Tensor:
        ctx.settings = group, width
        return k_BHSD.view_as(k_BHSD)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (group, width), heads = ctx.settings, grad.shape[1]
        own, copies = grad.split([grad.shape[3] - width, width], 3)
        every_BSDH = group.gather(copies, 1, [heads] * group.size).movedim(1, 3)
        total_B1SD = row_sum(every_BSDH).to(grad.dtype)[:, None]
        return torch.cat([own, pad(total_B1SD, (0, 0, 0, 0, 0, heads - 1))], 3), None, None
