"""Matrix products. Each entry is one chain of sums along K, from left to right.

K is never split among programs, so tiles may follow the shape without changing any entry's bits.
"""

# mypy: disable-error-code="no-untyped-def, attr-defined"

import triton
import triton.language as tl

from attnpin.kernels.triton.arithmetic import dot

# Row tiles that run side by side, so that they find the same columns of b in the L2 cache.
_BAND = tl.constexpr(8)


@triton.jit
def _product(a, b, rows, columns, depth, TILE: tl.constexpr, WHOLE: tl.constexpr):
    """`a` and `b` are (pointer, stride along the result, stride along the depth); `rows` and
    `columns` are (numbers, which are valid). `WHOLE` says that no step along the depth is partial.
    """
    step = tl.arange(0, TILE.depth)
    wide_step = step.to(tl.int64)
    a_MK = a[0] + rows[0].to(tl.int64)[:, None] * a[1] + wide_step[None, :] * a[2]
    b_KN = b[0] + columns[0].to(tl.int64)[None, :] * b[1] + wide_step[:, None] * b[2]
    total_MN = tl.zeros((TILE.rows, TILE.columns), tl.float32)
    # At least one step: if the loop can be skipped, Triton 3.6's ptxas serialises its products.
    for start in range(0, tl.maximum(depth, 1), TILE.depth):
        a_valid, b_valid = rows[1][:, None], columns[1][None, :]
        if not WHOLE:
            a_valid &= (step < depth - start)[None, :]
            b_valid &= (step < depth - start)[:, None]
        total_MN = dot(tl.load(a_MK, a_valid, 0.0), tl.load(b_KN, b_valid, 0.0), total_MN)
        a_MK += tl.cast(a[2], tl.int64) * TILE.depth
        b_KN += tl.cast(b[2], tl.int64) * TILE.depth
    return total_MN


@triton.jit
def _run(start, end, SIZE: tl.constexpr):
    numbers = start + tl.arange(0, SIZE)
    return numbers, numbers < end


@triton.jit
def _store(out, total_MN, rows, columns, width):
    pointers = out + rows[0].to(tl.int64)[:, None] * width + columns[0][None, :]
    tl.store(pointers, total_MN.to(out.dtype.element_ty), rows[1][:, None] & columns[1][None, :])


@triton.jit
def _locate(height, width, TILE: tl.constexpr):
    """This program's matrix, rows and columns."""
    row_tiles, column_tiles = tl.cdiv(height, TILE.rows), tl.cdiv(width, TILE.columns)
    matrix = tl.program_id(0) // (row_tiles * column_tiles)
    tile = tl.program_id(0) % (row_tiles * column_tiles)
    band_start = tile // (_BAND * column_tiles) * _BAND
    band_rows = tl.minimum(row_tiles - band_start, _BAND)
    within = tile % (_BAND * column_tiles)
    rows = _run((band_start + within % band_rows) * TILE.rows, height, TILE.rows)
    return matrix.to(tl.int64), rows, _run(within // band_rows * TILE.columns, width, TILE.columns)


@triton.jit
def matmul_kernel(
    a, b, bias_N, out, a_strides, b_strides, M, N, K, TILE: tl.constexpr, WHOLE: tl.constexpr
):
    matrix, rows, columns = _locate(M, N, TILE)
    left = (a + matrix * a_strides[0], a_strides[1], a_strides[2])
    right = (b + matrix * b_strides[0], b_strides[2], b_strides[1])
    total_MN = _product(left, right, rows, columns, K, TILE, WHOLE)
    if bias_N is not None:
        total_MN += tl.load(bias_N + columns[0], columns[1], 0.0).to(tl.float32)[None, :]
    _store(out + matrix * M * N, total_MN, rows, columns, N)


@triton.jit
def _group_rows(ends_X, group, M):
    """Clamped, so that bad ends read nothing out of bounds."""
    start = tl.minimum(tl.maximum(tl.load(ends_X + group - 1, group > 0, 0), 0), M)
    end = tl.minimum(tl.maximum(tl.load(ends_X + group), start), M)
    return start.to(tl.int32), end.to(tl.int32)


@triton.jit(do_not_specialize=["M", "X"])
def grouped_matmul_kernel(
    a, b, ends_X, out, a_strides, b_strides, M, N, K, X, TILE: tl.constexpr, WHOLE: tl.constexpr
):
    # Group x's row tiles are numbered from `start // TILE.rows + x`, which leaves it enough.
    column_tiles = tl.cdiv(N, TILE.columns)
    tile = tl.program_id(0) // column_tiles
    group, beyond = 0, X
    while beyond - group > 1:
        middle = (group + beyond) // 2
        reached = tl.load(ends_X + middle - 1) // TILE.rows + middle <= tile
        group = tl.where(reached, middle, group)
        beyond = tl.where(reached, beyond, middle)
    start, end = _group_rows(ends_X, group, M)
    start += tl.maximum(tile - start // TILE.rows - group, 0) * TILE.rows
    if start >= end:
        return
    rows = _run(start, end, TILE.rows)
    columns = _run(tl.program_id(0) % column_tiles * TILE.columns, N, TILE.columns)
    left = (a, a_strides[0], a_strides[1])
    right = (b + group.to(tl.int64) * b_strides[0], b_strides[2], b_strides[1])
    _store(out, _product(left, right, rows, columns, K, TILE, WHOLE), rows, columns, N)


@triton.jit(do_not_specialize=["M"])
def grouped_outer_kernel(a, b, ends_X, out, a_strides, b_strides, M, N, K, TILE: tl.constexpr):
    group, rows, columns = _locate(K, N, TILE)
    start, end = _group_rows(ends_X, group, M)
    left = (a + start.to(tl.int64) * a_strides[0], a_strides[1], a_strides[0])
    right = (b + start.to(tl.int64) * b_strides[0], b_strides[1], b_strides[0])
    total_KN = _product(left, right, rows, columns, end - start, TILE, False)
    _store(out + group * K * N, total_KN, rows, columns, N)


@triton.jit(do_not_specialize=["M"])
def check_ends_kernel(ends_X, M):
    group = tl.program_id(0)
    start, end = tl.load(ends_X + group - 1, group > 0, 0), tl.load(ends_X + group)
    tl.device_assert(
        (start <= end) & (end <= M), "attnpin: ends must never decrease, nor pass the last row"
    )
