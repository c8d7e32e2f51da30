"""A checksum of a tensor's bits that no sharding changes, and that takes one pass over memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def own_part(x: Any) -> Tensor:
    return x.detach().to_local() if hasattr(x, "to_local") else x.detach()


def own_checksum(x: Tensor, in_words: bool = False) -> Tensor:
    """Of the part that this rank holds. Those of several parts add, and may overflow.

    One `in_words` of 64 bits doesn't add up so, but also shows a change of signs.
    """
    own, size = own_part(x).reshape(-1), x.element_size()
    fits = in_words and own.nbytes % 8 == 0 and own.storage_offset() * size % 8 == 0
    kind = INTEGERS[8 if fits else min(size, 8)]
    return own.view(kind).sum(dtype=kind).long()


def whole_checksum(x: Tensor) -> Tensor:
    """If `x` is sharded, every rank that has a part must call this."""
    return _combined(x, own_checksum(x), "sum")


def across_shards(tensors: Sequence[Any], own: Sequence[Tensor], how: str) -> list[list[int]]:
    """For each tensor, the "sum" or "max" of the integers that each of its shards has given."""
    alike: dict[Any, list[int]] = {}
    for index, x in enumerate(tensors):
        copied = tuple(each.is_replicate() for each in getattr(x, "placements", ()))
        alike.setdefault((getattr(x, "device_mesh", x.device), copied), []).append(index)
    found: dict[int, list[int]] = {}
    for indices in alike.values():
        table = _combined(tensors[indices[0]], torch.stack([own[i] for i in indices]), how)
        found.update(zip(indices, table.tolist(), strict=True))
    return [found[index] for index in range(len(tensors))]


def _combined(x: Any, own: Tensor, how: str) -> Tensor:
    if not hasattr(x, "to_local"):
        return own
    from torch.distributed.tensor import DTensor, Partial

    placements = [each if each.is_replicate() else Partial(how) for each in x.placements]
    mesh = x.device_mesh
    return DTensor.from_local(own.to(mesh.device_type), mesh, placements).full_tensor()


def read(totals: list[Tensor]) -> list[int]:
    """With one wait for the device."""
    return torch.stack([x.to(totals[0].device) for x in totals]).tolist() if totals else []
