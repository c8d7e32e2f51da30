"""A long call as strips of queries, each with the keys that it reaches, to keep its mask small."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attnpin.backends.adapting.adapter import Result
from attnpin.backends.adapting.spans import ABSENT, Spans
from attnpin.records.call import UNLIMITED, Call
from attnpin.records.tracing import is_traced

# In one mask. A GPU needs larger strips to keep busy.
MOST_ENTRIES = {"cpu": 2**24, "cuda": 2**28}
FEWEST_QUERIES = 128

Attend = Callable[[Call, Spans], Result]


def in_strips(attend: Attend, rows: Call, spans: Spans, training: bool) -> Result:
    """`attend(rows, spans)` for a call in the form that `as_rows` gives."""
    height = _height(rows, spans)
    if height is None:
        return attend(rows, spans)
    # Split once, since each slice's gradient would be as large as the whole. They add in float32.
    k_pieces, v_pieces = ((x.float() if training else x).split(height, 1) for x in (rows.k, rows.v))

    def strip(q: Tensor, queries: slice, pieces: slice) -> Result:
        keys = slice(pieces.start * height, pieces.stop * height)
        k, v = (torch.cat(x[pieces], 1).to(q.dtype) for x in (k_pieces, v_pieces))
        mask, bias = (
            x if x is None or x.shape[3] == 1 else x[..., keys] for x in (rows.mask, rows.bias)
        )
        return attend(
            rows._replace(q=q, k=k, v=v, mask=mask, bias=bias), _cut(spans, queries, keys)
        )

    results = []
    for number, q in enumerate(rows.q.split(height, 1)):
        queries = slice(number * height, (number + 1) * height)
        first, last = _reach(rows, spans, queries)
        pieces = slice(first // height, last // height + 1)
        # The masks that the backward pass would keep add up to the whole, unless they are narrow.
        wide = training and pieces.stop - pieces.start > 4
        run = partial(checkpoint, strip, use_reentrant=False) if wide else strip
        results.append(run(q, queries, pieces))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, 1), None if lses[0] is None else torch.cat(lses, 2)


def _height(rows: Call, spans: Spans) -> int | None:
    """The queries in a strip. None if one mask will do, or if the caller's own is as large."""
    given = [x for x in (rows.mask, rows.bias, spans.slopes_BHQ) if x is not None]
    if any(x is not None and x.shape[2] > 1 for x in (rows.mask, rows.bias)):
        return None
    batch = max(x.shape[0] for x in (spans.first_BQ, spans.key_position_BK, *given))
    heads = max([1] + [x.shape[1] for x in given])
    per_query = batch * heads * rows.k.shape[1]
    most = MOST_ENTRIES["cpu" if rows.q.is_cpu else "cuda"]
    if not _surely(per_query * rows.q.shape[1] > most):
        return None
    return max(most // per_query, FEWEST_QUERIES)


def _surely(condition: bool) -> bool:
    """False for a size that a graph leaves open, which would otherwise be compiled anew."""
    if not torch.compiler.is_compiling():
        return condition
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def _reach(rows: Call, spans: Spans, queries: slice) -> tuple[int, int]:
    """Bounds on the first and the last key slot that these queries see."""
    last_slot = rows.k.shape[1] - 1
    if rows.layout == "dense":
        (left, right), offset = rows.reach, rows.k.shape[1] - rows.q.shape[1]
        first = 0 if left == UNLIMITED else queries.start + offset - left
        last = last_slot if right == UNLIMITED else queries.stop - 1 + offset + right
        return max(first, 0), min(max(last, 0), last_slot)
    if not rows.q.is_cpu or is_traced(rows.q):  # reading the spans would wait for the device
        return 0, last_slot
    first_BQ, last_BQ = spans.first_BQ[:, queries], spans.last_BQ[:, queries]
    blind_BQ = first_BQ > last_BQ
    earliest_B1 = first_BQ.masked_fill(blind_BQ, last_slot + 1).amin(1, keepdim=True)
    latest_B1 = last_BQ.masked_fill(blind_BQ, ABSENT).amax(1, keepdim=True)
    position_BK = spans.key_position_BK
    seen = ((position_BK >= earliest_B1) & (position_BK <= latest_B1)).any(0).nonzero()
    return (int(seen[0]), int(seen[-1])) if len(seen) else (0, 0)


def _cut(spans: Spans, queries: slice, keys: slice) -> Spans:
    slopes = spans.slopes_BHQ
    return Spans(
        spans.key_position_BK[:, keys],
        spans.query_position_BQ[:, queries],
        spans.first_BQ[:, queries],
        spans.last_BQ[:, queries],
        slopes if slopes is None or slopes.shape[2] == 1 else slopes[..., queries],
    )
