"""Key heads that several "tp" ranks share, inside `attnpin.accumulating`.

A key's gradient is one chain over all its query heads, so each of those ranks attends for them all.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from attnpin.compat import transformers as internals
from attnpin.compat.torch import DisableTorchFunction
from attnpin.distributed.groups import Group
from attnpin.distributed.hooks import Call, Steps

_NAME = "attnpin_whole_groups"


def attending_for_sharers(group: Group, keys: int, call: Call) -> Steps:
    AttentionInterface.register(_NAME, _attend)
    inner = AttentionInterface()[internals.attention_name(call.module.config)]
    with internals.attending_by(call.module, _NAME, attend=partial(_for_all, group, keys, inner)):
        yield


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.config.attend(module, *args, **kwargs)


def _for_all(
    group: Group, keys: int, inner: Any, module: Any, q: Tensor, *args: Any, **extras: Any
) -> tuple[Tensor, None]:
    """Takes `[B, own heads, S, D]` and returns `[B, S, own heads, D]`."""
    heads = [q.shape[1]] * group.size
    count = sum(heads) // keys
    first = group.start(heads) // count * count
    with DisableTorchFunction():
        q = group.gather(q, 1, heads).narrow(1, first, count)
        if extras.get("s_aux") is not None:
            extras["s_aux"] = group.gather(extras["s_aux"], 0, heads).narrow(0, first, count)
        out_BSHD, _ = inner(module, q, *args, **extras)
        return group.own(pad(out_BSHD, (0, 0, first, sum(heads) - first - count)), 2, heads), None
