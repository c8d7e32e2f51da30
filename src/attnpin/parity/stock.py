"""Compare a pinned model with its stock self, since one that equals only itself may be wrong."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnpin.distributed.fsdp import gathered_dtype
from attnpin.distributed.wrappers import as_prepared
from attnpin.invariance.state import pins_in

# Rounding may move a token this many times as far as a change in its embedding's last bit does.
_MARGIN = 4
# In float32 the order of long sums matters more than that. No fault in attention is this small.
_FLOOR = 1e-4
# In 16 bits, rounding alone sends a few tokens to other experts.
_SHARE_HELD = 0.75


class StockGap(NamedTuple):
    """Root-mean-square differences in a token's output, as shares of the outputs' own size."""

    gap: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.gap <= self.allowed  # and so not for a NaN


def gap_from_stock(
    root: nn.Module, first_layer: nn.Module, compute: Callable[[], Tensor]
) -> StockGap | None:
    """`compute` runs `root` and gives `[tokens, values]`. None if nothing is pinned.

    The pins are lifted for a moment, so the weights are held once.
    """
    pins = pins_in(root)
    if not pins:
        return None
    pinned = compute()
    with ExitStack() as stack:
        for pin in pins:
            stack.enter_context(pin.suspended())
        stock = compute()
        dtype = _narrowest(root, stock)
        nudge = partial(_nudged, torch.finfo(dtype).eps)
        stack.enter_context(first_layer.register_forward_hook(nudge))
        nudged = compute()
    share = 1.0 if dtype.itemsize > 2 else _SHARE_HELD
    gap, noise = (float(_gaps(x, stock).quantile(share)) for x in (pinned, nudged))
    return StockGap(gap, max(_MARGIN * noise, _FLOOR))


def _nudged(size: float, module: nn.Module, args: Any, output: Any) -> Any:
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return None
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, output.shape, generator=generator, device="cpu") * 2 - 1
    return (output * (1 + size * signs.to(output.device))).to(output.dtype)


def _narrowest(root: nn.Module, output: Tensor) -> torch.dtype:
    """Of the dtypes that the model computes in."""
    weights = [p for p in root.parameters() if p.is_floating_point()]
    dtypes = {output.dtype, *(p.dtype for p in weights), gathered_dtype(root) or output.dtype}
    for device_type in {p.device.type for p in weights} & {"cpu", "cuda"}:
        with as_prepared(root):
            if torch.is_autocast_enabled(device_type):
                dtypes.add(torch.get_autocast_dtype(device_type))
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _gaps(found_TV: Tensor, stock_TV: Tensor) -> Tensor:
    """Entries that the model rules out with a huge value count only if they differ."""
    found_TV, stock_TV, limit = found_TV.double(), stock_TV.double(), 6e4
    gaps_TV = (found_TV - stock_TV).where(found_TV != stock_TV, 0)
    size = stock_TV[stock_TV.abs() < limit].square().mean().sqrt().clamp(min=1e-30)
    return gaps_TV.square().mean(1).sqrt() / size
