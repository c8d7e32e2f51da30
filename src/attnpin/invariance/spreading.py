"""Inside `attnpin.accumulating`: operators that use a value more than once.

Their gradients are sums. torch's would follow the tensor's shape, and so the batch's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnpin.ops import devices
from attnpin.ops.sums import expand
from attnpin.ops.tables import embedding


def _is_trained(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and x.dtype in devices.FLOATS


def alike(first: Any, second: Any) -> tuple[Any, Any]:
    """The operands of an elementwise operator, broadcast if they need gradients."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return first, second
    shape = torch.broadcast_shapes(first.shape, second.shape)
    # A tensor without dimensions has no say in the result's dtype, and must not be given one.
    return tuple(  # type: ignore[return-value]
        expand(x, shape) if _is_trained(x) and (x.ndim or x.dtype == other.dtype) else x
        for x, other in ((first, second), (second, first))
    )


def _expanded(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return expand(x, func(x.detach(), *args, **kwargs).shape)


def _interleaved(func: Any, x: Tensor, repeats: Any, dim: Any = None, **kwargs: Any) -> Tensor:
    if dim is None or not isinstance(repeats, int):
        return func(x, repeats, dim, **kwargs)
    dim %= x.ndim
    shape = (*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
    return expand(x.unsqueeze(dim + 1), shape).flatten(dim, dim + 1).clone()


def _repeated(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    shape = func(x.detach().to("meta"), *args, **kwargs).shape
    sizes = (1,) * (len(shape) - x.ndim) + tuple(x.shape)
    pairs = [(whole // max(size, 1), size) for whole, size in zip(shape, sizes, strict=True)]
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    return expand(spaced, [n for pair in pairs for n in pair]).reshape(shape).clone()


def _indexed(func: Any, x: Tensor, index: Any) -> Tensor:
    """A parameter's entries, such as a scale for each token's experts."""
    is_table = isinstance(x, torch.nn.Parameter) and x.ndim > 0 and x.numel() > 0
    if not (is_table and isinstance(index, Tensor) and index.dtype == torch.long):
        return func(x, index)
    rows = index.where(index >= 0, index + len(x))
    return embedding(rows, x.view(len(x), -1)).view(*rows.shape, *x.shape[1:])


SPREADING: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _expanded),
    "repeat_interleave": _interleaved,
    "__getitem__": _indexed,
    **dict.fromkeys(("repeat", "tile"), _repeated),
}


def spread(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    if args and _is_trained(args[0]):
        return SPREADING[func.__name__](func, *args, **kwargs)
    return func(*args, **kwargs)
