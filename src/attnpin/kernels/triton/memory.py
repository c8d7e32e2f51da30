"""Loads and stores of tiles. What is not valid is never read, so its NaNs reach nothing."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def load_tile(starts, valid, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EDGE: tl.constexpr):
    """`[rows, BLOCK]`, with zeros past `WIDTH`. Only on an edge may some rows not be valid."""
    column = tl.arange(0, BLOCK)[None, :]
    pointers = starts[:, None] + column
    if EDGE:
        tile = tl.load(pointers, valid[:, None] & (column < WIDTH), 0.0)
    elif WIDTH < BLOCK:
        tile = tl.load(pointers, column < WIDTH, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_tile(starts, tile, valid, WIDTH: tl.constexpr):
    column = tl.arange(0, tile.shape[1])[None, :]
    rounded = tile.to(starts.dtype.element_ty)
    tl.store(starts[:, None] + column, rounded, valid[:, None] & (column < WIDTH))


@triton.jit
def query_starts(rows, queries, place):
    base = rows.data + place.sequence * rows.batch + queries.head.to(tl.int64) * rows.head
    return base + queries.token.to(tl.int64) * rows.token


@triton.jit
def key_starts(rows, keys, place, index, V: tl.constexpr):
    base = rows.data + place.kv_head.to(tl.int64) * rows.head
    if V.page_size > 0:
        entry = place.lookup_row + keys.position // V.page_size
        page = tl.load(index.lookup + entry, keys.valid, 0).to(tl.int64)
        starts = base + page * rows.batch + (keys.position % V.page_size).to(tl.int64) * rows.token
    elif V.padded:
        starts = base + place.sequence * rows.batch + keys.slot.to(tl.int64) * rows.token
    else:
        # In this form the loop multiplies one scalar; the rest is hoisted out of it.
        base += place.sequence * rows.batch
        base += (place.span.first_key + keys.start).to(tl.int64) * rows.token
        starts = base + tl.arange(0, V.key_tile).to(tl.int64) * rows.token
    return starts


@triton.jit
def load_keys(k, v, keys, place, index, EDGE: tl.constexpr, V: tl.constexpr):
    k_starts = key_starts(k, keys, place, index, V)
    v_starts = key_starts(v, keys, place, index, V)
    k_KD = load_tile(k_starts, keys.valid, V.head_dim, V.head_block, EDGE)
    v_KE = load_tile(v_starts, keys.valid, V.value_dim, V.value_block, EDGE)
    return k_KD, v_KE


@triton.jit
def statistic_offsets(queries, place, sizes, V: tl.constexpr):
    """Into a tensor of lse's shape."""
    row = queries.head.to(tl.int64)
    if not V.packed:
        row += place.sequence * sizes.kv_heads * sizes.group
    return row * sizes.queries + queries.token
