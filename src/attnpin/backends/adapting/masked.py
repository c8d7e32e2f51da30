"""Any call on a kernel that knows only dense inputs, top-left causality and an additive mask."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnpin.backends.adapting.adapter import Result, hide_rows, zero_rows
from attnpin.backends.adapting.spans import ABSENT, Spans, as_rows, from_rows, spans_of
from attnpin.backends.adapting.strips import in_strips
from attnpin.backends.adapting.tensors import with_widths, without_pages
from attnpin.backends.adapting.unpacking import as_smaller_batch, repacked
from attnpin.backends.limits import OFF, Limit, When
from attnpin.records.call import NO_WINDOW, Call
from attnpin.records.request import Request
from attnpin.records.tracing import is_traced

# Reads only q, k, v, scale, dropout_p, return_lse, and either `causal` (then Q equals K) or `bias`
# ([B or 1, H or 1, Q, K], in which every row sees a key).
DenseKernel = Callable[[Call, Request], Result]

_IN_16_BITS = When("in 16 bits", lambda r: r.dtype != torch.float32)
BIAS_IN_Q_DTYPE = (
    Limit("mixed_bias", OFF, "the kernel takes a bias only in q's dtype, so cast it yourself"),
    Limit("alibi", OFF, "it would be rounded to a bias in q's dtype", _IN_16_BITS),
)


def attend_masked(
    kernel: DenseKernel,
    call: Call,
    request: Request,
    widths: tuple[int, int],
    bias_dtype: torch.dtype,
) -> Result:
    if _needs_no_mask(call):
        dense = with_widths(call, *widths)
        if call.q.shape[1] == 1:  # it sees every key
            dense = dense._replace(causal=False)
        return from_rows(call, kernel(dense, request))
    unpaged = without_pages(call)
    if call.cu_seqlens_q is not None and not is_traced(call.q):
        batch = as_smaller_batch(unpaged, request.device.type == "cpu")
        if batch is not None:
            return repacked(call, attend_masked(kernel, batch, request, widths, bias_dtype))
    rows, spans = as_rows(unpaged), spans_of(unpaged)
    if call.layout != "dense":
        rows = without_padding_values(rows, spans)

    def attend(rows: Call, spans: Spans) -> Result:
        bias_BHQK, hidden_BHQ = _additive_mask(rows, spans, bias_dtype)
        dense = Call(rows.q, rows.k, rows.v, call.scale, bias=bias_BHQK)
        dense = dense._replace(dropout_p=call.dropout_p, return_lse=call.return_lse)
        return hide_rows(kernel(dense, request), hidden_BHQ)

    return from_rows(call, in_strips(attend, with_widths(rows, *widths), spans, request.training))


def without_padding_values(rows: Call, spans: Spans) -> Call:
    """Zero what no one may see. A mask isn't enough: a weight of zero times NaN is NaN."""
    real_BK = spans.key_position_BK != ABSENT
    return rows._replace(
        q=zero_rows(rows.q, spans.first_BQ <= spans.last_BQ),
        k=zero_rows(rows.k, real_BK),
        v=zero_rows(rows.v, real_BK),
    )


def _needs_no_mask(call: Call) -> bool:
    if call.layout != "dense" or call.window != NO_WINDOW:
        return False
    if call.mask is not None or call.bias is not None or call.alibi_slopes is not None:
        return False
    queries, keys = call.q.shape[1], call.k.shape[1]
    return not call.causal or queries == 1 or queries == keys


def _additive_mask(call: Call, spans: Spans, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mask, and which rows see no key."""
    visible_BHQK = spans.visible_BQK()[:, None]
    if call.mask is not None:
        visible_BHQK = visible_BHQK & call.mask
    bias = call.q.new_zeros((), dtype=dtype)
    if call.bias is not None:
        bias = call.bias.to(dtype)
        visible_BHQK = visible_BHQK & ~bias.isneginf()
    if spans.slopes_BHQ is not None:
        distance_BQK = spans.query_position_BQ[..., None] - spans.key_position_BK[:, None]
        bias = bias - spans.slopes_BHQ[..., None] * distance_BQK.abs()[:, None]
    # Kernels disagree about a row that sees nothing, so it sees everything and is zeroed after.
    hidden_BHQ = ~visible_BHQK.any(-1)
    elsewhere_BHQ1 = torch.where(hidden_BHQ, 0, -torch.inf).to(dtype)[..., None]
    # It would take its strides from a permuted bias, and the GPU kernels need contiguous rows.
    return torch.where(visible_BHQK, bias, elsewhere_BHQ1).contiguous(), hidden_BHQ
