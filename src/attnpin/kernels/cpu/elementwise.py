"""Restates a call of one of torch's small operators as calls of the core's `elementwise`.

A replay runs those without going back to Python. Whatever isn't plain is left to torch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnpin.kernels.cpu.core import View, view

# The order of Arithmetic in csrc/kernels.h.
_COPY, _NEGATE, _ADD, _SUBTRACT, _MULTIPLY = range(5)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Past this, torch's threads gain more than its overhead costs.
_MOST_ELEMENTS = 2**16

Arguments = tuple[int, View | None, View | None, View | None, View | None]


def restated(func: Any, args: Any, kwargs: dict[str, Any], out: Tensor) -> list[Arguments] | None:
    """The arguments of each call that it takes to write `func`'s result to `out`."""
    restate = _OPERATORS.get(func)
    # What `_to_copy` and `clone` are told by keyword shows in `out`.
    if restate is None or (kwargs and func not in (_aten._to_copy.default, _aten.clone.default)):
        return None
    return restate(out, *args)


def _plain(x: Any) -> View | None:
    """A view of one to four dimensions, whose rows are contiguous and of floats."""
    if not isinstance(x, Tensor) or x.dtype not in _FLOATS or not x.is_cpu or x.is_neg():
        return None
    found: Any = view(x)
    return found if 1 <= len(found[2]) <= 4 and 0 not in found[2] and found[3][-1] == 1 else None


def _spread(x: View, shape: tuple[int, ...], offset: int = 0) -> View:
    """As if expanded to `shape`, and given four dimensions by adding some before the last."""
    address, code, sizes, strides = x
    if sizes != shape:
        strides = tuple(step * (size > 1) for size, step in zip(sizes, strides, strict=True))
        strides = (0,) * (len(shape) - len(sizes)) + strides
    *leading, length = shape
    added = 3 - len(leading)
    return (
        address + offset,
        code,
        (*leading, *[1] * added, length),
        (*strides[:-1], *[0] * added, 1),
    )


def _arithmetic(kind: int, out: Tensor, *operands: Any) -> list[Arguments] | None:
    views: list[Any] = [_plain(x) for x in (out, *operands)]
    if None in views or out.numel() > _MOST_ELEMENTS:
        return None
    shape = views[0][2]
    # torch would round an operand of another dtype to the result's before it computes.
    rounds = kind != _COPY and out.dtype != torch.float32
    if any(x[2][-1] != shape[-1] or (rounds and x[1] != views[0][1]) for x in views):
        return None
    to, a, b, *_ = *(_spread(x, shape) for x in views), None
    return [(kind, a, b, None, to)]


def _cat(out: Tensor, parts: list[Tensor], dim: int = 0) -> list[Arguments] | None:
    views: list[Any] = [_plain(x) for x in (out, *parts)]
    if None in views or out.numel() > _MOST_ELEMENTS:
        return None
    calls: list[Arguments] = []
    to, offset = views[0], 0
    for x in views[1:]:
        calls.append((_COPY, _spread(x, x[2]), None, None, _spread(to, x[2], offset)))
        offset += x[2][dim] * to[3][dim] * out.itemsize
    return calls


def _index_copy(out: Tensor, _: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    to, x = _plain(out), _plain(source)
    if to is None or x is None or source.numel() > _MOST_ELEMENTS:
        return None
    if dim != 0 or index.ndim != 1 or source.ndim < 2:
        return None
    return [(_COPY, _spread(x, x[2]), None, view(index), _spread(to, to[2]))]


_aten = torch.ops.aten
_OPERATORS: dict[Any, Callable[..., list[Arguments] | None]] = {
    _aten.neg.default: partial(_arithmetic, _NEGATE),
    _aten.add.Tensor: partial(_arithmetic, _ADD),
    _aten.sub.Tensor: partial(_arithmetic, _SUBTRACT),
    _aten.mul.Tensor: partial(_arithmetic, _MULTIPLY),
    _aten.clone.default: partial(_arithmetic, _COPY),
    _aten._to_copy.default: partial(_arithmetic, _COPY),
    _aten.cat.default: _cat,
    _aten.index_copy_.default: _index_copy,
}
