"""Which queries and keys a program works on. Token numbers are 32-bit; offsets are 64-bit."""

# mypy: disable-error-code="no-untyped-def, attr-defined"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnpin.kernels.triton.index import SPAN_FIELDS, Span, load_span


class Place(NamedTuple):
    sequence: Any
    kv_head: Any
    span: Any
    lookup_row: Any


class Queries(NamedTuple):
    """One entry per row of a tile."""

    position: Any
    token: Any  # along q's token axis
    head: Any
    valid: Any


class Keys(NamedTuple):
    start: Any  # the tile's first position
    position: Any
    slot: Any  # along k's token axis, before paging
    valid: Any


class Sweep(NamedTuple):
    """Tokens `[first, end)`, in tiles. Those in `[clear_from, clear_to)` need no mask."""

    first: Any
    end: Any
    clear_from: Any
    clear_to: Any
    tiles: Any


@triton.jit
def _first_tile(spans, sequence, sizes, OVER_KEYS: tl.constexpr, V: tl.constexpr):
    """Packed sequences share out the grid by length, so none is sized by the longest."""
    if OVER_KEYS:
        share = tl.load(spans + sequence * SPAN_FIELDS + 2) // V.key_tile
    else:
        share = tl.load(spans + sequence * SPAN_FIELDS) * sizes.group // V.query_tile
    return share + sequence * sizes.spare_tiles


@triton.jit
def _packed_tiles(index, sizes):
    return sizes.tiles + tl.load(index.live) * sizes.spare_tiles


@triton.jit
def turns(index, sizes, V: tl.constexpr):
    """How many tiles this program takes.

    Boundaries of a fixed size may hold as many sequences as there are tokens, nearly all empty.
    A program for each would cost more than the attention, so packed programs take turns.
    Nothing should be hoisted out of that loop: it would hold registers that the tiles need.
    """
    count = 1
    if V.packed:
        ahead = _packed_tiles(index, sizes) * sizes.kv_heads - tl.program_id(0)
        count = tl.cdiv(tl.maximum(ahead, 0), tl.num_programs(0))
    return count


@triton.jit
def locate(turn, index, sizes, OVER_KEYS: tl.constexpr, V: tl.constexpr):
    """A turn's place, and the number of its tile there, which may lie past the last."""
    program = tl.program_id(0) + turn * tl.num_programs(0)
    tiles = _packed_tiles(index, sizes) if V.packed else sizes.tiles
    tile = program % tiles
    if not OVER_KEYS:
        tile = tiles - 1 - tile  # causal tiles grow towards the end; the longest start first
    kv_head = program // tiles % sizes.kv_heads
    if V.packed:
        low, high = 0, tl.load(index.live)
        while high - low > 1:
            middle = (low + high) // 2
            reached = _first_tile(index.spans, middle, sizes, OVER_KEYS, V) <= tile
            low = tl.where(reached, middle, low)
            high = tl.where(reached, high, middle)
        sequence = low
        tile = tl.maximum(tile - _first_tile(index.spans, low, sizes, OVER_KEYS, V), 0)
    else:
        sequence = program // tiles // sizes.kv_heads
    if index.spans is None:
        span = Span(0 * tile, sizes.queries, 0 * tile, sizes.keys, sizes.keys - sizes.queries)
    else:
        span = load_span(index.spans, sequence)
    wide = sequence.to(tl.int64)
    return Place(wide, kv_head, span, wide * sizes.lookup_width), tile


@triton.jit
def queries_at(number, head, valid, place, index, V: tl.constexpr):
    span = place.span
    position = number + (span.keys - span.queries)
    if V.padded_queries:
        # A query that comes before every slot has no entry: its position is its slot.
        slot = tl.load(index.lookup + place.lookup_row + position, valid & (position >= 0), 0)
        token = tl.where(position < 0, position, slot) - span.query_slot
    else:
        token = span.first_query + number
    return Queries(position, token, head, valid)


@triton.jit
def keys_at(start, end, place, index, V: tl.constexpr):
    position = start + tl.arange(0, V.key_tile)
    valid = position < end
    if V.padded:
        slot = tl.load(index.lookup + place.lookup_row + position, valid, 0)
    else:
        slot = place.span.first_key + position
    return Keys(start, position, slot, valid)


@triton.jit
def query_tile(tile, place, index, sizes, V: tl.constexpr):
    """The tile's rows, its first and last positions, and whether it has any.

    A tile takes all the heads of a group for each of its queries, so decoding reads keys once.

    A row's bits depend on where its key tiles start, so they must start at its first visible key:
    that is all that a cache which has dropped older keys still has in common with a full pass.
    Once a window slides, only queries a whole key tile apart agree on those starts. So a
    staggered tile takes every `key_tile`-th query, and as many tiles interleave.
    """
    span = place.span
    origin, step, count = 0, 1, span.queries
    if V.staggered:
        settled = tl.minimum(tl.maximum(sizes.left + 1 - (span.keys - count), 0), count)
        sliding = count - settled
        later = tile - tl.cdiv(settled * sizes.group, V.query_tile)
        phases = tl.maximum(tl.minimum(sliding, V.key_tile), 1)
        phase = tl.maximum(later, 0) % phases
        origin = tl.where(later < 0, 0, settled + phase)
        step = tl.where(later < 0, 1, V.key_tile)
        count = tl.where(later < 0, settled, tl.cdiv(sliding - phase, V.key_tile))
        tile = tl.where(later < 0, tile, later // phases)
    first_row = tl.minimum(tile, tl.cdiv(count * sizes.group, V.query_tile)) * V.query_tile
    end_row = tl.minimum(first_row + V.query_tile, count * sizes.group)
    row = first_row + tl.arange(0, V.query_tile)
    head = place.kv_head * sizes.group + row % sizes.group
    queries = queries_at(origin + row // sizes.group * step, head, row < end_row, place, index, V)
    base = origin + (span.keys - span.queries)
    first = base + first_row // sizes.group * step
    last = base + (end_row - 1) // sizes.group * step
    return queries, first, last, first_row < end_row


@triton.jit
def sweep(first, last, before, after, tokens, TILE: tl.constexpr, MASKED: tl.constexpr):
    """What the rows at `first` to `last` meet, each reaching `before` and `after` itself."""
    start = tl.maximum(first - before, 0)
    end = tl.minimum(last + after + 1, tokens)
    tiles = tl.cdiv(tl.maximum(end - start, 0), TILE)
    clear_from = tl.minimum(tl.cdiv(tl.maximum(last - before, 0) - start, TILE), tiles)
    clear_to = clear_from
    if not MASKED:
        shared = tl.maximum(tl.minimum(first + after + 1, tokens) - start, 0)
        clear_to = tl.maximum(shared // TILE, clear_from)
    return Sweep(start, end, clear_from, clear_to, tiles)


@triton.jit
def edge_start(edge, route, TILE: tl.constexpr):
    """Where the `edge`-th of the tiles that need a mask starts."""
    skipped = tl.where(edge < route.clear_from, 0, route.clear_to - route.clear_from)
    return route.first + (edge + skipped) * TILE


@triton.jit
def edge_count(route):
    return route.tiles - (route.clear_to - route.clear_from)
