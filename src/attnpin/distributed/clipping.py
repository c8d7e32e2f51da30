"""Gradient clipping by a norm that no sharding changes."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from attnpin.distributed.checksums import across_shards, own_part
from attnpin.kernels.primitives import STEP
from attnpin.ops import devices

# Values are added a block at a time. Each is at most 1, so no column reaches the kernels' limit.
_COLUMNS, _CPU_ROWS, _GPU_ROWS = 1024, 1024, 32768
_LOW_BITS = 31


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, with the same bits however the gradients are sharded.

    Every rank that holds a shard must call it. Returns the norm before clipping, as a plain
    float32 tensor.

    Args:
        norm_type: 1, 2 or inf.
        foreach: changes nothing here.
    """
    if float(norm_type) not in (1, 2, math.inf):
        raise ValueError(f"norm_type is {norm_type}, which no integer sum gives. Use 1, 2 or inf.")
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm is {max_norm}. Pass a number that isn't negative.")
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    grads = [x.grad for x in listed if x.grad is not None]
    for grad in grads:
        _check(grad)
    if not grads:
        return torch.tensor(0.0)
    norm = torch.tensor(_norm(grads, float(norm_type)), dtype=torch.float32)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The gradients' norm is {float(norm)}, so they can't be clipped. To scale them by it "
            "anyway, pass error_if_nonfinite=False."
        )
    factor = float((float(max_norm) / (norm + 1e-6)).clamp(max=1.0))
    for grad in grads if factor != 1 else ():
        own_part(grad).mul_(factor)
    return norm.to(own_part(grads[0]).device)


def _check(grad: Tensor) -> None:
    devices.check_float("a gradient", grad)
    if grad.is_sparse or any(each.is_partial() for each in getattr(grad, "placements", ())):
        raise ValueError(
            "A gradient is sparse, or has yet to be added across ranks. Pass dense, complete ones."
        )


def _norm(grads: list[Tensor], order: float) -> float:
    tops = across_shards(grads, list(map(_largest, grads)), "max")
    largest = torch.tensor(tops, dtype=torch.int32).view(torch.float32).flatten()
    if order == math.inf or not largest.isfinite().all():
        return float(largest.max())
    # Each tensor has a grid of its own, a fixed way beneath its largest element.
    exponents = [max(math.frexp(top)[1], -126) for top in largest.tolist()]
    own = [_total(own_part(x), e, order) for x, e in zip(grads, exponents, strict=True)]
    total = math.fsum(
        ((high << _LOW_BITS) + low) * STEP * 2.0 ** (order * exponent)
        for (high, low), exponent in zip(across_shards(grads, own, "sum"), exponents, strict=True)
    )
    return math.sqrt(total) if order == 2 else total


def _largest(grad: Tensor) -> Tensor:
    """As bits, which put a NaN above everything."""
    own = own_part(grad)
    top = torch.stack(own.aminmax()).float().abs() if own.numel() else own.new_zeros(1).float()
    return top.view(torch.int32).amax(0, keepdim=True)


def _total(own: Tensor, exponent: int, order: float) -> Tensor:
    """The sum of `abs(own / 2 ** exponent) ** order` in steps, as its high and its low bits."""
    kernels, total = devices.primitives(own), own.new_zeros(2, dtype=torch.long)
    spoiled = own.new_zeros(1, dtype=torch.int32)
    for block in own.reshape(-1).split((_CPU_ROWS if own.is_cpu else _GPU_ROWS) * _COLUMNS):
        scaled = block.float() * 2.0**-exponent
        if short := -len(scaled) % _COLUMNS:
            scaled = torch.nn.functional.pad(scaled, (0, short))
        rows, sums = scaled.view(-1, _COLUMNS), total.new_zeros(1, _COLUMNS)
        terms, factors = (rows, rows) if order == 2 else (rows.abs(), None)
        kernels.add_rows(sums, spoiled, terms, factors, None)
        total += torch.stack([sums >> _LOW_BITS, sums & (2**_LOW_BITS - 1)]).sum((1, 2))
    return total
