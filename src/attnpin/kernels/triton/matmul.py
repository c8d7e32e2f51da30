"""Matrix products. Each entry is one chain of sums along K, from left to right.

K is never split among programs, so tiles may follow the shape without changing any entry's bits.
"""

# mypy: disable-error-code="no-untyped-def, attr-defined"

import triton
import triton.language as tl

from attnpin.kernels.triton.activations import value_of
from attnpin.kernels.triton.arithmetic import dot, rounded
from attnpin.kernels.triton.groups import group_rows, planned_count, planned_tile

# Row tiles that run side by side, so that they find the same columns of b in the L2 cache.
_BAND = tl.constexpr(8)


@triton.jit
def _chain(a, b, rows, columns, depth, TILE: tl.constexpr, WHOLE: tl.constexpr):
    """`a` and `b` are (pointer, stride along the result, stride along the depth); `rows` and
    `columns` are (numbers, which are valid). `WHOLE` says that no step along the depth is partial.
    """
    step = tl.arange(0, TILE.depth)
    wide_step = step.to(tl.int64)
    a_MK = a[0] + rows[0].to(tl.int64)[:, None] * a[1] + wide_step[None, :] * a[2]
    b_KN = b[0] + columns[0].to(tl.int64)[None, :] * b[1] + wide_step[:, None] * b[2]
    total_MN = tl.zeros((rows[0].shape[0], columns[0].shape[0]), tl.float32)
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
def _product(a, b, rows, columns, depth, TILE: tl.constexpr, WHOLE: tl.constexpr):
    if TILE.swapped:
        total_MN = tl.trans(_chain(b, a, columns, rows, depth, TILE, WHOLE))
    else:
        total_MN = _chain(a, b, rows, columns, depth, TILE, WHOLE)
    return total_MN


@triton.jit
def _described_product(a, b, matrix, row, column, depth, B_NK: tl.constexpr, TILE: tl.constexpr):
    """`a` and `b` are tensor descriptors, which give zeros past their tensors' ends."""
    total_MN = tl.zeros((TILE.rows, TILE.columns), tl.float32)
    for step in range(tl.cdiv(depth, TILE.depth)):
        start = step * TILE.depth
        if B_NK:
            b_KN = tl.trans(b.load([matrix, column, start]).reshape(TILE.columns, TILE.depth))
        else:
            b_KN = b.load([matrix, start, column]).reshape(TILE.depth, TILE.columns)
        total_MN = dot(a.load([row, start]), b_KN, total_MN)
    return total_MN


@triton.jit
def _run(start, end, SIZE: tl.constexpr):
    numbers = start + tl.arange(0, SIZE)
    return numbers, numbers < end


@triton.jit
def _biased(total_MN, bias_N, columns):
    if bias_N is not None:
        total_MN += tl.load(bias_N + columns[0], columns[1], 0.0).to(tl.float32)[None, :]
    return total_MN


@triton.jit
def _store(out, total_MN, rows, columns, width):
    pointers = out + rows[0].to(tl.int64)[:, None] * width + columns[0][None, :]
    tl.store(pointers, total_MN.to(out.dtype.element_ty), rows[1][:, None] & columns[1][None, :])


@triton.jit
def _in_bands(tile, row_tiles, column_tiles):
    """A tile's number down the result, and across it."""
    band_tiles = column_tiles * _BAND
    band_start = tile // band_tiles * _BAND
    band_rows = tl.minimum(row_tiles - band_start, _BAND)
    within = tile % band_tiles
    return band_start + within % band_rows, within // band_rows


@triton.jit
def _locate(height, width, TILE: tl.constexpr):
    """This program's matrix, rows and columns."""
    row_tiles, column_tiles = tl.cdiv(height, TILE.rows), tl.cdiv(width, TILE.columns)
    matrix = tl.program_id(0) // (row_tiles * column_tiles)
    down, across = _in_bands(tl.program_id(0) % (row_tiles * column_tiles), row_tiles, column_tiles)
    rows = _run(down * TILE.rows, height, TILE.rows)
    return matrix.to(tl.int64), rows, _run(across * TILE.columns, width, TILE.columns)


# One binary for any number of rows: the one whose sums `attnpin tune` compares.
@triton.jit(do_not_specialize=["M"])
def matmul_kernel(
    a, b, bias_N, out, a_strides, b_strides, M, N, K, TILE: tl.constexpr, WHOLE: tl.constexpr
):
    matrix, rows, columns = _locate(M, N, TILE)
    left = (a + matrix * a_strides[0], a_strides[1], a_strides[2])
    right = (b + matrix * b_strides[0], b_strides[2], b_strides[1])
    total_MN = _product(left, right, rows, columns, K, TILE, WHOLE)
    _store(out + matrix * M * N, _biased(total_MN, bias_N, columns), rows, columns, N)


