"""Attention by a dense mask inside `attnpin.accumulating`. N documents of at most L slots.

A key's gradient adds its queries in blocks that are counted from the start of the row. So each
document gets a row of its own, with its padding last.
"""

from typing import Any

import torch
from torch import Tensor

from attnpin.hf import sinks
from attnpin.hf.documents import Documents


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, packed: Documents | None, options: dict[str, Any]
) -> Tensor:
    """For as many queries as keys. Only keys that no query sees change their order."""
    batch, length = q.shape[:2]
    mask, every_T = (
        mask.expand(batch, -1, length, length),
        torch.arange(batch * length).to(q.device),
    )
    ids_T = every_T // length if packed is None else packed.ids_BS.flatten().to(q.device)
    is_seen_T, sees_T = (mask.any(1).any(dim).flatten() for dim in (1, 2))
    order_T = (3 * ids_T + ~is_seen_T + ~(is_seen_T | sees_T)).argsort(stable=True)
    sizes_N = ids_T.bincount()
    places = ids_T, order_T.argsort() - (sizes_N.cumsum(0) - sizes_N)[ids_T]

    def apart(x: Tensor) -> Tensor:
        return x.new_zeros(len(sizes_N), int(sizes_N.max()), *x.shape[1:]).index_put(places, x)

    slots_NL, held_NL = apart(every_T), apart(torch.ones_like(is_seen_T))
    rows_N11, columns_NL = slots_NL[:, :1, None] // length, slots_NL % length

    def in_pairs(x: Tensor) -> Tensor:
        x = x.expand(batch, -1, length, length)
        return x[rows_N11, :, columns_NL[:, :, None], columns_NL[:, None, :]].movedim(3, 1)

    mask = in_pairs(mask) & held_NL[:, None, :, None] & held_NL[:, None, None, :]
    if options["bias"] is not None:
        options = options | {"bias": in_pairs(options["bias"])}
    q, k, v = (apart(x.flatten(0, 1)) for x in (q, k, v))
    return sinks.attention(q, k, v, mask=mask, **options)[places].unflatten(0, (batch, length))
