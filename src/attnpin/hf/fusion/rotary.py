"""Recognises the function by which an attention layer rotates its queries and keys.

B batch, H heads, S slots, D a head's width, W the tables' width.
"""

from collections.abc import Callable
from itertools import product
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from attnpin.compat.torch import DisableTorchFunction, without_dispatch_modes
from attnpin.ops.devices import FLOATS
from attnpin.ops.rotary import rotate

_WIDTH = 12
# Of q and k, then of the tables, which autocast leaves wide.
_DTYPES = {*zip(FLOATS, FLOATS, strict=True), *product(FLOATS, [torch.float32])}
# What a function may make of tables that are narrower than a head, as W and the span turned.
_NARROW_TRIALS = {"start": ((4, 4), (6, 6)), "halves": ((6, _WIDTH),)}


class Rotation:
    """Takes the calls that trials have shown it to compute alike, and passes on any other."""

    def __init__(self, theirs: Callable[..., Any], written: FunctionType) -> None:
        self.theirs = theirs
        self.whole = {pair for pair in _DTYPES if _agrees(written, _WIDTH, _WIDTH, *pair)}
        self.start, self.halves = (
            {pair for pair in _DTYPES if all(_agrees(written, *sizes, *pair) for sizes in trials)}
            for trials in _NARROW_TRIALS.values()
        )

    @property
    def takes_any(self) -> bool:
        return bool(self.whole or self.start or self.halves)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and not kwargs and set(map(type, args)) == {Tensor}:
            with DisableTorchFunction():
                if span := self._span(*args):
                    dtype = torch.promote_types(args[0].dtype, args[2].dtype)
                    return rotate(*args, span, False, dtype)
        return self.theirs(*args, **kwargs)

    def _span(self, q_BHSD: Tensor, k_BHSD: Tensor, cos_BSW: Tensor, sin_BSW: Tensor) -> int:
        """0 for a call that is not ours."""
        q, k, table = q_BHSD.shape, k_BHSD.shape, cos_BSW.shape
        if len(q) != 4 or len(table) != 3 or q[:1] + q[2:] != k[:1] + k[2:]:
            return 0
        if table != sin_BSW.shape or table[0] not in (1, q[0]) or table[1] != q[2]:
            return 0
        pair = q_BHSD.dtype, cos_BSW.dtype
        if pair != (k_BHSD.dtype, sin_BSW.dtype) or cos_BSW.requires_grad or sin_BSW.requires_grad:
            return 0
        if not q_BHSD.device == k_BHSD.device == cos_BSW.device == sin_BSW.device:
            return 0
        if 2 * table[2] == q[3] and pair in self.halves:
            return q[3]
        known = self.whole if table[2] == q[3] else self.start
        return table[2] if pair in known and table[2] <= q[3] and table[2] % 2 == 0 else 0


def _agrees(
    written: FunctionType, angles: int, span: int, dtype: torch.dtype, table_dtype: torch.dtype
) -> bool:
    """Bit for bit. That it does so for all inputs of this kind is taken on trust."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    with DisableTorchFunction(), without_dispatch_modes(), torch.autocast("cpu", enabled=False):
        q, k = (draw(2, heads, 5, _WIDTH).to(dtype) for heads in (4, 2))
        cos, sin = (draw(2, 5, angles).to(table_dtype) for _ in range(2))
        expected = [_rotated(x, cos, sin, span) for x in (q, k)]
        try:
            found = written(q, k, cos, sin)
            pairs = zip(found, expected, strict=True)
            return type(found) is tuple and all(a.dtype == b.dtype and a.equal(b) for a, b in pairs)
        except Exception:  # whatever it is, it doesn't take these arguments
            return False


def _rotated(x_BHSD: Tensor, cos_BSW: Tensor, sin_BSW: Tensor, span: int) -> Tensor:
    cos, sin = (x[:, None].repeat(1, 1, 1, span // x.shape[2]) for x in (cos_BSW, sin_BSW))
    low, high, rest = x_BHSD.tensor_split([span // 2, span], -1)
    return torch.cat([x_BHSD[..., :span] * cos + torch.cat([-high, low], -1) * sin, rest], -1)
