"""From dot products to scores and weights, alike in the forward and the backward pass."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import tanh
from attnpin.kernels.triton.geometry import Keys, Queries


@triton.jit
def _spread(queries, keys, KEY_AXIS: tl.constexpr):
    """Both records with an axis added, so that their fields broadcast to the tile."""
    QUERY_AXIS: tl.constexpr = 1 - KEY_AXIS
    wide_queries = Queries(
        tl.expand_dims(queries.position, KEY_AXIS),
        tl.expand_dims(queries.token, KEY_AXIS),
        tl.expand_dims(queries.head, KEY_AXIS),
        tl.expand_dims(queries.valid, KEY_AXIS),
    )
    wide_keys = Keys(
        keys.start,
        tl.expand_dims(keys.position, QUERY_AXIS),
        tl.expand_dims(keys.slot, QUERY_AXIS),
        tl.expand_dims(keys.valid, QUERY_AXIS),
    )
    return wide_queries, wide_keys


@triton.jit
def _look_up(table, queries, keys, place):
    base = table.data + place.sequence * table.batch + queries.head.to(tl.int64) * table.head
    base += queries.token.to(tl.int64) * table.query
    return tl.load(base + keys.slot.to(tl.int64) * table.key, queries.valid & keys.valid, 0)


@triton.jit
def score(
    dots,
    queries,
    keys,
    place,
    terms,
    sizes,
    KEY_AXIS: tl.constexpr,
    EDGE: tl.constexpr,
    V: tl.constexpr,
):
    """Scores, -inf where hidden, and the softcap's derivative. Plain scores are left unscaled."""
    queries, keys = _spread(queries, keys, KEY_AXIS)
    scores, derivative = dots, 1.0
    if V.softcap:
        capped = tanh(dots * terms.scale_over_softcap)
        scores, derivative = capped * terms.softcap, 1.0 - capped * capped
    elif not V.plain:
        scores = dots * terms.scale
    if terms.slopes_BH is not None:
        heads = sizes.kv_heads * sizes.group
        slope = tl.load(terms.slopes_BH + place.sequence * heads + queries.head)
        scores -= slope * tl.abs(queries.position - keys.position).to(tl.float32)
    if terms.bias.data is not None:
        scores += _look_up(terms.bias, queries, keys, place).to(tl.float32)
    if EDGE:
        last = tl.minimum(queries.position + sizes.right, place.span.keys - 1)
        visible = keys.position <= tl.where(queries.valid, last, -1)
        if V.windowed:
            visible &= keys.position >= queries.position - sizes.left
        if terms.mask.data is not None:
            visible &= _look_up(terms.mask, queries, keys, place) != 0
        scores = tl.where(visible, scores, float("-inf"))
    return scores, derivative


@triton.jit
def weigh(scores, shift, terms, V: tl.constexpr):
    """The exponential of `scores - shift`. For plain scores `shift` is scaled, in base 2."""
    if V.plain:
        weights = tl.exp2(tl.fma(scores, terms.scale_log2, -shift))
    else:
        weights = tl.exp(scores - shift)
    return weights
