"""A digest of a model's weights that no mesh or wrapper changes, and that gathers nothing."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.torch import is_flattened
from attnpin.distributed.checksums import INTEGERS, across_shards, own_part
from attnpin.distributed.fsdp import reshard
from attnpin.distributed.wrappers import plain_name, unwrap

# Elements at a time: few enough for a CPU's cache, and enough to be worth a GPU's launches.
_CPU_BLOCK, _GPU_BLOCK = 2**18, 2**24


def weights_digest(model: nn.Module) -> str:
    """16 hexadecimal digits, which follow every bit of every parameter. Call it on every rank.

    It shows where two runs part. It is no defence against a forgery.
    """
    reshard(model)
    names = {x: plain_name(name) for name, x in unwrap(model).named_parameters()}
    named = sorted(
        ((names.get(x, name.rpartition("module.")[2]), x) for name, x in model.named_parameters()),
        key=lambda pair: pair[0],
    )
    for name, weight in named:
        if weight.is_meta or is_flattened(weight):
            raise ValueError(
                f"{name} is offloaded, or sharded by FSDP1 or DeepSpeed, so it can't be read. Keep "
                "the weights whole, or shard them with FSDP2."
            )
    weights = [weight for _, weight in named]
    totals = across_shards(weights, list(map(_own_total, weights)), "sum")
    described = [(name, x.dtype, tuple(x.shape)) for name, x in named]
    return hashlib.sha256(repr((described, totals)).encode()).hexdigest()[:16]


def _own_total(weight: Tensor) -> Tensor:
    """Each element's bits, times an odd number for each of its indices, added modulo 2 ** 64."""
    own = own_part(weight)
    total = own.new_zeros(1, dtype=torch.long)
    if own.numel() == 0:
        return total
    factors = [_factors(weight, dim).to(own.device) for dim in range(weight.ndim)]
    columns_N = factors.pop() if factors else total + 1
    rows_R = total + 1
    for each in factors:
        rows_R = (rows_R[:, None] * each).flatten()
    bits_RN = own.contiguous().view(len(rows_R), -1).view(INTEGERS[own.element_size()])
    height = max((_CPU_BLOCK if own.is_cpu else _GPU_BLOCK) // len(columns_N), 1)
    for block, rows in zip(bits_RN.split(height), rows_R.split(height), strict=True):
        total += ((block * columns_N).sum(1) * rows).sum()
    return total


def _factors(weight: Any, dim: int) -> Tensor:
    """For the indices along `dim` that this rank holds."""
    x = torch.arange(weight.shape[dim])
    placed = enumerate(getattr(weight, "placements", ()))
    # FSDP2 shards what "tp" has split already, though its axis comes first.
    for axis, placement in sorted(placed, key=lambda pair: hasattr(pair[1], "split_factor")):
        if getattr(placement, "dim", None) == dim:
            mesh = weight.device_mesh
            most = -(-len(x) // mesh.size(axis))
            x = x[mesh.get_local_rank(axis) * most :][:most]
    x = x + (dim + 1 << 40)
    for _ in range(3):
        x = x * 0x2545F4914F6CDD1D
        x = x ^ (x >> 29)
    return x | 1