@triton.jit
def _linear(x, weight_NK, bias_N, rows, columns, K, TILE: tl.constexpr, WHOLE: tl.constexpr):
    total_MN = _product((x, K, 1), (weight_NK, K, 1), rows, columns, K, TILE, WHOLE)
    return _biased(total_MN, bias_N, columns)


@triton.jit(do_not_specialize=["M"])
def linears_kernel(x, weights, biases, outs, widths, M, K, TILE: tl.constexpr, WHOLE: tl.constexpr):
    """Each product's tiles follow those of the one before. All operands are contiguous."""
    row_tiles, tile = tl.cdiv(M, TILE.rows), tl.program_id(0)
    for index in tl.static_range(len(weights)):
        column_tiles = tl.cdiv(widths[index], TILE.columns)
        if (tile >= 0) & (tile < row_tiles * column_tiles):
            down, across = _in_bands(tile, row_tiles, column_tiles)
            rows = _run(down * TILE.rows, M, TILE.rows)
            columns = _run(across * TILE.columns, widths[index], TILE.columns)
            total_MN = _linear(x, weights[index], biases[index], rows, columns, K, TILE, WHOLE)
            _store(outs[index], total_MN, rows, columns, widths[index])
        tile -= row_tiles * column_tiles


@triton.jit(do_not_specialize=["M"])
def gated_linear_kernel(
    x, weights, biases, out, M, N, K, KIND: tl.constexpr, TILE: tl.constexpr, WHOLE: tl.constexpr
):
    _, rows, columns = _locate(M, N, TILE)
    gate_MN = rounded(_linear(x, weights[0], biases[0], rows, columns, K, TILE, WHOLE), out)
    value_MN = value_of(gate_MN, KIND).to(out.dtype.element_ty)
    up_MN = rounded(_linear(x, weights[1], biases[1], rows, columns, K, TILE, WHOLE), out)
    _store(out, value_MN.to(tl.float32) * up_MN, rows, columns, N)


@triton.jit(do_not_specialize=["M"])
def persistent_matmul_kernel(a, b, bias_N, out, M, N, K, B_NK: tl.constexpr, TILE: tl.constexpr):
    """Each program takes tiles in turn, and loads the next one's operands while it stores one."""
    row_tiles, column_tiles = tl.cdiv(M, TILE.rows), tl.cdiv(N, TILE.columns)
    tiles = row_tiles * column_tiles
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        down, across = _in_bands(tile, row_tiles, column_tiles)
        row, column = down * TILE.rows, across * TILE.columns
        total_MN = _described_product(a, b, 0, row, column, K, B_NK, TILE)
        total_MN = _biased(total_MN, bias_N, _run(column, N, TILE.columns))
        out.store([row, column], total_MN.to(out.dtype))


@triton.jit
def grouped_matmul_kernel(
    a, b, plan, out, a_strides, b_strides, N, K, TILE: tl.constexpr, WHOLE: tl.constexpr
):
    row_tiles, column_tiles = planned_count(plan), tl.cdiv(N, TILE.columns)
    if tl.program_id(0) >= row_tiles * column_tiles:
        return
    down, across = _in_bands(tl.program_id(0), row_tiles, column_tiles)
    group, start, end = planned_tile(plan, down)
    rows, columns = _run(start, end, TILE.rows), _run(across * TILE.columns, N, TILE.columns)
    left = (a, a_strides[0], a_strides[1])
    right = (b + group.to(tl.int64) * b_strides[0], b_strides[2], b_strides[1])
    _store(out, _product(left, right, rows, columns, K, TILE, WHOLE), rows, columns, N)


@triton.jit
def persistent_grouped_kernel(a, b, plan, out, N, K, B_NK: tl.constexpr, TILE: tl.constexpr):
    row_tiles, column_tiles = planned_count(plan), tl.cdiv(N, TILE.columns)
    tiles = row_tiles * column_tiles
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        down, across = _in_bands(tile, row_tiles, column_tiles)
        group, start, end = planned_tile(plan, down)
        column = across * TILE.columns
        # The next group's rows are multiplied too, but reach no other row, and are not stored.
        total_MN = _described_product(a, b, group, start, column, K, B_NK, TILE)
        _store(out, total_MN, _run(start, end, TILE.rows), _run(column, N, TILE.columns), N)


@triton.jit(do_not_specialize=["M"])
def grouped_outer_kernel(a, b, ends_X, out, a_strides, b_strides, M, N, K, TILE: tl.constexpr):
    group, rows, columns = _locate(K, N, TILE)
    start, end = group_rows(ends_X, group, M)
    left = (a + start.to(tl.int64) * a_strides[0], a_strides[1], a_strides[0])
    right = (b + start.to(tl.int64) * b_strides[0], b_strides[1], b_strides[0])
    total_KN = _product(left, right, rows, columns, end - start, TILE, False)
    _store(out + group * K * N, total_KN, rows, columns, N)
