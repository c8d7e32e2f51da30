"""Rows whose every key has a huge finite bias, as masks written with `finfo.min` give.

A backward pass rebuilds each weight as `exp(score - lse)`. Beside such a bias the logarithm in
`lse` is rounded away, and every key would get a weight of 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnpin.backends.adapting.adapter import Result, with_sinks
from attnpin.backends.adapting.spans import spans_of
from attnpin.backends.adapting.tensors import without_pages
from attnpin.records.call import Call
from attnpin.records.request import Request
from attnpin.records.tracing import is_traced

Kernel = Callable[[Call, Request], Result]

_LARGE = 2.0**8  # below this, lse is good to 2e-5
_SWAMPING = 2.0**28  # from here on, adding a score in float32 changes nothing


class Centred(NamedTuple):
    bias_BHQK: Tensor  # with the largest entry of each such row moved to 0
    shift_BHQ: Tensor  # float32; what was taken off
    swamped_BHQ: Tensor  # the rows whose weights don't depend on the scores


def centre(bias_BHQK: Tensor) -> Centred | None:
    """For a bias with -inf at the hidden keys. None if it is known that no row needs it."""
    top_BHQ = bias_BHQK.detach().amax(-1)
    large_BHQ = (top_BHQ.abs() >= _LARGE) & top_BHQ.isfinite()
    if large_BHQ.is_cpu and not is_traced(large_BHQ) and not large_BHQ.any():
        return None
    shift_BHQ = torch.where(large_BHQ, top_BHQ, 0)
    swamped_BHQ = shift_BHQ.float().abs() >= _SWAMPING
    return Centred(bias_BHQK - shift_BHQ[..., None], shift_BHQ.float(), swamped_BHQ)


def attend_centred(kernel: Kernel, call: Call, request: Request) -> Result:
    """Run a kernel that takes a bias. A swamped row adds nothing to q's and k's gradients."""
    if call.bias is None or not (request.bias or request.alibi):
        return kernel(call, request)
    centred = centre(_with_hidden_keys(call, call.bias))
    if centred is None:
        return kernel(call, request)
    q = torch.where(centred.swamped_BHQ.mT[..., None], 0, call.q)
    return_lse = call.return_lse or call.sinks is not None
    inner = call._replace(q=q, bias=centred.bias_BHQK, sinks=None, return_lse=return_lse)
    out, lse = kernel(inner, request)
    if lse is not None:
        lse = lse + centred.shift_BHQ
        if call.sinks is not None:
            out, lse = with_sinks(out, lse, call.sinks)
    return out, lse if call.return_lse else None


def _with_hidden_keys(call: Call, bias: Tensor) -> Tensor:
    if call.mask is not None:
        bias = torch.where(call.mask, bias, -torch.inf)
    if call.layout == "dense" and not call.positional:
        return bias
    return torch.where(spans_of(without_pages(call)).visible_BQK()[:, None], bias, -torch.inf)
