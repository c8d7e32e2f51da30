"""The cases that other projects' kernels leave out, handled once for all of them."""

from abc import abstractmethod

import torch
from torch import Tensor

from attnpin.backends.base import Backend
from attnpin.records.call import Call
from attnpin.records.request import Request

Result = tuple[Tensor, Tensor | None]  # out and lse


class Adapter(Backend):
    """A backend around a kernel that isn't ours."""

    def run(self, call: Call, request: Request) -> Result:
        # Kernels lay results out as they please, and a caller's view() must work on every backend.
        out, lse = self._results(call, request)
        return out.contiguous(), None if lse is None else lse.contiguous()

    def _results(self, call: Call, request: Request) -> Result:
        sinks = call.sinks
        if _is_empty(call):
            out, lse = _nothing_seen(call)
        elif sinks is None or self.takes_sinks(request):
            out, lse = self.attend(_with_positive_scale(call), request)
            if sinks is not None and lse is not None:  # fix the rows that `hide_rows` hid
                lse = torch.where(lse.isneginf(), sinks.float()[:, None], lse)
            return out, lse
        else:
            out, lse = self.attend(
                _with_positive_scale(call)._replace(sinks=None, return_lse=True), request
            )
        if sinks is not None and lse is not None:
            out, lse = with_sinks(out, lse, sinks)
        return out, lse if call.return_lse else None

    def takes_sinks(self, request: Request) -> bool:
        """If not, they are built from `lse`, which in training must then be differentiable."""
        return False

    @abstractmethod
    def attend(self, call: Call, request: Request) -> Result:
        """As `run`, for a call with some queries, some key slots and a positive scale."""


def hide_rows(result: Result, hidden: Tensor) -> Result:
    """Make rows see no key, whatever the kernel left there. `hidden` broadcasts to lse's shape."""
    out, lse = result
    out = torch.where(hidden.mT[..., None], 0, out)
    return out, None if lse is None else torch.where(hidden, -torch.inf, lse)


def zero_rows(x: Tensor, kept: Tensor) -> Tensor:
    """Zero the other tokens of `[..., H, D]`, and their gradients, be they NaN or uninitialised."""
    return torch.where(kept[..., None, None], x, 0)


def _is_empty(call: Call) -> bool:
    if call.cu_seqlens_q is not None and call.cu_seqlens_q.shape[0] == 1:
        return True
    if call.block_table is not None and call.block_table.shape[1] == 0:
        return True
    return call.q.numel() == 0 or call.v.numel() == 0


def _nothing_seen(call: Call) -> Result:
    q = call.q
    inputs = (q, call.k, call.v, call.bias, call.alibi_slopes)
    # A sum over no elements: exactly zero, and it gives every input a gradient of zeros.
    zero = torch.stack([x[..., :0].float().sum() for x in inputs if x is not None]).sum()
    out = q.new_zeros(*q.shape[:-1], call.v.shape[-1]) + zero.to(q.dtype)
    lse = q.new_full((*q.shape[:-3], q.shape[-2], q.shape[-3]), -torch.inf, dtype=torch.float32)
    return out, lse + zero


def _with_positive_scale(call: Call) -> Call:
    # Flash kernels mask and take maxima before they scale, which needs a positive scale.
    if call.scale < 0:
        return call._replace(q=-call.q, scale=-call.scale)
    if call.scale == 0:
        return call._replace(q=call.q * 0, scale=1.0)
    return call


def with_sinks(out: Tensor, lse: Tensor, sinks_H: Tensor) -> tuple[Tensor, Tensor]:
    # A sink of -inf is left out, since its difference from an lse of -inf is NaN.
    absent_H1 = sinks_H.isneginf()[:, None]
    sinks_H1 = sinks_H.float()[:, None].masked_fill(absent_H1, 0)
    keys_share = torch.sigmoid(lse - sinks_H1).masked_fill(absent_H1, 1)
    out = (out.float() * keys_share.mT[..., None]).to(out.dtype)
    return out, torch.where(absent_H1, lse, torch.logaddexp(lse, sinks_H1))
