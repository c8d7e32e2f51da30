"""A checksum of a tensor's bits that no sharding changes, and that takes one pass over memory."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def own_checksum(x: Tensor, in_words: bool = False) -> Tensor:
    """Of the part that this rank holds. Those of several parts add, and may overflow.

    One `in_words` of 64 bits doesn't add up so, but also shows a change of signs.
    """
    own = x.detach().to_local() if hasattr(x, "to_local") else x.detach()  # type: ignore[attr-defined]
    own, size = own.reshape(-1), own.element_size()
    fits = in_words and own.nbytes % 8 == 0 and own.storage_offset() * size % 8 == 0
    kind = _INTEGERS[8 if fits else min(size, 8)]
    return own.view(kind).sum(dtype=kind).long()


def whole_checksum(x: Tensor) -> Tensor:
    """If `x` is sharded, every rank that has a part must call this."""
    total = own_checksum(x)
    if hasattr(x, "to_local"):
        from torch.distributed.tensor import DTensor, Partial

        mesh, placements = x.device_mesh, x.placements  # type: ignore[attr-defined]
        summed = [each if each.is_replicate() else Partial() for each in placements]
        total = DTensor.from_local(total.to(mesh.device_type), mesh, summed).full_tensor()
    return total


def read(totals: list[Tensor]) -> list[int]:
    """With one wait for the device."""
    return torch.stack([x.to(totals[0].device) for x in totals]).tolist() if totals else []
